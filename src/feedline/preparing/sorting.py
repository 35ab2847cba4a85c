"""Sorting by a uniform 64-bit key, out of core and on any number of machines.

Workers write *runs*: what fits in memory, grouped into buckets by the key's top bits. Whoever then
owns some buckets reads that slice of every run and sorts it. The keys are uniform, so the buckets
are even; slices that still exceed the memory are spread again, by the next bits.
"""

import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.preparing.job import Job
from feedline.preparing.spool import Place, Spool, as_bytes
from feedline.preparing.team import spans_of
from feedline.storage import local

T = TypeVar("T")

_MAX_BITS = 12
_CHUNK_BYTES = 1 << 20  # moved at a time, so that it is written while still in the cache
_CHUNK_KEYS = 1 << 15
_ROW_COST = 3  # the memory for a row and its indices, as a multiple of the row
_SPARE_BYTES = 56 << 20  # a worker's blocks, and what its allocators hold back
_GOOD_RUN_BYTES = 32 << 20
_GOOD_SLICE_BYTES = 256 << 10


class Items(NamedTuple):
    """Rows with the fields `key`, `file` and `sizes`, which counts a row's bytes in each column."""

    rows: NDArray[Any]
    columns: list[NDArray[np.uint8]]

    @property
    def cost_bytes(self) -> int:
        return _ROW_COST * self.rows.nbytes + sum(column.nbytes for column in self.columns)


