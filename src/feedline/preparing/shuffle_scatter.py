"""The first half of a shuffle of lines: number them, give them keys, and scatter them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.corpus.blocks import Block, Corpus, FileRange, too_long_cause
from feedline.corpus.lines import Lines, split_lines
from feedline.errors import InputError
from feedline.jobs.items import Items, take_bytes
from feedline.jobs.job import Job
from feedline.jobs.journal import Receipt
from feedline.jobs.phases import cut_spans, open_phase, run_spans
from feedline.jobs.scattered import Scattered, open_sorter
from feedline.jobs.spool import Address
from feedline.order.corpus import record_keys
from feedline.preparing.shuffle_output import LineCounts
from feedline.preparing.shuffle_records import LineRecords

LINE = np.dtype([("key", "<u8"), ("file", "<u4"), ("sizes", "<u4", (1,))])

_COUNTED_BLOCKS = 8  # by one task


class _Count(NamedTuple):
    records: int  # lines that are not blank
    lines: int


class _ScatteredBlock(NamedTuple):
    range_number: int
    block: int  # its number in that range
    is_last: bool  # of that range
    input_bytes: int
    blank_lines: int


class _SpillReceipt(Receipt, frozen=True):
    """A compressed file is one range of any size, so work is recorded by spills, not by spans."""

    spill: Address
    blocks: list[_ScatteredBlock]


def scatter_lines(
    job: Job, corpus: Corpus, records: LineRecords, seed: int
) -> tuple[Scattered, LineCounts]:
    executor = job.executor
    size_is_known = all(entry.kind == "plain" for entry in corpus.inputs)
    sorter = open_sorter(job, LINE, corpus.size if size_is_known else None, corpus.block_bytes)
    file_ranges = executor.on_rank_zero(corpus.file_ranges)
    counts_before = _counts_before(job, corpus, file_ranges)
    phase = open_phase(job, "scatter", _SpillReceipt)
    done_blocks = [block for receipt in phase.done for block in receipt.blocks]
    done = {(block.range_number, block.block) for block in done_blocks}

    def batches(span: range) -> Iterator[tuple[_ScatteredBlock, Items]]:
        for number in span:
            before = counts_before[number]
            for block in corpus.blocks(file_ranges[number]):
                lines = split_lines(block.text)
                _check_lines(corpus, records, block, lines, before.lines)
                if (number, block.number) not in done:
                    tag = _ScatteredBlock(
                        range_number=number,
                        block=block.number,
                        is_last=block.is_last,
                        input_bytes=block.input_bytes,
                        blank_lines=lines.total - len(lines.ends),
                    )
                    first_record = before.records - records.header_lines
                    yield tag, _items(block, lines, seed, first_record)
                before = _Count(before.records + len(lines.ends), before.lines + lines.total)

    def scatter(span: range) -> Iterator[_SpillReceipt | None]:
        for spilled in sorter.scatter(batches(span)):
            if spilled is None:
                yield None
            else:
                work_bytes = sum(block.input_bytes for block in spilled.tags)
                yield _SpillReceipt(work_bytes, spilled.address, spilled.tags)

    finished = [range(b.range_number, b.range_number + 1) for b in done_blocks if b.is_last]
    range_bytes = np.array([file_range.input_bytes for file_range in file_ranges], np.int64)
    span_bytes = min(4 * sorter.budget_bytes, corpus.size // (4 * executor.all_workers))
    receipts = phase.run(
        "Scattering",
        corpus.size,
        scatter,
        executor.my_share(cut_spans(range_bytes, span_bytes, finished)),
        files=lambda receipt: [sorter.spool.path(receipt.spill)],
    )
    scattered = Scattered.of(executor, sorter, [receipt.spill for receipt in receipts])
    blank_lines = sum(block.blank_lines for receipt in receipts for block in receipt.blocks)
    return scattered, LineCounts(int(scattered.counts.sum()), blank_lines)


def _counts_before(job: Job, corpus: Corpus, file_ranges: list[FileRange]) -> list[_Count]:
    """What lies before each range in its file. A line's key depends on its record number."""
    # The ranges that another follows in the same file. Only plain files have such.
    needed = [number - 1 for number, file_range in enumerate(file_ranges) if file_range.start]

    def count(span: range) -> Iterator[_Count]:
        for number in needed[span.start : span.stop]:
            lines = corpus.lines_of(corpus.plain_block(file_ranges[number]))
            yield _Count(len(lines.ends), lines.total)

    before = [_Count(0, 0)] * len(file_ranges)
    if not needed:
        return before
    counts = run_spans(
        job,
        "count",
        "Counting",
        count,
        unit_bytes=np.array([file_ranges[number].input_bytes for number in needed]),
        span_cost=_COUNTED_BLOCKS * corpus.block_bytes,
        result_type=_Count,
    )
    for number, counted in zip(needed, counts, strict=True):
        earlier = before[number]
        before[number + 1] = _Count(
            earlier.records + counted.records, earlier.lines + counted.lines
        )
    return before


def _check_lines(
    corpus: Corpus, records: LineRecords, block: Block, lines: Lines, lines_before: int
) -> None:
    file = block.file_range.file
    if too_long := block.too_long(lines, corpus.max_record_bytes):
        fault = too_long[0]
        cause = too_long_cause(corpus.max_record_bytes)
    elif unfinished := records.find_unfinished(file, block.text, lines.starts, lines.ends):
        fault, cause = unfinished
    else:
        return
    line = lines_before + lines.numbers[fault]
    raise InputError(f"{corpus.inputs[file].path}, line {line:,}: {cause}")


def _items(block: Block, lines: Lines, seed: int, first_record: int) -> Items:
    """`first_record` is -1 for a block that begins with the file's header, which is left out."""
    left_out = max(-first_record, 0)
    starts = lines.starts[left_out:]
    ends = lines.ends[left_out:]
    count = len(ends)
    file = block.file_range.file
    rows = np.empty(count, LINE)
    rows["key"] = record_keys(seed, file, np.arange(count) + first_record + left_out)
    rows["file"] = file
    rows["sizes"][:, 0] = ends - starts
    text = np.frombuffer(block.text, np.uint8)
    if count == 0:
        text = text[:0]
    elif count < lines.total:
        # The even slices are the lines, and the odd ones what lies between them.
        bounds = np.stack([starts, ends], axis=1).reshape(-1)
        text = take_bytes(text, bounds, np.arange(0, 2 * count, 2))
    return Items(rows, [text])
