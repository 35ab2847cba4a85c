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

from feedline.arrays import places_of
from feedline.order.hashing import derive_key, subkeys
from feedline.order.permutation import Ints

MIN_GROUP_TOKENS = 1 << 25
MAX_GROUP_TOKENS = 1 << 27

_GOOD_GROUP_ROWS = 1024  # a group wastes half of its last row, on average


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
    piece_counts = -(-lengths // row_length)
    document = np.repeat(np.arange(len(lengths)), piece_counts)
    document_offset = _numbers_within(piece_counts) * row_length
    length = np.minimum(lengths[document] - document_offset, row_length)
    rows, row, offset = best_fit(length, row_length)

    # Best fit leaves the long documents first, so the end of a dataset would have only short ones.
    keys = subkeys(derive_key("rows", rows, len(length)), np.arange(rows))
    new_numbers = np.empty(rows, np.int64)
    new_numbers[np.argsort(keys)] = np.arange(rows)
    row = new_numbers[row]
    order = np.argsort(row * row_length + offset)
    return Placement(
        rows=rows,
        row=row[order],
        offset=offset[order],
        length=length[order],
        document=document[order],
        document_offset=document_offset[order],
    )


def best_fit(lengths: Ints, row_length: int) -> tuple[int, Ints, Ints]:
    """The number of rows, and each piece's row and offset. Lengths are from 1 to `row_length`."""
    distinct, counts = np.unique(lengths, return_counts=True)
    rows, steps = _deal(distinct[::-1].tolist(), counts[::-1].tolist(), row_length)
    first_row, run_rows, pieces_per_row, used = np.array(steps, np.int64).reshape(-1, 4).T

    # NumPy's stable sort is several times as fast on 16-bit integers.
    shortfalls = (row_length - lengths).astype(np.min_scalar_type(row_length))
    longest_first = np.argsort(shortfalls, kind="stable")
    pieces = run_rows * pieces_per_row
    step = np.repeat(np.arange(len(pieces)), pieces)
    row_in_run, place_in_row = np.divmod(_numbers_within(pieces), pieces_per_row[step])
    row = np.empty(len(lengths), np.int64)
    offset = np.empty(len(lengths), np.int64)
    row[longest_first] = first_row[step] + row_in_run
    offset[longest_first] = used[step] + place_in_row * lengths[longest_first]
    return rows, row, offset


def _deal(lengths: list[int], counts: list[int], row_length: int) -> tuple[int, list[int]]:
    """Deal out `counts[i]` pieces of `lengths[i]`, which fall. Returns the rows and the steps.

    A step is four numbers: a first row, how many rows from there on get pieces, how many pieces
    each of them gets, and how many tokens each held before.
    """
    steps: list[int] = []
    runs: list[tuple[int, int, int]] = []  # (free tokens, first row, rows), sorted
    opened_rows = 0
    shortest = min(lengths, default=0)  # a row with less space than this is finished
    for length, left in zip(lengths, counts, strict=True):
        while left:
            best = bisect_left(runs, (length,))
            if best < len(runs):
                free, first_row, rows = runs.pop(best)
            else:
                free = row_length
                first_row = opened_rows
                rows = -(-left // (row_length // length))
                opened_rows += rows
            # The best row stays the best until no further piece fits into it.
            per_row = min(free // length, left)
            served_rows = min(rows, left // per_row)
            steps += (first_row, served_rows, per_row, row_length - free)
            left -= served_rows * per_row
            if served_rows < rows:
                insort(runs, (free, first_row + served_rows, rows - served_rows))
            if (still_free := free - per_row * length) >= shortest:
                insort(runs, (still_free, first_row, served_rows))
    return opened_rows, steps


def _numbers_within(counts: Ints) -> Ints:
    """0, 1, 2 and so on up to each count: [2, 3] gives [0, 1, 0, 1, 2]."""
    return places_of(np.zeros_like(counts), counts)
