"""The Loader's inner loop for marks: those of one batch, from local files, as one array."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.loading.samples.mapping import MappedTokens, map_if_cached
from feedline.loading.samples.window_reader import WindowReader
from feedline.loading.samples.windows import Part
from feedline.order.permutation import Ints
from feedline.storage.blobs import Blob
from feedline.tokens.marks import HEADER_BYTES, TOKENS_PER_BYTE, Marks, MarksFile, decode_marks


class _Bytes:
    """A file as a stream of bytes."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob

    def read_many(self, starts: Iterable[int], length: int) -> list[bytes]:
        return self._blob.read_many(list(starts), length)

    def map_if_cached(self) -> MappedTokens | None:
        return map_if_cached(self._blob, np.dtype(np.uint8))


class StoredMarksReader:
    """Reads `length` marks at a time, in those of the parts that have a file of them."""

    def __init__(self, parts: Sequence[Part], length: int) -> None:
        self._length = length
        size = length // TOKENS_PER_BYTE + 2  # enough for a start anywhere inside a byte
        files: list[_Bytes] = []
        self._file_numbers = np.zeros(len(parts), np.int64)
        self._last_starts = np.full(len(parts), -1)  # later reads would pass the file's end
        for number, part in enumerate(parts):
            marks = part.stream.marks
            if isinstance(marks, MarksFile):
                self._file_numbers[number] = len(files)
                files.append(_Bytes(marks.blob))
                last_byte = marks.blob.size - size - HEADER_BYTES
                self._last_starts[number] = last_byte * TOKENS_PER_BYTE
        self._reader = WindowReader(files, size, np.dtype(np.uint8))

    def can_read(self, part_numbers: Ints, starts: Ints) -> NDArray[np.bool_]:
        return starts <= self._last_starts[part_numbers]

    def read(self, part_numbers: Ints, starts: Ints) -> Marks:
        """(starts, length)."""
        first_bytes, skipped = np.divmod(starts, TOKENS_PER_BYTE)
        files = self._file_numbers[part_numbers].tolist()
        marks = decode_marks(self._reader.read(files, (HEADER_BYTES + first_bytes).tolist()))
        if not skipped.any():
            return marks[:, : self._length]
        rows = zip(marks, skipped.tolist(), strict=True)
        return np.array([row[first : first + self._length] for row, first in rows])
