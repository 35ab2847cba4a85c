"""Packing documents into rows of one length, by best-fit decreasing.

The longest piece goes first, each into the row with the least free space that still holds it.
Pieces of one length go in their own order, and of equal rows the earliest is taken. What comes out
is part of the stored format.

It runs on the histogram of lengths, and not piece by piece. Rows that have had the same history
form a run, and one step deals the pieces of one length to a whole run.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from feedline.arrays import offsets_of, places_of
from feedline.order.hashing import derive_key, subkeys
from feedline.order.permutation import Ints

MIN_GROUP_TOKENS = 1 << 25
MAX_GROUP_TOKENS = 1 << 27

_GOOD_GROUP_ROWS = 1024  # a group wastes half of its last row, on average
_MAX_ROWS = 1 << 32  # of a group


class Placement(NamedTuple):
    """Where the pieces of some documents lie. The arrays go by row, and by offset within a row."""

    rows: int
    row: Ints
    offset: Ints
    length: Ints
    document: Ints
    document_offset: Ints

    def of_rows(self, first: int, stop: int) -> "Placement":
        """The pieces in some rows, which are numbered from 0 again."""
        chosen = slice(*self.row.searchsorted([first, stop]).tolist())
        return Placement(
            rows=min(stop, self.rows) - first,
            row=self.row[chosen] - first,
            offset=self.offset[chosen],
            length=self.length[chosen],
            document=self.document[chosen],
            document_offset=self.document_offset[chosen],
        )


def group_starts(tokens: int, row_length: int) -> Ints:
    """The first token of each of the even groups that so many tokens are packed in.

    A document belongs to the group in which it starts.
    """
    most = min(max(_GOOD_GROUP_ROWS * row_length, MIN_GROUP_TOKENS), MAX_GROUP_TOKENS)
    groups = max(-(-tokens // most), 1)
    return np.arange(groups, dtype=np.int64) * -(-tokens // groups)


def place_documents(lengths: Ints, row_length: int) -> Placement:
    """Pack one group. A document longer than a row becomes whole rows and a remainder."""
    length, document, document_offset = _pieces(lengths, row_length)
    rows, longest_first, row = best_fit(length, row_length)

    # Best fit leaves the long documents first, so the end of a dataset would have only short ones.
    keys = subkeys(derive_key("rows", rows, len(length)), np.arange(rows))
    new_numbers = np.empty(rows, np.int64)
    new_numbers[np.argsort(keys)] = np.arange(rows)
    row = new_numbers.take(row)
    by_row = _stable_order(row, rows)
    row = row.take(by_row)
    order = longest_first.take(by_row)
    length = length.take(order)
    tokens_before = offsets_of(length)[:-1]
    first_pieces = offsets_of(np.bincount(row))[:-1]
    return Placement(
        rows=rows,
        row=row,
        offset=tokens_before - tokens_before.take(first_pieces).take(row),
        length=length,
        document=document.take(order),
        document_offset=document_offset.take(order),
    )


def best_fit(lengths: Ints, row_length: int) -> tuple[int, Ints, Ints]:
    """The number of rows, the pieces in the order in which they are placed, and the row of each.

    Lengths are from 1 to `row_length`.
    """
    longest_first = _stable_order(row_length - lengths, row_length)
    falling = lengths.take(longest_first)
    firsts = np.flatnonzero(np.diff(falling, prepend=0) != 0)  # of each length
    counts = np.diff(firsts, append=len(lengths))
    rows, steps = _deal(falling[firsts].tolist(), counts.tolist(), row_length)
    first_row, run_rows, pieces_per_row = np.array(steps, np.int64).reshape(-1, 3).T
    row = np.repeat(places_of(first_row, run_rows), np.repeat(pieces_per_row, run_rows))
    return rows, longest_first, row


def _deal(lengths: list[int], counts: list[int], row_length: int) -> tuple[int, list[int]]:
    """Deal out `counts[i]` pieces of `lengths[i]`, which fall. Returns the rows and the steps.

    A step is three numbers: a first row, how many rows from there on get pieces, and how many
    pieces each of them gets.
    """
    steps: list[int] = []
    # A run is the one number `free tokens * _MAX_ROWS + first row`, so the best sorts first.
    runs: list[int] = []
    run_rows: dict[int, int] = {}  # by the run's first row
    opened_rows = 0
    shortest = min(lengths, default=0)  # a row with less space than this is finished
    for length, left in zip(lengths, counts, strict=True):
        while left:
            best = bisect_left(runs, length * _MAX_ROWS)
            if best == len(runs):
                runs.append(row_length * _MAX_ROWS + opened_rows)
                run_rows[opened_rows] = -(-left // (row_length // length))
                opened_rows += run_rows[opened_rows]
            free, first_row = divmod(runs[best], _MAX_ROWS)
            rows = run_rows[first_row]
            # The best row stays the best until no further piece fits into it.
            per_row = free // length
            if per_row > left:
                per_row = left
            served_rows = left // per_row
            if served_rows < rows:
                runs[best] += served_rows
                run_rows[first_row] = served_rows
                run_rows[first_row + served_rows] = rows - served_rows
            else:
                served_rows = rows
                del runs[best]
            steps += (first_row, served_rows, per_row)
            left -= served_rows * per_row
            free -= per_row * length
            if free >= shortest:
                insort(runs, free * _MAX_ROWS + first_row)
    return opened_rows, steps


def _pieces(lengths: Ints, row_length: int) -> tuple[Ints, Ints, Ints]:
    """Each piece's length, its document, and its offset in that. No document is empty."""
    documents = np.arange(len(lengths))
    if lengths.max(initial=0) <= row_length:
        return lengths, documents, np.zeros_like(lengths)
    counts = -(-lengths // row_length)
    document = np.repeat(documents, counts)
    offset = places_of(np.zeros_like(counts), counts) * row_length
    return np.minimum(lengths.take(document) - offset, row_length), document, offset


def _stable_order(values: Ints, limit: int) -> Ints:
    """NumPy's stable sort is several times as fast on 16-bit integers, where the values fit."""
    return np.argsort(values.astype(np.min_scalar_type(limit)), kind="stable")
