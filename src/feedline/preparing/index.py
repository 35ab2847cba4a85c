"""`feedline index`: line indexes, built by all ranks. A large file is a job of its own."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import offsets_of
from feedline.corpus.blocks import Corpus, FileRange, block_bytes_for, open_corpus
from feedline.corpus.inputs import Input
from feedline.corpus.line_index import ENTRY, HEADER, LineIndex, join_entries
from feedline.errors import FeedlineError
from feedline.jobs.executor import Executor
from feedline.jobs.job import Job, open_job
from feedline.jobs.journal import Receipt
from feedline.jobs.phases import run_spans
from feedline.jobs.publishing import publish
from feedline.jobs.spool import Address, Spool, as_bytes
from feedline.storage import local
from feedline.storage.cache import Cache

_SMALL_BLOCKS = 8  # a file of up to this many is one task


class Indexed(Receipt, frozen=True):
    file: int  # its number among the inputs
    records: int
    location: str  # the index's path, or the cache's
    built: bool  # or else it was up to date


class _ScannedBlock(NamedTuple):
    address: Address  # of its entries, whose lines count from the block's start
    records: int
    lines: int


def index(executor: Executor, inputs: Sequence[Input]) -> list[Indexed]:
    for entry in inputs:
        if entry.kind != "plain":
            raise FeedlineError(
                f"{entry.path} cannot be read by offset, so it can have no line index: "
                "that needs uncompressed UTF-8 text."
            )
    small = []
    large = []
    for file, entry in enumerate(inputs):
        if entry.blob.size <= _SMALL_BLOCKS * block_bytes_for(entry.blob.size):
            small.append(file)
        else:
            large.append(file)

    results = []
    if small:
        my_results = executor.run(
            "Indexing",
            sum(inputs[file].blob.size for file in small),
            lambda file: [_index_small(file, inputs[file])],
            executor.my_share(small),
        )
        results = executor.gather_lists(my_results)
    results += [_index_large(executor, file, inputs[file]) for file in large]
    return sorted(results, key=lambda result: result.file)


def _index_small(file: int, entry: Input) -> Indexed:
    line_index = LineIndex.of(entry, Cache())
    found = line_index.find()
    entries = found or line_index.build(beside=True)
    if entries.location is None:
        raise FeedlineError(
            f"The index of {entry.path} can be written neither beside it nor in "
            f"{line_index.cache.folder}. Set FEEDLINE_CACHE_DIR to a folder that you can write."
        )
    return Indexed(entry.blob.size, file, len(entries.array), entries.location, built=not found)


def _index_large(executor: Executor, file: int, entry: Input) -> Indexed:
    def find() -> Indexed | None:
        found = line_index.find()
        if found and found.location:
            return Indexed(entry.blob.size, file, len(found.array), found.location, built=False)
        return None

    line_index = executor.on_rank_zero(lambda: LineIndex.of(entry, Cache()))
    if up_to_date := executor.on_rank_zero(find):
        return up_to_date
    beside = executor.on_rank_zero(lambda: _can_write(storage.parent(entry.path)))
    cache = os.path.abspath(line_index.cache.folder)
    output = line_index.path if beside else os.path.join(cache, line_index.stamp.hex())
    corpus = open_corpus([entry])
    identity = ("index", line_index.stamp, corpus.block_bytes)
    with open_job(executor.overwriting(), output, [], identity) as job:
        staged = os.path.join(job.folder, "index")
        spool = Spool(job.scratch, "entries")
        blocks = _scan(job, corpus, spool)
        records = _write(job, line_index, blocks, spool, staged)
        if beside:
            publish(job, [(staged, output)])
        else:
            executor.on_rank_zero(lambda: _copy_to_cache(line_index, staged))
    return Indexed(entry.blob.size, file, records, output if beside else cache, built=True)


def _can_write(folder: str) -> bool:
    try:
        storage.check_writable(folder)
    except FeedlineError:
        return False
    return True


def _scan(job: Job, corpus: Corpus, spool: Spool) -> list[_ScannedBlock]:
    file_ranges = corpus.file_ranges()

    def entries_of(file_range: FileRange) -> tuple[NDArray[Any], int]:
        block = corpus.plain_block(file_range)
        lines = corpus.lines_of(block)
        return join_entries([(block.offset, lines)]), lines.total

    def scan(span: range) -> Iterator[_ScannedBlock]:
        for file_range in file_ranges[span.start : span.stop]:
            entries, lines = entries_of(file_range)
            yield _ScannedBlock(spool.append([entries]), len(entries), lines)

    first_entries, _ = entries_of(file_ranges[0])
    least_bytes = first_entries.nbytes * len(file_ranges) // 2
    job.check_space(output_bytes=least_bytes, scratch_bytes=least_bytes)
    return run_spans(
        job,
        "scan",
        "Indexing",
        scan,
        unit_bytes=np.array([file_range.input_bytes for file_range in file_ranges]),
        span_cost=corpus.block_bytes,
        result_type=_ScannedBlock,
        files=lambda span, blocks: [spool.path(block.address) for block in blocks],
    )


def _write(
    job: Job, line_index: LineIndex, blocks: list[_ScannedBlock], spool: Spool, path: str
) -> int:
    """Returns the number of records."""
    records_before = offsets_of(np.array([block.records for block in blocks]))
    lines_before = offsets_of(np.array([block.lines for block in blocks]))
    offsets = HEADER.size + records_before * ENTRY.itemsize
    records = int(records_before[-1])

    def write(span: range) -> Iterator[None]:
        with local.writing(path) as descriptor:
            if span.start == 0:
                local.write_at(descriptor, 0, line_index.header(records))
            for number in span:
                entries = spool.read(blocks[number].address, ENTRY, blocks[number].records)
                entries["line"] += np.uint64(lines_before[number])
                local.write_at(descriptor, int(offsets[number]), as_bytes(entries))
                yield None

    job.create_files("write", {path: int(offsets[-1])})
    run_spans(
        job,
        "write",
        "Writing",
        write,
        unit_bytes=np.diff(offsets),
        span_cost=block_bytes_for(int(offsets[-1])),
        files=lambda span, results: [path],
    )
    return records


def _copy_to_cache(line_index: LineIndex, staged: str) -> None:
    blob = storage.open_blob(staged)
    line_index.put_in_cache(blob.size, lambda descriptor: local.download(blob, descriptor))
