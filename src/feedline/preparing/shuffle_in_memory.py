"""The shuffle of one plain local file that fits in memory: the same order, with no scratch files.

The file is mapped, and threads gather its lines for the output. That takes seconds, so an
interrupted job does it again.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.corpus.blocks import Corpus
from feedline.corpus.lines import blank_lines, line_ends
from feedline.jobs.executor import Executor
from feedline.jobs.items import sort_order, take_bytes
from feedline.order.corpus import record_keys
from feedline.preparing.shuffle_records import LineRecords
from feedline.storage.mapping import MappedFile
from feedline.threads import map_ahead, map_all

_LINE_COST_BYTES = 40
_CHUNK_BYTES = 2 << 20
_CHUNK_KEYS = 1 << 15
_MAX_THREADS = 8  # more do not make the one writer faster


@dataclass(frozen=True)
class MappedLines:
    file: MappedFile
    offsets: NDArray[np.int64]  # where each line of the file starts, and the last ends
    order: NDArray[np.int64]  # the lines to write, by their numbers in the file
    blank_lines: int
    threads: int

    @property
    def lines(self) -> int:
        return len(self.order)

    def size(self, start: int, stop: int) -> int:
        """The bytes of those lines of the shuffled order."""
        if stop - start == len(self.offsets) - 1:
            return int(self.offsets[-1] - self.offsets[0])
        chosen = self.order[start:stop]
        return int(self.offsets[1:].take(chosen).sum() - self.offsets.take(chosen).sum())

    def read(self, start: int, stop: int) -> Iterator[NDArray[np.uint8]]:
        """Those lines of the shuffled order, in chunks."""
        text = np.frombuffer(self.file.content, np.uint8)
        step = self.lines * _CHUNK_BYTES // len(text) + 1

        def gather(first: int) -> NDArray[np.uint8]:
            self.file.check()
            chunk = take_bytes(text, self.offsets, self.order[first : min(first + step, stop)])
            self.file.check()
            return chunk

        return map_ahead(gather, range(start, stop, step), self.threads)


class _ChunkLines(NamedTuple):
    ends: NDArray[np.int64]  # in the file
    blank: NDArray[np.int64]  # numbers in the chunk
    is_sound: bool


def map_lines(
    executor: Executor, corpus: Corpus, records: LineRecords, seed: int
) -> MappedLines | None:
    """None if the corpus needs the general way, which also explains what is wrong with a line."""
    entry = corpus.inputs[0]
    spare_bytes = executor.resources.memory_bytes - corpus.size
    if executor.group.size > 1 or len(corpus.inputs) > 1 or entry.kind != "plain":
        return None
    file = entry.blob.map() if spare_bytes > 0 else None
    if file is None or file.content[-1:] != b"\n":
        return None
    threads = min(executor.workers, _MAX_THREADS)
    max_lines = min(spare_bytes // _LINE_COST_BYTES, corpus.size)
    found = _find_lines(file, corpus.max_record_bytes, records, max_lines, threads)
    if found is None:
        return None
    offsets, blank = found
    total = len(offsets) - 1
    order = sort_order(_keys(seed, total - len(blank) - records.header_lines, threads))
    if len(blank) or records.header_lines:
        record_lines = np.delete(np.arange(total), blank)[records.header_lines :]
        order = record_lines.take(order)
    return MappedLines(file, offsets, order, len(blank), threads)


def _find_lines(
    file: MappedFile, limit_bytes: int, records: LineRecords, max_lines: int, threads: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """The lines' offsets, and the numbers of the blank ones. None for too many, or a bad one."""
    text = np.frombuffer(file.content, np.uint8)
    first = len(codecs.BOM_UTF8) if file.content[:3] == codecs.BOM_UTF8 else 0

    def split(span: range) -> _ChunkLines:
        file.check()
        chunk = text[span.start : span.stop]
        ends = line_ends(chunk)
        starts = np.append(0, ends[:-1])
        is_sound = (
            len(ends) > 0
            and ends[-1] == len(chunk)
            and (ends - starts).max() <= limit_bytes
            and records.find_unfinished(0, chunk.data, starts, ends) is None
        )
        blank = np.flatnonzero(blank_lines(chunk, ends))
        return _ChunkLines(ends + span.start, blank, bool(is_sound))

    # Pages that are never written cost nothing, and joining parts would touch twice as many.
    offsets = np.empty(max_lines + 1, np.int64)
    offsets[0] = first
    total = 0
    blanks = []
    for lines in map_ahead(split, _chunks(file, first, limit_bytes), threads):
        if not lines.is_sound or total + len(lines.ends) > max_lines:
            return None
        blanks.append(total + lines.blank)
        offsets[total + 1 : total + 1 + len(lines.ends)] = lines.ends
        total += len(lines.ends)
    return offsets[: total + 1], np.concatenate(blanks)


def _chunks(file: MappedFile, start: int, limit_bytes: int) -> Iterator[range]:
    """Ranges of whole lines. At a line that is past the limit, a last range ends inside it."""
    size = len(file.content)
    while start < size:
        file.check()
        least = min(start + 2 * _CHUNK_BYTES, size - 1)
        stop = file.content.find(b"\n", least, least + limit_bytes + 1) + 1
        yield range(start, stop or least + 1)
        start = stop or size


def _keys(seed: int, count: int, threads: int) -> NDArray[np.uint64]:
    keys = np.empty(count, np.uint64)

    def fill(start: int) -> None:
        chunk = keys[start : start + _CHUNK_KEYS]
        chunk[:] = record_keys(seed, 0, np.arange(start, start + len(chunk)))

    map_all(fill, range(0, count, _CHUNK_KEYS), threads)
    return keys
