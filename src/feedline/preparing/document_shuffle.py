"""Documents that are already tokens, put into the order of their keys."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.corpus.blocks import block_bytes_for
from feedline.preparing.assembly import Content
from feedline.preparing.job import Job
from feedline.preparing.journal import Receipt
from feedline.preparing.sorting import (
    Items,
    Sorter,
    bucket_sizes,
    gather_bytes,
    open_sorter,
    sizes_before,
)
from feedline.preparing.spool import Place, as_bytes
from feedline.preparing.team import spans_of
from feedline.tokens.documents import Documents, Position
from feedline.tokens.meta import ORIGINS

# The columns are a document's tokens and the lengths of its sequences.
_ROW = np.dtype(
    [("key", "<u8"), ("file", "<u4"), ("origin", ORIGINS.dtype), ("sizes", "<i8", (2,))]
)
_LENGTH_BYTES = 4


class Keyed(NamedTuple):
    documents: Documents
    keys: NDArray[np.uint64]
    file: int  # decides between equal keys


class _Scattered(Receipt, frozen=True):
    start: int
    stop: int
    runs: list[Place]


def shuffled(
    job: Job, content: Content, keyed: Callable[[range], Iterable[Keyed]], count: int | None = None
) -> Content:
    """The first `count` documents by key. `keyed` reads the ranges of `content`."""
    width, total = content.dtype.itemsize, content.total
    total_bytes = total.tokens * width + total.sequences * _LENGTH_BYTES
    total_bytes += total.documents * _ROW.itemsize
    sorter = open_sorter(job, _ROW, total_bytes, block_bytes_for(total_bytes))
    runs = _scatter(job, content, keyed, sorter, total_bytes)
    sizes = bucket_sizes(job, sorter, runs)
    units = np.array([_ROW.itemsize, width, _LENGTH_BYTES])
    documents, tokens, sequences = (offsets_of(column) for column in (sizes // units).T)
    kept = min(count or total.documents, total.documents)
    kept_tokens, kept_sequences = sizes_before(job, sorter, runs, sizes, [kept])[0] // units[1:]
    buckets = int(documents.searchsorted(kept))

    def read(span: range) -> Iterator[Documents]:
        left = kept - int(documents[span.start])
        for rows, (ids, lengths) in sorter.in_order(runs, span):
            counts = (rows["sizes"][:, 1] // _LENGTH_BYTES).astype(np.int32)
            run = Documents(ids.view(content.dtype), lengths.view(np.int32), counts, rows["origin"])
            yield run if len(run) <= left else run.split(left)[0]
            left = max(left - len(run), 0)

    costs = sorter.costs(sizes)[:buckets]
    return Content(
        content.dtype,
        Position(kept, int(kept_sequences), int(kept_tokens)),
        np.minimum(documents[1 : buckets + 1], kept),
        costs,
        gather_bytes(job, sorter, len(runs), int(costs.sum())),
        lambda bucket: Position(*(int(sums[bucket]) for sums in (documents, sequences, tokens))),
        read,
    )


def _scatter(
    job: Job, content: Content, keyed: Callable[[range], Iterable[Keyed]], sorter: Sorter, size: int
) -> list[Place]:
    def scatter(span: range) -> Iterator[_Scattered | None]:
        runs = []
        for written in sorter.scatter((None, _items(*part)) for part in keyed(span)):
            runs += [written[1]] if written else []
            yield None
        weight = int(content.weights[span.start : span.stop].sum())
        yield _Scattered(weight, span.start, span.stop, runs)

    phase, total = job.phase("scatter", _Scattered), int(content.weights.sum())
    left = size - size * sum(receipt.weight for receipt in phase.done) // max(total, 1)
    job.check_space(0, left, counted=False)
    target = min(sorter.budget_bytes * 7 // 8, total // job.team.all_workers + 1)
    tasks = spans_of(content.weights, target, (range(r.start, r.stop) for r in phase.done))
    receipts = phase.run(
        "Scattering", total, scatter, job.team.mine(tasks), lambda r: map(sorter.spool.path, r.runs)
    )
    return [run for receipt in receipts for run in receipt.runs]


def _items(documents: Documents, keys: NDArray[Any], file: int) -> Items:
    rows = np.empty(len(documents), _ROW)
    rows["key"], rows["file"], rows["origin"] = keys, file, documents.origins
    tokens = np.diff(offsets_of(documents.lengths)[offsets_of(documents.counts)])
    rows["sizes"][:, 0] = tokens * documents.tokens.itemsize
    rows["sizes"][:, 1] = documents.counts.astype(np.int64) * _LENGTH_BYTES
    return Items(rows, [as_bytes(documents.tokens), as_bytes(documents.lengths)])
