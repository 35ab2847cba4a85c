"""Random access to a dataset's sequences, with the calls of Megatron's own reader."""

import mmap
import operator
import os
from functools import cached_property
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.errors import FeedlineError, OutOfRangeError
from feedline.storage.blobs import Blob, LocalBlob, changed_error
from feedline.storage.cache import Cache
from feedline.tokens.files import as_prefix, open_dataset_files
from feedline.tokens.layout import Column

_MAX_CHUNK_BYTES = 8 << 20


class TokenDataset:
    """The sequences of `prefix.bin` and `prefix.idx`, local or on S3, as read-only arrays.

    On S3 the index is copied into `cache_dir` when it is first needed. A dataset pickles as its
    path, its fingerprint and, on S3, its ETags.
    """

    def __init__(self, prefix: storage.PathLike, *, cache_dir: storage.PathLike | None = None):
        self._pair = open_dataset_files(as_prefix(prefix))
        self._cache_dir = storage.absolute(storage.as_path(cache_dir)) if cache_dir else None

    @property
    def prefix(self) -> str:
        return self._pair.prefix

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._pair.dtype

    @cached_property
    def sequence_lengths(self) -> NDArray[np.int32]:
        return self._column(self._pair.layout.lengths).astype(np.int32, copy=False)

    @cached_property
    def document_indices(self) -> NDArray[np.int64]:
        """Document d is the sequences from `document_indices[d]` up to the next entry."""
        self._pair.check_last_boundary()
        return self._column(self._pair.layout.boundaries)

    @cached_property
    def sequence_modes(self) -> NDArray[np.int8] | None:
        """Each sequence's mode, if the index is multimodal."""
        modes = self._pair.layout.modes
        return self._column(modes) if modes else None

    def __len__(self) -> int:
        return self._pair.sequences

    @overload
    def __getitem__(self, index: SupportsIndex) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[NDArray[Any]]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> NDArray[Any] | list[NDArray[Any]]:
        if isinstance(index, slice):
            return [self.get(number) for number in range(*index.indices(len(self)))]
        return self.get(index)

    def get(self, index: SupportsIndex, offset: int = 0, length: int | None = None) -> NDArray[Any]:
        """`length` tokens of a sequence from `offset` on; by default all the rest."""
        number, offset = operator.index(index), operator.index(offset)
        if not -len(self) <= number < len(self):
            raise OutOfRangeError(f"{self.prefix} has {len(self):,} sequences, so no {number:,}.")
        start, size = self._span(number % len(self))
        length = size - offset if length is None else operator.index(length)
        if offset < 0 or length < 0 or offset + length > size:
            raise OutOfRangeError(
                f"{self.prefix}: sequence {number:,} has {size:,} tokens, "
                f"so none from {offset:,} to {offset + length:,}."
            )
        width = self.dtype.itemsize
        content = self._bin[(start + offset) * width : (start + offset + length) * width]
        return np.frombuffer(content, self.dtype)

    def __repr__(self) -> str:
        return f"TokenDataset({self.prefix!r})"

    def __getstate__(self) -> tuple[str, str | None, str]:
        return self.prefix, self._cache_dir, self._identity

    def __setstate__(self, state: tuple[str, str | None, str]) -> None:
        prefix, self._cache_dir, identity = state
        self._pair = open_dataset_files(prefix)
        if self._identity != identity:
            raise changed_error(prefix)

    @property
    def _identity(self) -> str:
        """Local times are left out: each machine may have a copy of its own."""
        pair = self._pair
        etags = (pair.idx.version, pair.bin.version) if storage.is_remote(self.prefix) else ()
        return " ".join([pair.fingerprint, *etags])

    def _span(self, number: int) -> tuple[int, int]:
        """A sequence's first token and length. It must end where the next one begins."""
        unit = self._pair.layout.start_unit
        start, size = int(self._starts[number]), int(self.sequence_lengths[number])
        total = self._pair.tokens * unit
        end = int(self._starts[number + 1]) if number + 1 < len(self) else total
        if not 0 <= start <= end <= total or start + size * unit != end or start % unit:
            raise self._pair.damaged(f"sequence {number:,} does not end where the next begins")
        return start // unit, size

    def _column(self, column: Column) -> NDArray[Any]:
        return np.frombuffer(self._idx, column.dtype, column.entries, column.offset)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return self._column(self._pair.layout.starts)

    @cached_property
    def _idx(self) -> memoryview:
        blob = self._pair.idx
        if isinstance(blob, LocalBlob):
            return _mapped(blob.descriptor(), blob)
        with Cache(self._cache_dir).fetch(blob) as file:
            return _mapped(os.dup(file.fileno()), blob)

    @cached_property
    def _bin(self) -> "memoryview | _Chunks":
        blob = self._pair.bin
        return _mapped(blob.descriptor(), blob) if isinstance(blob, LocalBlob) else _Chunks(blob)


def _mapped(descriptor: int, blob: Blob) -> memoryview:
    try:
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if blob.size else b"")
    except OSError as error:
        raise FeedlineError(f"{blob.path} cannot be mapped: {error.strerror}.") from None
    finally:
        os.close(descriptor)


class _Chunks:
    """Reads ahead by as much as was just read in order, so a jump wastes no byte."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._chunk = 0, b""  # replaced whole, which makes it safe for threads
        self._position = -1
        self._streak_bytes = 0

    def __getitem__(self, span: slice) -> bytes:
        start, length = span.start, span.stop - span.start
        in_order = 0 <= start - self._position <= self._streak_bytes
        self._streak_bytes = min(self._streak_bytes + length, _MAX_CHUNK_BYTES) if in_order else 0
        self._position = span.stop
        offset, content = self._chunk
        if length and not offset <= start <= span.stop <= offset + len(content):
            wanted = max(length, self._streak_bytes)
            offset, content = start, self._blob.read(start, min(wanted, self._blob.size - start))
            self._chunk = offset, content
        return content[start - offset : span.stop - offset]
