"""Writing tokens straight into the `.bin`, which saves their way through the scratch folder.

A block's place in that file is known once all earlier blocks have been tokenized. So the workers of
a rank post their blocks' token counts in shared memory, and hold their latest few blocks until the
counts before them are there. No worker ever waits: a block that is held too long goes to scratch.
"""

import mmap
import os
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from feedline.corpus.blocks import FileRange
from feedline.jobs.spool import as_bytes, lost_error
from feedline.preparing.segments import Segment, SegmentStore, TokenizedBlock
from feedline.storage import local

_HELD_BLOCKS = 4  # by each worker
_UNKNOWN = -1


class InPlaceWriter:
    """For plain files, in which each range is one block. Make it before the workers are forked."""

    def __init__(
        self, store: SegmentStore, file_ranges: Sequence[FileRange], done: list[Segment]
    ) -> None:
        self._store = store
        self._numbers = {file_range: number for number, file_range in enumerate(file_ranges)}
        self._counts = np.frombuffer(mmap.mmap(-1, 8 * len(file_ranges) + 8), np.int64)
        self._counts[:] = _UNKNOWN
        for segment in done:
            self._counts[self._numbers[segment.file_range]] = segment.size.tokens
        # Each process has its own of these two.
        self._tokens_before = [0]  # each block, as far as the counts have been summed
        self._held: deque[TokenizedBlock] = deque()

    def add(self, block: TokenizedBlock) -> Iterator[Segment]:
        """The segments, of this block or of earlier ones, that are now written."""
        if block.segment.fault:  # the job must hear of it at once
            yield self._store.write(block)
            return
        self._counts[self._numbers[block.segment.file_range]] = block.segment.size.tokens
        self._held.append(block)
        while self._held and (self._first_token(self._held[0]) is not None or self._is_full()):
            yield self._write(self._held.popleft())

    def flush(self) -> Iterator[Segment]:
        """Write the blocks that this process still holds."""
        while self._held:
            yield self._write(self._held.popleft())

    def _is_full(self) -> bool:
        return len(self._held) > _HELD_BLOCKS

    def _first_token(self, block: TokenizedBlock) -> int | None:
        number = self._numbers[block.segment.file_range]
        while len(self._tokens_before) <= number:
            count = int(self._counts[len(self._tokens_before) - 1])
            if count == _UNKNOWN:
                return None
            self._tokens_before.append(self._tokens_before[-1] + count)
        return self._tokens_before[number]

    def _write(self, block: TokenizedBlock) -> Segment:
        first_token = self._first_token(block)
        tokens = block.documents.tokens
        if first_token is None or not len(tokens):
            return self._store.write(block)
        offset = first_token * tokens.itemsize
        with local.writing(self._store.bin_path, create=True) as descriptor:
            local.allocate(descriptor, offset, tokens.nbytes)
            end = local.write_at(descriptor, offset, as_bytes(tokens))
        return self._store.write_without_tokens(block, end)


def check_still_there(path: str, done: list[Segment]) -> None:
    """The tokens that earlier attempts wrote in place. A later write would hide their loss."""
    end = max((segment.in_place.end for segment in done if segment.in_place), default=0)
    if end and (not os.path.exists(path) or os.path.getsize(path) < end):
        raise lost_error(path)