@dataclass(frozen=True)
class Sorter:
    """A run holds the rows and then the columns, after a table of where the buckets start."""

    row: np.dtype[Any]
    columns: int
    folder: str
    spool: Spool
    budget_bytes: int
    bits: int
    shift: int  # bucket b has the keys from `low` + (b << shift) on
    low: int = 0
    read_columns: bool = True

    @property
    def buckets(self) -> int:
        return 1 << self.bits

    def scatter(self, batches: Iterable[tuple[T, Items]]) -> Iterator[tuple[list[T], Place] | None]:
        """Write runs, and yield each with the tags of its batches; None marks time."""
        tags: list[T] = []
        parts: list[Items] = []
        held = 0
        for tag, items in batches:
            if tags and held + items.cost_bytes > self.budget_bytes:
                yield tags, self._write_run(parts)
                tags, held = [], 0
            tags.append(tag)
            parts.append(items)
            held += items.cost_bytes
            yield None
        if tags:
            yield tags, self._write_run(parts)

    def sizes(self, runs: Iterable[Place]) -> NDArray[np.int64]:
        """[buckets, 1 + columns]: the bytes of each bucket's rows and columns."""
        total = np.zeros((self.buckets, 1 + self.columns), np.int64)
        for run in runs:
            total += np.diff(self._table(run, 0, self.buckets + 1), axis=0)
        return total

    def costs(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        columns = sizes[..., 1:].sum(axis=-1) * self.read_columns
        return _ROW_COST * sizes[..., 0] + columns  # type: ignore[no-any-return]

    def in_order(self, runs: Sequence[Place], buckets: range) -> Iterator[Items]:
        """The items of some buckets, sorted by key and file. Empty ones mark time."""
        ends = buckets.start, buckets.stop
        bounds = np.array([[self._table(run, end, 1)[0] for end in ends] for run in runs])
        sizes = (bounds[:, 1] - bounds[:, 0]).sum(axis=0)
        keys = len(buckets) << self.shift
        if self.costs(sizes) <= self.budget_bytes or sizes[0] == self.row.itemsize or keys == 1:
            items = self._load(runs, bounds)
            yield from _moved(items, sorting_of(items.rows["key"], items.rows["file"]))
            return
        finer = replace(
            self,
            spool=Spool(self.folder, f"finer-{secrets.token_hex(6)}"),
            columns=self.columns * self.read_columns,
            bits=_MAX_BITS,
            shift=max((keys - 1).bit_length() - _MAX_BITS, 0),
            low=self.low + (buckets.start << self.shift),
        )
        slices = ((None, self._load([run], bounds[n : n + 1])) for n, run in enumerate(runs))
        spread = []
        for written in finer.scatter(slices):
            spread += [written[1]] if written else []
            yield self._load([], bounds[:0])
        for span in spans_of(finer.costs(finer.sizes(spread)), self.budget_bytes):
            yield from finer.in_order(spread, span)
        finer.spool.remove()

    def _table(self, run: Place, bucket: int, count: int) -> NDArray[np.int64]:
        width = 1 + self.columns
        return self.spool.read(run, "<i8", count * width, 8 * bucket * width).reshape(-1, width)

    def _load(self, runs: Sequence[Place], bounds: NDArray[np.int64]) -> Items:
        parts = []
        for part in range(1 + self.columns * self.read_columns):
            offsets = offsets_of(bounds[:, 1, part] - bounds[:, 0, part]).tolist()
            parts.append(_allocated(offsets[-1]))
            for number, (run, start) in enumerate(zip(runs, bounds[:, 0, part], strict=True)):
                target = parts[-1][offsets[number] : offsets[number + 1]]
                self.spool.read_into(Place(run.name, int(start)), target)
        return Items(parts[0].view(self.row), parts[1:])

    def _write_run(self, parts: list[Items]) -> Place:
        """Empties `parts`, to free their memory."""
        columns = [_joined([part.columns[n] for part in parts]) for n in range(self.columns)]
        items = Items(_joined([as_bytes(part.rows) for part in parts]).view(self.row), columns)
        parts.clear()
        keys = items.rows["key"] - np.uint64(self.low)
        buckets = (keys >> np.uint64(self.shift)).astype(np.uint16)
        sizes = [np.bincount(buckets, minlength=self.buckets) * self.row.itemsize]
        for number in range(self.columns):
            sizes.append(np.bincount(buckets, items.rows["sizes"][:, number], self.buckets))
        table = np.stack([offsets_of(size.astype(np.int64)) for size in sizes], axis=1)
        run = self.spool.reserve(table.nbytes + int(table[-1].sum()))
        table += run.offset + table.nbytes + offsets_of(table[-1])[:-1]
        offsets = table[0].tolist()
        with local.writing(self.spool.path(run), create=True) as descriptor:
            local.allocate(descriptor, run.offset, int(table[-1, -1]) - run.offset)
            local.write_at(descriptor, run.offset, table)
            for chunk in _moved(items, np.argsort(buckets, kind="stable")):
                for part, content in enumerate([as_bytes(chunk.rows), *chunk.columns]):
                    offsets[part] = local.write_at(descriptor, offsets[part], content)
        return run


def open_sorter(job: Job, row: np.dtype[Any], total_bytes: int | None, block_bytes: int) -> Sorter:
    """The buckets depend on the data alone; its size is None where that is not known."""
    bits = _MAX_BITS
    if total_bytes is not None:
        bits = min((total_bytes // block_bytes).bit_length() + 2, _MAX_BITS)
    # Small runs sort fastest, but each of N runs is read in N slices, which must not be crumbs.
    wanted = max(_GOOD_RUN_BYTES, math.isqrt((total_bytes or 1 << 40) * _GOOD_SLICE_BYTES))
    wanted = max(wanted, 2 * (total_bytes or 0) >> bits)
    budget = max(min(wanted, (job.team.worker_bytes - _SPARE_BYTES) // 3), block_bytes)
    columns = row["sizes"].shape[0]
    return Sorter(row, columns, job.scratch, Spool(job.scratch, "run"), budget, bits, 64 - bits)


def bucket_sizes(job: Job, sorter: Sorter, runs: list[Place]) -> NDArray[np.int64]:
    return np.sum(job.team.group.gather(sorter.sizes(job.team.mine(runs))), axis=0)  # type: ignore[no-any-return]


def gather_bytes(job: Job, sorter: Sorter, runs: int, total_bytes: int) -> int:
    """How much one task sorts: what fits or, if its slices would be crumbs, more in two steps."""
    wanted = max(
        sorter.budget_bytes, min(runs * (_GOOD_SLICE_BYTES // 8), sorter.budget_bytes << 8)
    )
    return min(wanted, total_bytes // job.team.all_workers + 1)


def sizes_before(
    job: Job, sorter: Sorter, runs: list[Place], sizes: NDArray[np.int64], cuts: Sequence[int]
) -> NDArray[np.int64]:
    """[cuts, columns]: the bytes that the first `cut` items of the sorted order hold."""
    counts = offsets_of(sizes[:, 0] // sorter.row.itemsize)
    wanted = np.array(cuts, np.int64)
    buckets = counts.searchsorted(wanted, "right") - 1
    inside = np.zeros((len(cuts), sorter.columns), np.int64)
    rows_only = replace(sorter, read_columns=False)
    for bucket in job.team.mine(sorted(set(buckets[counts[buckets] < wanted].tolist()))):
        seen, chosen = counts[bucket], np.flatnonzero(buckets == bucket)
        for rows, _ in rows_only.in_order(runs, range(bucket, bucket + 1)):
            sums = np.cumsum(np.insert(rows["sizes"], 0, 0, axis=0), axis=0, dtype=np.int64)
            inside[chosen] += sums[np.clip(wanted[chosen] - seen, 0, len(rows))]
            seen += len(rows)
            job.team.group.tick(0)
    before = np.cumsum(np.insert(sizes[:, 1:], 0, 0, axis=0), axis=0)[buckets]
    return before + np.sum(job.team.group.gather(inside), axis=0)  # type: ignore[no-any-return]


def take_bytes(
    content: NDArray[np.uint8], offsets: NDArray[np.int64], order: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The pieces of `content` between `offsets` that `order` names, end to end."""
    # From buffers, because pyarrow's other constructors import pandas.
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    indices = pa.Array.from_buffers(pa.int64(), len(order), [None, pa.py_buffer(order)])
    _, ends, taken = pc.take(pieces, indices).buffers()
    return np.frombuffer(taken, np.uint8, np.frombuffer(ends, np.int64)[len(order)])


def sorting_of(keys: NDArray[np.uint64], files: NDArray[Any] | None = None) -> NDArray[np.int64]:
    """The order of the keys, and of the files where keys are equal.

    Sorting values is several times as fast as `argsort`. So each key's low bits give way to its
    index, and the few neighbours that this leaves undecided are sorted again.
    """
    low = np.uint64((1 << len(keys).bit_length()) - 1)
    packed = keys & ~low
    starts = range(0, len(keys) + 1, _CHUNK_KEYS)  # whole temporaries would cost more than the sort
    for at in starts:
        packed[at : at + _CHUNK_KEYS] |= np.arange(at, min(at + _CHUNK_KEYS, len(keys)), dtype="u8")
    packed.sort()
    parts = ((at, packed[at : at + _CHUNK_KEYS + 1]) for at in starts)
    tied = np.concatenate([at + np.flatnonzero(part[1:] ^ part[:-1] <= low) for at, part in parts])
    packed &= low
    order, places = packed.view(np.int64), np.unique(np.append(tied, tied + 1))
    again = order[places]
    order[places] = again[np.lexsort((again if files is None else files[again], keys[again]))]
    return order


def _allocated(size: int) -> NDArray[np.uint8]:
    """From Arrow's pool, which reuses its pages; new ones cost as much as the copy into them."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def _joined(parts: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return np.concatenate(parts, out=_allocated(sum(map(len, parts))))


def _moved(items: Items, order: NDArray[np.int64]) -> Iterator[Items]:
    offsets = [offsets_of(items.rows["sizes"][:, n]) for n in range(len(items.columns))]
    step = len(order) * _CHUNK_BYTES // (items.cost_bytes + 1) + 1
    for start in range(0, len(order), step):
        part = order[start : start + step]
        pairs = zip(items.columns, offsets, strict=True)
        yield Items(items.rows.take(part), [take_bytes(*pair, part) for pair in pairs])
