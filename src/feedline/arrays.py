"""Many rows of ids as two flat arrays, so that nothing loops over tokens in Python."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LONG_ROW_IDS = 500  # from here on, copying row by row is faster than `np.insert`
_LONG_SLICE_IDS = 64  # and from here on, copying slice by slice is faster than `take`


class Ragged(NamedTuple):
    """Rows of unequal lengths. `ids` holds them end to end."""

    ids: NDArray[Any]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        flat = itertools.chain.from_iterable(rows)
        return cls(np.fromiter(flat, np.int32, int(lengths.sum())), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """The rows of all parts, in order."""
        if len(parts) <= 1:
            return parts[0] if parts else cls.of([])
        ids = np.concatenate([part.ids for part in parts])
        return cls(ids, np.concatenate([part.lengths for part in parts]))

    def row(self, number: int) -> list[int]:
        start = int(self.lengths[:number].sum())
        row: list[int] = self.ids[start : start + self.lengths[number]].tolist()
        return row

    def rows(self) -> list[list[int]]:
        ids = self.ids.tolist()
        bounds = offsets_of(self.lengths).tolist()
        return [ids[start:stop] for start, stop in itertools.pairwise(bounds)]

    def rows_where(self, chosen: NDArray[np.bool_]) -> list[int]:
        """The numbers of the rows that hold a chosen id. `chosen` has an entry for each id."""
        rows = offsets_of(self.lengths).searchsorted(np.flatnonzero(chosen), "right") - 1
        numbers: list[int] = np.unique(rows).tolist()
        return numbers

    def regrouped(self, counts: Sequence[int]) -> "Ragged":
        """Row i of the result is the next `counts[i]` rows, end to end."""
        first_rows = offsets_of(np.array(counts, np.int64))
        return Ragged(self.ids, np.diff(offsets_of(self.lengths)[first_rows]))

    def emptied(self, rows: Sequence[int]) -> "Ragged":
        """With no ids in the rows of these numbers."""
        kept = np.ones(len(self.lengths), bool)
        kept[list(rows)] = False
        return Ragged(self.ids[np.repeat(kept, self.lengths)], self.lengths * kept)

    def extended(self, rows: NDArray[Any], extra: "Ragged", at_end: bool = True) -> "Ragged":
        """With each row of `extra` put at the end, or the start, of the row that `rows` names.

        `rows` is in order.
        """
        if not len(extra.ids):
            return self
        offsets = offsets_of(self.lengths)
        places = offsets[rows + 1] if at_end else offsets[rows]
        lengths = self.lengths.copy()
        lengths[rows] += extra.lengths
        if len(rows) * _LONG_ROW_IDS > len(self.ids):
            return Ragged(np.insert(self.ids, np.repeat(places, extra.lengths), extra.ids), lengths)
        old_parts = _cut(self.ids, places)
        new_parts = _cut(extra.ids, offsets_of(extra.lengths)[1:])
        in_turn = itertools.chain.from_iterable(zip(old_parts, new_parts, strict=True))
        return Ragged(np.concatenate(list(in_turn)), lengths)

    def wrapped(self, rows: NDArray[Any], ids: Sequence[int], at_end: bool = True) -> "Ragged":
        """With the same `ids` added to each of `rows`."""
        extra = Ragged(np.tile(np.array(ids, np.int32), len(rows)), np.full(len(rows), len(ids)))
        return self.extended(rows, extra, at_end)


def _cut(ids: NDArray[Any], places: NDArray[np.int64]) -> list[NDArray[Any]]:
    return [ids[start:stop] for start, stop in itertools.pairwise([0, *places.tolist(), None])]


def offsets_of(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Where each row starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def gather(ids: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """The slices of `ids` that begin at `starts`, end to end."""
    if lengths.sum() > len(lengths) * _LONG_SLICE_IDS:
        bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([ids[start:stop] for start, stop in bounds])
    return ids.take(places_of(starts, lengths))


def places_of(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Every index of the slices that begin at `starts`, end to end."""
    offsets = offsets_of(lengths)
    places: NDArray[np.int64] = np.repeat(starts - offsets[:-1], lengths)
    places += np.arange(offsets[-1])
    return places
