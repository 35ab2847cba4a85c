"""The items of a sort as arrays in memory, and the operations that reorder them quickly."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.jobs.spool import as_bytes

ROW_COST = 3  # the memory for a row and its indices, as a multiple of the row

_CHUNK_BYTES = 1 << 20  # moved at a time, so that it is written while still in the cache
_CHUNK_KEYS = 1 << 15


class Items(NamedTuple):
    """An item is one row of a fixed size, and any number of bytes in each column.

    Rows have at least the fields `key`, `file` (which decides between equal keys) and `sizes` (the
    item's bytes in each column).
    """

    rows: NDArray[Any]
    columns: list[NDArray[np.uint8]]

    @property
    def cost_bytes(self) -> int:
        """The memory that it takes to sort them."""
        return ROW_COST * self.rows.nbytes + sum(column.nbytes for column in self.columns)

    def reordered(self, order: NDArray[np.int64]) -> Iterator["Items"]:
        """The items that `order` names, in small batches."""
        offsets = [offsets_of(self.rows["sizes"][:, n]) for n in range(len(self.columns))]
        step = len(order) * _CHUNK_BYTES // (self.cost_bytes + 1) + 1
        for start in range(0, len(order), step):
            chosen = order[start : start + step]
            columns = [
                take_bytes(column, bounds, chosen)
                for column, bounds in zip(self.columns, offsets, strict=True)
            ]
            yield Items(self.rows.take(chosen), columns)


def join_items(batches: Sequence[Items]) -> Items:
    rows = _concatenate([as_bytes(batch.rows) for batch in batches]).view(batches[0].rows.dtype)
    by_column = zip(*(batch.columns for batch in batches), strict=True)
    return Items(rows, [_concatenate(parts) for parts in by_column])


def take_bytes(
    content: NDArray[np.uint8], offsets: NDArray[np.int64], order: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The slices of `content` between `offsets` that `order` names, end to end."""
    # From buffers, because pyarrow's other constructors import pandas.
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    slices = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    indices = pa.Array.from_buffers(pa.int64(), len(order), [None, pa.py_buffer(order)])
    _, ends, taken = pc.take(slices, indices).buffers()
    return np.frombuffer(taken, np.uint8, np.frombuffer(ends, np.int64)[len(order)])


def sort_order(keys: NDArray[np.uint64], files: NDArray[Any] | None = None) -> NDArray[np.int64]:
    """The indices that sort the keys, and the files where keys are equal.

    Sorting values is several times as fast as `argsort`. So each key's low bits give way to its
    index, and the few neighbours that this leaves undecided are sorted again. The steps around the
    sort go chunk by chunk, because whole temporary arrays would cost more than the sort.
    """
    index_mask = np.uint64((1 << len(keys).bit_length()) - 1)
    chunk_starts = range(0, len(keys) + 1, _CHUNK_KEYS)
    packed = keys & ~index_mask
    for start in chunk_starts:
        chunk = packed[start : start + _CHUNK_KEYS]
        chunk |= np.arange(start, start + len(chunk), dtype=np.uint64)
    packed.sort()

    ties = []  # the places whose high bits equal those of the next
    for start in chunk_starts:
        chunk = packed[start : start + _CHUNK_KEYS + 1]
        ties.append(start + np.flatnonzero(chunk[1:] ^ chunk[:-1] <= index_mask))
    tied = np.concatenate(ties)
    undecided = np.unique(np.append(tied, tied + 1))

    packed &= index_mask
    order = packed.view(np.int64)
    indices = order[undecided]
    tie_breakers = indices if files is None else files[indices]
    order[undecided] = indices[np.lexsort((tie_breakers, keys[indices]))]
    return order


def allocate_bytes(size: int) -> NDArray[np.uint8]:
    """From Arrow's pool, which reuses its pages. New ones cost as much as the copy into them."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def _concatenate(parts: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return np.concatenate(parts, out=allocate_bytes(sum(map(len, parts))))
