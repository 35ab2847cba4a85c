"""One sort on all ranks of a job: the size of its spills, and reading them back in order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.jobs.executor import Executor
from feedline.jobs.items import Items
from feedline.jobs.job import Job
from feedline.jobs.sorting import MAX_BUCKET_BITS, Sorter
from feedline.jobs.spool import Address, Spool

_SPARE_BYTES = 56 << 20  # a worker's blocks, and what its allocators hold back
_GOOD_SPILL_BYTES = 32 << 20
_GOOD_SLICE_BYTES = 256 << 10
_GUESSED_BYTES = 1 << 40  # for data of unknown size


def open_sorter(
    job: Job, row_dtype: np.dtype[Any], total_bytes: int | None, block_bytes: int
) -> Sorter:
    """The buckets depend on the data alone. Its size is None where that is not known."""
    bits = MAX_BUCKET_BITS
    if total_bytes is not None:
        bits = min((total_bytes // block_bytes).bit_length() + 2, MAX_BUCKET_BITS)
    # Small spills sort fastest. But each of N spills is read in N slices, and tiny reads are slow.
    for_good_slices = math.isqrt((total_bytes or _GUESSED_BYTES) * _GOOD_SLICE_BYTES)
    two_buckets = 2 * (total_bytes or 0) >> bits
    wanted = max(_GOOD_SPILL_BYTES, for_good_slices, two_buckets)
    affordable = (job.executor.worker_bytes - _SPARE_BYTES) // 3
    return Sorter(
        row_dtype=row_dtype,
        columns=row_dtype["sizes"].shape[0],
        spool=Spool(job.scratch, "spill"),
        budget_bytes=max(min(wanted, affordable), block_bytes),
        bits=bits,
        shift=64 - bits,
    )


@dataclass(frozen=True)
class Scattered:
    """All items of a sort, in their spills."""

    executor: Executor
    sorter: Sorter
    spills: list[Address]
    sizes: NDArray[np.int64]  # [buckets, sections], in bytes

    @classmethod
    def of(cls, executor: Executor, sorter: Sorter, spills: list[Address]) -> "Scattered":
        sizes_by_rank = executor.group.gather(sorter.sizes(executor.my_share(spills)))
        return cls(executor, sorter, spills, np.sum(sizes_by_rank, axis=0))

    @property
    def counts(self) -> NDArray[np.int64]:
        """The items in each bucket."""
        return self.sizes[:, 0] // self.sorter.row_dtype.itemsize

    @property
    def costs(self) -> NDArray[np.int64]:
        """The memory that it takes to sort each bucket."""
        return self.sorter.costs(self.sizes)

    def span_cost(self, total_cost: int) -> int:
        """How much one task sorts: what fits or, if its slices would be tiny, more in two steps."""
        budget = self.sorter.budget_bytes
        for_fair_slices = len(self.spills) * (_GOOD_SLICE_BYTES // 8)
        wanted = max(budget, min(for_fair_slices, budget << 8))
        return min(wanted, total_cost // self.executor.all_workers + 1)

    def in_order(self, buckets: range) -> Iterator[Items]:
        return self.sorter.in_order(self.spills, buckets)

    def bytes_before(self, cuts: Sequence[int]) -> NDArray[np.int64]:
        """[cuts, columns]: the bytes that the first `cut` items of the sorted order hold."""
        wanted = np.array(cuts, np.int64)
        first_items = offsets_of(self.counts)
        buckets = first_items.searchsorted(wanted, "right") - 1
        in_earlier_buckets = _running_sums(self.sizes[:, 1:])[buckets]

        # A cut inside a bucket needs that bucket's rows sorted. The ranks share this work.
        in_own_bucket = np.zeros((len(cuts), self.sorter.columns), np.int64)
        cut_buckets = sorted(set(buckets[first_items[buckets] < wanted].tolist()))
        row_sorter = replace(self.sorter, rows_only=True)
        for bucket in self.executor.my_share(cut_buckets):
            chosen = np.flatnonzero(buckets == bucket)
            seen = first_items[bucket]
            for rows, _ in row_sorter.in_order(self.spills, range(bucket, bucket + 1)):
                taken = np.clip(wanted[chosen] - seen, 0, len(rows))
                in_own_bucket[chosen] += _running_sums(rows["sizes"])[taken]
                seen += len(rows)
                self.executor.group.tick(0)
        sums: NDArray[np.int64] = np.sum(self.executor.group.gather(in_own_bucket), axis=0)
        return in_earlier_buckets + sums


def _running_sums(sizes: NDArray[Any]) -> NDArray[np.int64]:
    """Row n of the result is the sum of the first n rows."""
    return np.cumsum(np.insert(sizes, 0, 0, axis=0), axis=0, dtype=np.int64)
