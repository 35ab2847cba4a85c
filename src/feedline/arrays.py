"""Many rows of ids as two flat arrays, so that nothing loops over tokens in Python."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_LONG_ROW_IDS = 500  # from here on, copying row by row is faster than `np.insert`


class Ragged(NamedTuple):
    ids: NDArray[Any]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        flat = itertools.chain.from_iterable(rows)
        return cls(np.fromiter(flat, np.int32, int(lengths.sum())), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        parts = parts or [cls.of([])]
        ids, lengths = zip(*parts, strict=True)
        return cls(np.concatenate(ids), np.concatenate(lengths))

    def row(self, number: int) -> list[int]:
        start = int(self.lengths[:number].sum())
        return self.ids[start : start + self.lengths[number]].tolist()  # type: ignore[no-any-return]

    def extended(self, rows: NDArray[Any], extra: "Ragged", at_end: bool = True) -> "Ragged":
        """With each row of `extra` put at the end, or the start, of the row that `rows` names.

        `rows` is in order.
        """
        if not len(extra.ids):
            return self
        places = offsets_of(self.lengths)[rows + at_end]
        lengths = self.lengths.copy()
        lengths[rows] += extra.lengths
        if len(rows) * _LONG_ROW_IDS > len(self.ids):
            return Ragged(np.insert(self.ids, np.repeat(places, extra.lengths), extra.ids), lengths)
        old, new = _cut(self.ids, places), _cut(extra.ids, offsets_of(extra.lengths)[1:])
        return Ragged(np.concatenate([*itertools.chain(*zip(old, new, strict=True))]), lengths)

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
    """The runs of `ids` that begin at `starts`, end to end."""
    offsets = offsets_of(lengths)
    places = np.repeat(starts - offsets[:-1], lengths)
    places += np.arange(offsets[-1])
    return ids.take(places)
