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

from feedline import storage
from feedline.arrays import offsets_of
from feedline.corpus.blocks import Corpus, open_corpus
from feedline.corpus.inputs import TABLE_KINDS, Input
from feedline.errors import FeedlineError
from feedline.preparing.job import Job, identity_of, open_job
from feedline.preparing.journal import Receipt
from feedline.preparing.line_runs import LINE, LineRuns, scatter_lines
from feedline.preparing.mapped import MappedLines, map_lines
from feedline.preparing.publishing import publish
from feedline.preparing.sorting import gather_bytes, open_sorter, sizes_before
from feedline.preparing.team import Team, spans_of
from feedline.storage import local

_RELEASE_BYTES = 32 << 20


@dataclass(frozen=True)
class Shuffled:
    seed: int
    lines: int
    blank_lines: int
    outputs: list[str]


class _Written(Receipt, frozen=True):
    start: int
    stop: int


def shuffle(
    team: Team,
    inputs: Sequence[Input],
    output: str,
    seed: int | None,
    shards: int | None,
    max_record_bytes: int,
    stream: BinaryIO | None = None,
) -> Shuffled:
    """Write `output`, or its shards. With a `stream`, `output` only names a place for scratch."""
    outputs = _shard_paths(output, shards)
    _check_paths(inputs, outputs)
    corpus = open_corpus(inputs, max_record_bytes)
    files = identity_of(entry.blob for entry in inputs)
    identity = "shuffle", files, corpus.block_bytes, max_record_bytes, seed, shards
    with open_job(team, output, outputs, identity) as job:
        job.check_space(0 if stream else corpus.size)
        if seed is None:
            seed = team.on_first(lambda: job.remember("seed", lambda: secrets.randbits(32), int))
            team.report.say(f"Seed: {seed} (repeat this order with --seed {seed})")
        source = map_lines(team, corpus, seed) or _scatter(job, corpus, seed, bool(stream))
        if stream:
            stream.writelines(text.data for text in _texts(job, source))
            stream.flush()
        else:
            staged = [os.path.join(job.folder, str(number)) for number in range(len(outputs))]
            cuts = [source.lines * number // len(staged) for number in range(len(staged) + 1)]
            if isinstance(source, MappedLines):
                _write_mapped(job, source, staged, cuts)
            else:
                _write(job, source, staged, cuts)
            team.on_first(lambda: _keep_modes(staged, outputs))
            publish(job, list(zip(staged, outputs, strict=True)))
    return Shuffled(seed, source.lines, source.blank_lines, outputs)


def _scatter(job: Job, corpus: Corpus, seed: int, streamed: bool) -> LineRuns:
    job.check_space(0 if streamed else corpus.size, corpus.size)
    known = all(entry.kind == "plain" for entry in corpus.inputs)
    sorter = open_sorter(job, LINE, corpus.size if known else None, corpus.block_bytes)
    return scatter_lines(job, corpus, sorter, seed)


def _texts(job: Job, source: MappedLines | LineRuns) -> Iterator[NDArray[np.uint8]]:
    if isinstance(source, MappedLines):
        yield from source.read(0, source.lines)
        return
    costs = source.sorter.costs(source.sizes)
    target = gather_bytes(job, source.sorter, len(source.places), int(costs.sum()))
    for buckets in spans_of(costs, target) if source.lines else []:
        yield from (items.columns[0] for items in source.sorter.in_order(source.places, buckets))


def _write_mapped(job: Job, source: MappedLines, paths: list[str], cuts: list[int]) -> None:
    def write(shard: int) -> Iterator[Receipt]:
        with local.writing(paths[shard]) as descriptor:
            offset = 0
            for text in source.read(cuts[shard], cuts[shard + 1]):
                offset = local.write_at(descriptor, offset, text)
                if offset % _RELEASE_BYTES < len(text):
                    local.release(descriptor)
                yield Receipt(len(text))
        local.sync(paths[shard])

    sizes = [source.size(start, stop) for start, stop in itertools.pairwise(cuts)]
    job.create("write", dict(zip(paths, sizes, strict=True)))
    job.team.run("Writing", sum(sizes), write, range(len(paths)), workers=1)


def _write(job: Job, runs: LineRuns, paths: list[str], cuts: list[int]) -> None:
    """The shards lie end to end in the one order. `cuts` counts the lines before each."""
    sorter, offsets = runs.sorter, offsets_of(runs.sizes[:, 1]).tolist()
    bounds = sizes_before(job, sorter, runs.places, runs.sizes, cuts)[:, 0].tolist()
    job.create("write", dict(zip(paths, np.diff(bounds).tolist(), strict=True)))

    def put(offset: int, text: NDArray[np.uint8]) -> None:
        while len(text):
            shard = bisect.bisect_right(bounds, offset) - 1
            count = min(len(text), bounds[shard + 1] - offset)
            with local.writing(paths[shard]) as descriptor:
                local.write_at(descriptor, offset - bounds[shard], text[:count])
            offset, text = offset + count, text[count:]

    def write(buckets: range) -> Iterator[_Written | None]:
        offset = offsets[buckets.start]
        for items in sorter.in_order(runs.places, buckets):
            put(offset, items.columns[0])
            offset += len(items.columns[0])
            yield None
        yield _Written(offset - offsets[buckets.start], buckets.start, buckets.stop)

    def touched(written: _Written) -> list[str]:
        first = bisect.bisect_right(bounds, offsets[written.start]) - 1
        return paths[first : bisect.bisect_left(bounds, offsets[written.stop])]

    phase, costs = job.phase("write", _Written), sorter.costs(runs.sizes)
    target = gather_bytes(job, sorter, len(runs.places), int(costs.sum()))
    tasks = spans_of(costs, target, (range(done.start, done.stop) for done in phase.done))
    phase.run("Writing", offsets[-1], write, job.team.mine(tasks) if runs.lines else [], touched)


def _keep_modes(staged: list[str], outputs: list[str]) -> None:
    """A private file that is shuffled in place stays private."""
    for new, old in zip(staged, outputs, strict=True):
        if os.path.isfile(old):
            os.chmod(new, os.stat(old).st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)


def _shard_paths(output: str, shards: int | None) -> list[str]:
    if not os.path.basename(output) or storage.is_bucket(output):
        raise FeedlineError(f"{output} is a folder. Name an output inside it.")
    stem, suffix = os.path.splitext(output)
    if suffix in (".gz", ".zst", ".bz2", ".xz", ".parquet", ".arrow"):
        raise FeedlineError(f"shuffle writes plain lines, so the name {output} would mislead.")
    if shards is None:
        return [output]
    return [f"{stem}-{number:05d}-of-{shards:05d}{suffix}" for number in range(shards)]


def _check_paths(inputs: Sequence[Input], outputs: list[str]) -> None:
    """A file may be shuffled in place. Among others, it is most likely an earlier run's output."""
    targets = set(outputs)
    for entry in inputs:
        if entry.kind in TABLE_KINDS:
            raise FeedlineError(
                f"{entry.path} is a table ({entry.kind}), and shuffle moves lines. "
                "`feedline prepare --shuffle` takes tables."
            )
        path = entry.path if storage.is_remote(entry.path) else os.path.realpath(entry.path)
        if path in targets and (len(inputs) > 1 or len(outputs) > 1):
            raise FeedlineError(
                f"{entry.path} is both an input and the output. Name another output."
            )
