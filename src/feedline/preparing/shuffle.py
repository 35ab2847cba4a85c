"""`feedline shuffle`: the lines of many files in a uniform order. Lines are never parsed."""

import bisect
import secrets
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
from feedline.jobs.phases import cut_spans, run_spans
from feedline.jobs.scattered import Scattered
from feedline.preparing.shuffle_in_memory import shuffle_in_memory
from feedline.preparing.shuffle_output import ShuffleOutput
from feedline.preparing.shuffle_paths import check_inputs, output_paths, warn_of_earlier_outputs
from feedline.preparing.shuffle_records import inspect_inputs
from feedline.preparing.shuffle_scatter import scatter_lines
from feedline.storage import local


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
        if records.header:
            executor.report.say(records.describe_header())
        seed = _drawn_seed(job) if options.seed is None else options.seed
        destination = ShuffleOutput(job, records.header, stream, outputs)
        counts = shuffle_in_memory(corpus, records, seed, destination)
        if counts is None:
            job.check_space(output_bytes, scratch_bytes=corpus.size)
            scattered, counts = scatter_lines(job, corpus, records, seed)
            if stream:
                _write_stream(scattered, records.header, stream)
            else:
                _write_shards(scattered, destination)
        if not stream:
            destination.publish_shards()
    return Shuffled(seed, counts.lines, counts.blank_lines, outputs)


def _drawn_seed(job: Job) -> int:
    seed = job.executor.on_rank_zero(
        lambda: job.remember("seed", lambda: secrets.randbits(32), int)
    )
    job.executor.report.say(f"Seed: {seed} (repeat this order with --seed {seed})")
    return seed


def _write_stream(scattered: Scattered, header: bytes, stream: BinaryIO) -> None:
    stream.write(header)
    if scattered.counts.any():
        costs = scattered.costs
        for buckets in cut_spans(costs, scattered.span_cost(int(costs.sum()))):
            stream.writelines(items.columns[0].data for items in scattered.in_order(buckets))
    stream.flush()


def _write_shards(scattered: Scattered, output: ShuffleOutput) -> None:
    """Offsets count in the text of all shards end to end, without their headers."""
    paths = output.staged
    lines = int(scattered.counts.sum())
    bucket_bytes = scattered.sizes[:, 1]
    bucket_offsets = offsets_of(bucket_bytes).tolist()
    shard_offsets = scattered.bytes_before(output.lines_before(lines))[:, 0].tolist()
    output.create_shards(np.diff(shard_offsets).tolist())
    if not lines:
        return

    def write_text(offset: int, text: NDArray[np.uint8]) -> None:
        while len(text):
            shard = bisect.bisect_right(shard_offsets, offset) - 1
            count = min(len(text), shard_offsets[shard + 1] - offset)
            with local.writing(paths[shard]) as descriptor:
                in_shard = len(output.header) + offset - shard_offsets[shard]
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
        output.job,
        "write",
        "Writing",
        write_buckets,
        unit_bytes=bucket_bytes,
        unit_costs=scattered.costs,
        span_cost=scattered.span_cost(int(scattered.costs.sum())),
        files=lambda buckets, results: shards_of(buckets),
    )
