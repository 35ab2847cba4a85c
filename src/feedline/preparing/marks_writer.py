"""Writing the marks of a dataset from many workers at once.

Four tokens share a stored byte, so a span of documents may begin or end inside one. A worker writes
only the bytes that are wholly its own and reports the others. Rank 0 puts those together.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.storage import local
from feedline.tokens.marks import (
    HEADER_BYTES,
    TOKENS_PER_BYTE,
    Marks,
    encode_marks,
    is_learnt,
    marks_header,
)


class WrittenMarks(msgspec.Struct, frozen=True):
    """What a worker reports of one span."""

    loss_tokens: int
    shared_bytes: list[tuple[int, int]]  # each one's offset in the file, and this span's bits in it


class MarksWriter:
    """Takes the marks of consecutive tokens, from `first_token` on, in batches of any size."""

    def __init__(self, write: Callable[[int, NDArray[np.uint8]], None], first_token: int) -> None:
        first_byte, foreign_tokens = divmod(first_token, TOKENS_PER_BYTE)
        self._write = write
        self._offset = HEADER_BYTES + first_byte
        self._waiting = np.zeros(foreign_tokens, np.uint8)  # too few marks to fill a byte
        self._next_byte_is_shared = foreign_tokens > 0
        self._shared_bytes: list[tuple[int, int]] = []
        self._loss_tokens = 0

    def add(self, marks: Marks) -> None:
        self._loss_tokens += int(np.count_nonzero(is_learnt(marks)))
        marks = np.concatenate([self._waiting, marks])
        whole = len(marks) - len(marks) % TOKENS_PER_BYTE
        self._waiting = marks[whole:]
        self._store(encode_marks(marks[:whole]))

    def finish(self) -> WrittenMarks:
        if len(self._waiting):
            self._next_byte_is_shared = True
            padding = TOKENS_PER_BYTE - len(self._waiting)
            self._store(encode_marks(np.pad(self._waiting, (0, padding))))
        return WrittenMarks(self._loss_tokens, self._shared_bytes)

    def _store(self, stored: NDArray[np.uint8]) -> None:
        if self._next_byte_is_shared and len(stored):
            self._next_byte_is_shared = False
            self._shared_bytes.append((self._offset, int(stored[0])))
            self._offset += 1
            stored = stored[1:]
        self._write(self._offset, stored)
        self._offset += len(stored)


def complete_marks(path: str, spans: Sequence[WrittenMarks]) -> int:
    """Write the header and the shared bytes. Returns the dataset's tokens with loss."""
    loss_tokens = sum(span.loss_tokens for span in spans)
    shared: defaultdict[int, int] = defaultdict(int)
    for span in spans:
        for offset, bits in span.shared_bytes:
            shared[offset] |= bits
    with local.writing(path) as descriptor:
        local.write_at(descriptor, 0, marks_header(loss_tokens))
        for offset, bits in shared.items():
            local.write_at(descriptor, offset, bytes([bits]))
    return loss_tokens
