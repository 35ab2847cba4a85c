"""The two hashes under every order. Their values are part of the stored formats."""

import hashlib
import operator

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_30 = np.uint64(30)
_27 = np.uint64(27)
_31 = np.uint64(31)


def mix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: a bijection in which each input bit moves every output bit.

    It maps 0 to 0. The result is a new array.
    """
    mixed = values ^ (values >> _30)
    mixed *= _FIRST
    mixed ^= mixed >> _27
    mixed *= _SECOND
    mixed ^= mixed >> _31
    return mixed


def subkeys(key: int | NDArray[np.uint64], numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """An independent 64-bit value for each number: that output of SplitMix64 seeded with `key`."""
    steps = (numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    return mix64(steps + np.asarray(key, np.uint64))


def derive_key(*parts: int | str) -> int:
    """A 64-bit key. Parts are tagged and counted, so (1, "2"), ("1", 2) and ("12",) all differ."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        if isinstance(part, str):
            text = part.encode("utf-8", "surrogatepass")
            digest.update(b"s%d:%b" % (len(text), text))
        else:
            digest.update(b"i%d;" % operator.index(part))
    return int.from_bytes(digest.digest(), "little")
