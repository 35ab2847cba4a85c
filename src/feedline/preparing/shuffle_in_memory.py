"""The shuffle of one plain local file that fits in memory: the same order, with no scratch files.

The file is mapped, and threads gather its lines for the output. That takes seconds, so an
interrupted job does it again. It happens in a child process, because a file that is cut while it is
mapped kills its reader with SIGBUS.
"""

import codecs
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.corpus.blocks import Corpus
from feedline.corpus.lines import blank_lines, line_ends
from feedline.errors import FeedlineError
from feedline.jobs.executor import Executor
from feedline.jobs.items import sort_order, take_bytes
from feedline.jobs.journal import Receipt
from feedline.jobs.workers import run_in_child
from feedline.order.corpus import record_keys
from feedline.preparing.shuffle_output import LineCounts, ShuffleOutput
from feedline.preparing.shuffle_records import LineRecords
from feedline.storage import local
from feedline.storage.mapping import MappedFile
from feedline.threads import map_ahead, map_all

_LINE_COST_BYTES = 40
_CHUNK_BYTES = 2 << 20
_CHUNK_KEYS = 1 << 15
_MAX_THREADS = 8  # more do not make the one writer faster
_RELEASE_BYTES = 32 << 20


def shuffle_in_memory(
    corpus: Corpus, records: LineRecords, seed: int, output: ShuffleOutput
) -> LineCounts | None:
    """None if the corpus needs the general way, which also explains what is wrong with a line."""
    executor = output.job.executor
    entry = corpus.inputs[0]
    is_one_plain_file = len(corpus.inputs) == 1 and entry.kind == "plain"
    fits = corpus.size < executor.resources.memory_bytes
    if executor.group.size > 1 or not is_one_plain_file or not fits:
        return None

    def shuffle() -> Iterator[Any]:
        """Yields the counts and the output's size, and then receipts for what is written."""
        if lines := _map_lines(executor, corpus, records, seed):
            yield LineCounts(lines.lines, lines.blank_lines), lines.size(0, lines.lines)
            yield from _write(lines, output)

    try:
        with contextlib.closing(run_in_child(shuffle)) as results:
            counts: LineCounts | None
            counts, total_bytes = next(results, (None, 0))
            if output.stream:
                next(results, None)  # a stream gives no receipts, so this waits for its end
            elif counts:
                executor.run("Writing", total_bytes, lambda _: results, tasks=[0], workers=1)
    except FeedlineError:
        entry.blob.read(0, min(entry.blob.size, 1))  # raises a clearer error if the file changed
        raise
    return counts


@dataclass(frozen=True)
class _MappedLines:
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
            chunk = take_bytes(text, self.offsets, self.order[first : min(first + step, stop)])
            self.file.check()  # so that no bytes of an overwritten file are handed on
            return chunk

        return map_ahead(gather, range(start, stop, step), self.threads)


class _ChunkLines(NamedTuple):
    ends: NDArray[np.int64]  # in the file
    blank: NDArray[np.int64]  # numbers in the chunk
    is_sound: bool


def _write(lines: _MappedLines, output: ShuffleOutput) -> Iterator[Receipt]:
    if output.stream:
        output.stream.write(output.header)
        output.stream.writelines(text.data for text in lines.read(0, lines.lines))
        output.stream.flush()
        return
    shards = list(itertools.pairwise(output.lines_before(lines.lines)))
    output.create_shards([lines.size(start, stop) for start, stop in shards])
    for path, (start, stop) in zip(output.staged, shards, strict=True):
        with local.writing(path) as descriptor:
            offset = len(output.header)
            for text in lines.read(start, stop):
                offset = local.write_at(descriptor, offset, text)
                if offset % _RELEASE_BYTES < len(text):
                    local.release(descriptor)
                yield Receipt(len(text))
        local.sync(path)


def _map_lines(
    executor: Executor, corpus: Corpus, records: LineRecords, seed: int
) -> _MappedLines | None:
    spare_bytes = executor.resources.memory_bytes - corpus.size
    file = corpus.inputs[0].blob.map()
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
    return _MappedLines(file, offsets, order, len(blank), threads)


def _find_lines(
    file: MappedFile, limit_bytes: int, records: LineRecords, max_lines: int, threads: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """The lines' offsets, and the numbers of the blank ones. None for too many, or a bad one."""
    text = np.frombuffer(file.content, np.uint8)
    first = len(codecs.BOM_UTF8) if file.content[:3] == codecs.BOM_UTF8 else 0

    def split(span: range) -> _ChunkLines:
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
