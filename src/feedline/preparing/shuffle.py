"""`feedline shuffle`: the lines of many files in a uniform order. Lines are never parsed."""

import bisect
import itertools
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.corpus.blocks import open_corpus
from feedline.corpus.inputs import Input
from feedline.jobs.executor import Executor
from feedline.jobs.job import Job, identity_of, open_job
from feedline.jobs.journal import Receipt
from feedline.jobs.phases import cut_spans, run_spans
from feedline.jobs.publishing import publish
from feedline.preparing.shuffle_in_memory import MappedLines, map_lines
from feedline.preparing.shuffle_paths import check_inputs, output_paths, warn_of_earlier_outputs
from feedline.preparing.shuffle_records import inspect_inputs
from feedline.preparing.shuffle_scatter import ScatteredLines, scatter_lines
from feedline.storage import local

_RELEASE_BYTES = 32 << 20


@dataclass(frozen=True)
class ShuffleOptions:
    seed: int | None  # None draws one
    shards: int | None
    header: bool
    max_record_bytes: int


@dataclass(frozen=True)
class Shuffled:
    seed: int
    lines: int
    blank_lines: int
    outputs: list[str]


def shuffle(
    executor: Executor,
    inputs: Sequence[Input],
    output: str,
    options: ShuffleOptions,
    stream: BinaryIO | None = None,
) -> Shuffled:
    """Write `output`, or its shards. With a `stream`, `output` only names a place for scratch."""
    outputs = output_paths(output, options.shards)
    check_inputs(inputs, outputs)
    executor.on_rank_zero(lambda: warn_of_earlier_outputs(inputs, output, outputs))
    corpus = open_corpus(inputs, options.max_record_bytes)
    output_bytes = 0 if stream else corpus.size
    identity = ("shuffle", identity_of(entry.blob for entry in inputs), corpus.block_bytes, options)
    with open_job(executor, output, outputs, identity) as job:
        job.check_space(output_bytes)
        records = executor.on_rank_zero(lambda: inspect_inputs(corpus, options.header))
        seed = _drawn_seed(job) if options.seed is None else options.seed
        source: MappedLines | ScatteredLines | None = map_lines(executor, corpus, records, seed)
        if source is None:
            job.check_space(output_bytes, scratch_bytes=corpus.size)
            source = scatter_lines(job, corpus, records, seed)
        if stream:
            stream.write(records.header)
            stream.writelines(text.data for text in _all_text(source))
            stream.flush()
        else:
            _write_files(job, source, records.header, outputs)
    return Shuffled(seed, source.lines, source.blank_lines, outputs)


def _drawn_seed(job: Job) -> int:
    seed = job.executor.on_rank_zero(
        lambda: job.remember("seed", lambda: secrets.randbits(32), int)
    )
    job.executor.report.say(f"Seed: {seed} (repeat this order with --seed {seed})")
    return seed


def _all_text(source: MappedLines | ScatteredLines) -> Iterator[NDArray[np.uint8]]:
    if isinstance(source, MappedLines):
        yield from source.read(0, source.lines)
    elif source.lines:
        costs = source.scattered.costs
        for buckets in cut_spans(costs, source.scattered.span_cost(int(costs.sum()))):
            yield from (items.columns[0] for items in source.scattered.in_order(buckets))


def _write_files(
    job: Job, source: MappedLines | ScatteredLines, header: bytes, outputs: list[str]
) -> None:
    """The shards lie end to end in the one order."""
    staged = [os.path.join(job.folder, str(number)) for number in range(len(outputs))]
    lines_before = [source.lines * number // len(staged) for number in range(len(staged) + 1)]
    if isinstance(source, MappedLines):
        _write_mapped(job, source, staged, lines_before, len(header))
    else:
        _write_scattered(job, source, staged, lines_before, len(header))

    def finish() -> None:
        for path, output in zip(staged, outputs, strict=True):
            if header:
                with local.writing(path) as descriptor:
                    local.write_at(descriptor, 0, header)
            if os.path.isfile(output):  # a private file that is shuffled in place stays private
                os.chmod(path, os.stat(output).st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)

    job.executor.on_rank_zero(finish)
    publish(job, list(zip(staged, outputs, strict=True)))


def _write_mapped(
    job: Job, source: MappedLines, paths: list[str], lines_before: list[int], header_bytes: int
) -> None:
    def write(shard: int) -> Iterator[Receipt]:
        with local.writing(paths[shard]) as descriptor:
            offset = header_bytes
            for text in source.read(lines_before[shard], lines_before[shard + 1]):
                offset = local.write_at(descriptor, offset, text)
                if offset % _RELEASE_BYTES < len(text):
                    local.release(descriptor)
                yield Receipt(len(text))
        local.sync(paths[shard])

    sizes = [source.size(start, stop) for start, stop in itertools.pairwise(lines_before)]
    _create_shards(job, paths, sizes, header_bytes)
    job.executor.run("Writing", sum(sizes), write, range(len(paths)), workers=1)


def _write_scattered(
    job: Job, source: ScatteredLines, paths: list[str], lines_before: list[int], header_bytes: int
) -> None:
    """Offsets count in the text of all shards end to end, without their headers."""
    scattered = source.scattered
    bucket_bytes = scattered.sizes[:, 1]
    bucket_offsets = offsets_of(bucket_bytes).tolist()
    shard_offsets = scattered.bytes_before(lines_before)[:, 0].tolist()
    _create_shards(job, paths, np.diff(shard_offsets).tolist(), header_bytes)
    if not source.lines:
        return

    def write_text(offset: int, text: NDArray[np.uint8]) -> None:
        while len(text):
            shard = bisect.bisect_right(shard_offsets, offset) - 1
            count = min(len(text), shard_offsets[shard + 1] - offset)
            with local.writing(paths[shard]) as descriptor:
                in_shard = header_bytes + offset - shard_offsets[shard]
                local.write_at(descriptor, in_shard, text[:count])
            offset += count
            text = text[count:]

    def write_buckets(buckets: range) -> Iterator[None]:
        offset = bucket_offsets[buckets.start]
        for items in scattered.in_order(buckets):
            write_text(offset, items.columns[0])
            offset += len(items.columns[0])
            yield None

    def shards_of(buckets: range) -> list[str]:
        first = bisect.bisect_right(shard_offsets, bucket_offsets[buckets.start]) - 1
        return paths[first : bisect.bisect_left(shard_offsets, bucket_offsets[buckets.stop])]

    run_spans(
        job,
        "write",
        "Writing",
        write_buckets,
        unit_bytes=bucket_bytes,
        unit_costs=scattered.costs,
        span_cost=scattered.span_cost(int(scattered.costs.sum())),
        files=lambda buckets, results: shards_of(buckets),
    )


def _create_shards(job: Job, paths: list[str], text_bytes: list[int], header_bytes: int) -> None:
    sizes = {path: header_bytes + size for path, size in zip(paths, text_bytes, strict=True)}
    job.create_files("write", sizes)
