"""The corpus shuffle: records are sorted by a key that depends on the seed and their numbers alone.

Within a file the key is a bijection, so equal keys come from different files and go by file number.
"""

import numpy as np
from numpy.typing import NDArray

from feedline.order.hashing import derive_key, mix64, subkeys


def record_keys(seed: int, file: int, records: NDArray[np.integer]) -> NDArray[np.uint64]:
    # With one key, each file's values would be a shifted copy of every other's.
    inner = derive_key(seed, "corpus", file, 0)
    outer = derive_key(seed, "corpus", file, 1)
    return mix64(subkeys(inner, records) ^ np.uint64(outer))
