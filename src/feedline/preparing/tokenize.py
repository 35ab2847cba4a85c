"""The tokenizing phase: each block of the corpus becomes a segment."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.corpus.blocks import Block, Corpus, FileRange
from feedline.corpus.lines import split_lines
from feedline.corpus.texts import TextReader, Texts
from feedline.errors import InputError
from feedline.jobs.executor import Executor
from feedline.jobs.job import Job
from feedline.jobs.phases import open_phase
from feedline.preparing.in_place import InPlaceWriter, check_still_there
from feedline.preparing.segments import Segment, SegmentStore, Skipped, Tallies, TokenizedBlock
from feedline.tokenizing.encoder import Encoded
from feedline.tokens.documents import Documents
from feedline.tokens.layout import misfit_id
from feedline.tokens.meta import ORIGINS


@dataclass(frozen=True)
class Tokenizing:
    """How records become documents."""

    key: str
    encode: Callable[[Texts], Encoded]  # it may add to the bad records
    dtype: np.dtype[Any]
    skip_bad: bool = False
    keep_empty: bool = False
    reader: type[TextReader] = TextReader
    masked: bool = False  # whether `encode` gives a loss mask


def tokenize(
    job: Job,
    corpus: Corpus,
    how: Tokenizing,
    store: SegmentStore,
    enough: int | None,
    in_place: bool,
) -> list[Segment]:
    """All segments in input order or, given `enough` documents, those that it takes.

    With `in_place`, the workers write tokens straight into the `.bin` where they can.
    """
    executor = job.executor
    reader = how.reader(corpus, how.key)
    file_ranges = executor.on_rank_zero(corpus.file_ranges)
    phase = open_phase(job, "tokenize", Segment)
    done = {(segment.file_range, segment.block) for segment in phase.done}
    prefix = _ContiguousPrefix(file_ranges, enough)
    executor.on_rank_zero(lambda: check_still_there(store.bin_path, phase.done))
    writer = InPlaceWriter(store, file_ranges, phase.done) if in_place else None

    def blocks_to_do(file_range: FileRange) -> Iterator[Block | None]:
        for block in corpus.blocks(file_range):
            yield None if (file_range, block.number) in done else block

    def work(task: FileRange | Block) -> Iterator[Segment | None]:
        for block in [task] if isinstance(task, Block) else blocks_to_do(task):
            yield None
            if block is None:
                continue
            tokenized = _tokenize_block(block, reader.read(block), how)
            yield from writer.add(tokenized) if writer else [store.write(tokenized)]
            if tokenized.segment.fault:
                return

    def should_stop(segment: Segment) -> bool:
        prefix.add(segment)
        return prefix.complete if enough else segment.fault is not None

    stops = [should_stop(segment) for segment in phase.done]
    left = [] if any(stops) else _unfinished(file_ranges, phase.done)
    my_ranges = _my_ranges(executor, left, enough)
    tasks = _tasks(corpus, my_ranges, blocks_to_do, executor.workers, in_order=bool(enough))
    segments = phase.run(
        "Tokenizing",
        corpus.size,
        work,
        tasks,
        files=store.files_of,
        should_stop=should_stop,
        finish=writer.flush if writer else None,
    )

    for segment in segments:
        prefix.add(segment)
    if not (enough and prefix.documents >= enough):
        _raise_first_fault(corpus, file_ranges, segments)
        assert prefix.complete
    return prefix.segments


def _unfinished(file_ranges: list[FileRange], done: list[Segment]) -> list[FileRange]:
    blocks_done = Counter(segment.file_range for segment in done)
    finished = {
        segment.file_range
        for segment in done
        if segment.is_last and blocks_done[segment.file_range] == segment.block + 1
    }
    return [file_range for file_range in file_ranges if file_range not in finished]


def _my_ranges(
    executor: Executor, left: list[FileRange], enough: int | None
) -> Sequence[FileRange]:
    if not enough:
        return executor.my_share(left)
    # Only one process can tell when the documents before some place are enough.
    return left if executor.is_rank_zero else []


def _tasks(
    corpus: Corpus,
    file_ranges: Sequence[FileRange],
    blocks_of: Callable[[FileRange], Iterator[Block | None]],
    workers: int,
    in_order: bool,
) -> Iterator[FileRange | Block | None]:
    """A task is a range, which the worker reads, or a block that this process has read for it.

    A compressed file or a table can only be read from its start. It is dealt out block by block,
    unless so much else is left that one worker can take it alone and not finish last.
    """
    left_bytes = sum(file_range.input_bytes for file_range in file_ranges)
    for file_range in file_ranges:
        for_one_worker = not in_order and file_range.input_bytes * workers <= left_bytes
        if for_one_worker or corpus.inputs[file_range.file].kind == "plain":
            yield file_range
        else:
            yield from blocks_of(file_range)
        left_bytes -= file_range.input_bytes


class _ContiguousPrefix:
    """The segments that are there without a gap from the start of the input.

    It is complete at the input's end, at a fault, or once it has `enough` documents.
    """

    def __init__(self, file_ranges: list[FileRange], enough: int | None) -> None:
        self.segments: list[Segment] = []
        self.documents = 0
        self._enough = enough
        self._later_ranges = iter(file_ranges)
        self._next_range = next(self._later_ranges, None)
        self._next_block = 0
        self._seen: dict[tuple[FileRange | None, int], Segment] = {}

    @property
    def complete(self) -> bool:
        return self._next_range is None

    def add(self, segment: Segment) -> None:
        self._seen[segment.file_range, segment.block] = segment
        while found := self._seen.get((self._next_range, self._next_block)):
            self.segments.append(found)
            self.documents += found.size.documents
            if found.fault or (self._enough and self.documents >= self._enough):
                self._next_range = None
            elif found.is_last:
                self._next_range = next(self._later_ranges, None)
                self._next_block = 0
            else:
                self._next_block += 1


def _tokenize_block(block: Block, texts: Texts, how: Tokenizing) -> TokenizedBlock:
    encoded = how.encode(texts)
    counts = encoded.counts
    records = np.arange(len(counts)) if how.keep_empty else np.flatnonzero(counts)
    origins = np.empty(len(records), ORIGINS.dtype)
    origins["input"] = block.file_range.file
    origins["line"] = texts.lines[records]
    documents = Documents(
        tokens=_checked_cast(encoded.sequences.ids, how.dtype),
        lengths=encoded.sequences.lengths.astype(np.int32),
        counts=counts[records].astype(np.int32),
        origins=origins,
    )
    if how.masked:
        assert encoded.loss is not None
        documents = documents.marked(encoded.loss)

    skipped = [Skipped(n, int(texts.lines[n]), cause) for n, cause in sorted(texts.bad.items())]
    fault = None
    if skipped and not how.skip_bad:
        fault = skipped[0]
        skipped = []
        records = records[records < fault.record]
        documents, _ = documents.split(len(records))
    segment = Segment(
        work_bytes=block.input_bytes,
        file_range=block.file_range,
        block=block.number,
        is_last=block.is_last,
        records=len(texts.counts),
        lines=texts.total_lines,
        size=documents.size,
        skipped=len(skipped),
        fault=fault,
    )
    tallies = Tallies(encoded.dropped, encoded.noted)
    return TokenizedBlock(segment, documents, records, skipped, tallies)


def _checked_cast(ids: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if (misfit := misfit_id(ids, dtype)) is not None:
        raise InputError(
            f"The tokenizer gave the id {misfit:,}, which is outside its own vocabulary and does "
            f"not fit the dataset's {dtype}. Most likely its template (the post_processor of "
            "tokenizer.json) has the ids of another vocabulary: correct them there."
        )
    return ids.astype(dtype, copy=False)


def _raise_first_fault(
    corpus: Corpus, file_ranges: list[FileRange], segments: list[Segment]
) -> None:
    by_block = {(segment.file_range, segment.block): segment for segment in segments}
    faulty = [key for key, segment in by_block.items() if segment.fault]
    if not faulty:
        return
    its_range, its_block = min(faulty)
    fault = by_block[its_range, its_block].fault
    assert fault
    line = fault.line + _count_lines(corpus, its_range, by_block, blocks=its_block)
    for earlier in file_ranges:
        if earlier.file == its_range.file and earlier < its_range:
            line += _count_lines(corpus, earlier, by_block, blocks=None)
    entry = corpus.inputs[its_range.file]
    raise InputError(
        f"{entry.path}, {entry.unit} {line:,}: {fault.cause}\n{corpus.advice.on_bad_record()}"
    )


def _count_lines(
    corpus: Corpus,
    file_range: FileRange,
    by_block: dict[tuple[FileRange, int], Segment],
    blocks: int | None,
) -> int:
    """The lines in a range's first `blocks` blocks, or in all: from segments, or by reading."""
    lines = 0
    number = 0
    while number != blocks and (segment := by_block.get((file_range, number))):
        lines += segment.lines
        number += 1
        if segment.is_last:
            return lines
    if number == blocks:
        return lines
    for block in itertools.islice(corpus.blocks(file_range), number, blocks):
        lines += split_lines(block.text).total if block.rows is None else len(block.rows)
    return lines
