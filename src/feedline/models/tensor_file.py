"""Single tensors out of a safetensors file, by ranged reads.

The safetensors library reads local files only; here a rank fetches just its own tensors, from S3
too. Opening a file needs no torch.
"""

import math
import zlib
from typing import TYPE_CHECKING

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.recipe.training import Count

if TYPE_CHECKING:
    from torch import Tensor

_MAX_HEADER_BYTES = 100 << 20
_READ_BYTES = 16 << 20
_TORCH_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ELEMENT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}


class _Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class TensorFile:
    def __init__(self, path: str) -> None:
        blob = storage.open_blob(path)
        self._blob = blob
        length = int.from_bytes(blob.read(0, min(8, blob.size)), "little")
        self._data_start = 8 + length
        if length > _MAX_HEADER_BYTES or self._data_start > blob.size:
            raise self._damaged("it does not start with a safetensors header")
        try:
            header = msgspec.json.decode(blob.read(8, length), type=dict[str, msgspec.Raw])
            header.pop("__metadata__", None)
            self._entries = {k: msgspec.json.decode(v, type=_Entry) for k, v in header.items()}
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"its header is not valid ({error})") from None
        self.names = list(self._entries)

    def content(self, name: str) -> bytearray:
        entry = self._entries.get(name)
        if entry is None or entry.dtype not in _TORCH_DTYPES:
            raise self._damaged(f"it has no floating-point tensor {name}")
        start, stop = (self._data_start + offset for offset in entry.data_offsets)
        size = math.prod(entry.shape) * _ELEMENT_BYTES[entry.dtype]
        if not size or stop - start != size or stop > self._blob.size:
            raise self._damaged(f"the bytes of {name} are not all there")
        content = bytearray(size)
        for done in range(0, size, _READ_BYTES):
            length = min(_READ_BYTES, size - done)
            content[done : done + length] = self._blob.read(start + done, length)
        return content

    def read(self, name: str, shape: tuple[int, ...], crc32: int | None = None) -> "Tensor":
        import torch

        content = self.content(name)
        entry = self._entries[name]
        if entry.shape != tuple(shape):
            raise self._damaged(
                f"{name} has shape {list(entry.shape)}, and its configuration says {list(shape)}"
            )
        if crc32 is not None and zlib.crc32(content) != crc32:
            raise self._damaged(f"the checksum of {name} is wrong")
        return torch.frombuffer(content, dtype=getattr(torch, _TORCH_DTYPES[entry.dtype])).view(
            shape
        )

    def _damaged(self, cause: str) -> FeedlineError:
        return FeedlineError(
            f"{self._blob.path} is damaged: {cause}. Copy it again, or use an earlier checkpoint."
        )
