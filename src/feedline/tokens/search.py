"""From a range of tokens to the documents in it, in a few reads of an index of any size.

The index's columns rise almost evenly, so a page around an interpolated guess is usually the
right one. That matters on S3, where each probe of a binary search would be a request.
"""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from feedline.tokens.files import DatasetFiles
from feedline.tokens.layout import Column

Ints = NDArray[np.int64]

_PAGE_ENTRIES = 4096
_GUESSES = 4  # before halving takes over


def documents_in(pair: DatasetFiles, start: int, stop: int) -> list[int]:
    """The documents that hold any of the tokens from `start` up to `stop`, which exist."""
    layout, unit = pair.layout, pair.layout.start_unit
    first, starts = _covering(
        pair, layout.starts, start * unit, stop * unit - 1, pair.tokens * unit
    )
    sequences = first + np.flatnonzero(np.append(np.diff(starts) > 0, True))
    low, high = sequences[[0, -1]].tolist()
    first, bounds = _covering(pair, layout.boundaries, low, high, pair.sequences)
    if first + len(bounds) > pair.documents:
        raise pair.damaged(f"sequence {high:,} is in no document")
    documents: list[int] = (first - 1 + bounds.searchsorted(sequences, "right")).tolist()
    return list(dict.fromkeys(documents))


def _covering(
    pair: DatasetFiles, column: Column, low: int, high: int, top: int
) -> tuple[int, Ints]:
    """From the last entry at most `low` to the last at most `high`: the first's place, and all."""
    first, entries = _page_with(pair, column, low, top)
    while entries[-1] <= high and (end := first + len(entries)) < column.entries:
        more = pair.read(column, end, min(end + len(entries), column.entries))
        entries = np.concatenate([entries, more])
    if (np.diff(entries) < 0).any():
        raise pair.damaged(f"its entries from {first:,} on do not rise")
    start, stop = entries.searchsorted([low, high], "right").tolist()
    return first + start - 1, entries[start - 1 : stop]


def _page_with(pair: DatasetFiles, column: Column, value: int, top: int) -> tuple[int, Ints]:
    """A page that holds the last entry at most `value`, and where it starts."""
    left, right, least, most = 0, column.entries, 0, top
    for attempt in count():
        part = (value - least) / max(most - least, 1) if attempt < _GUESSES else 0.5
        guess = left + int(part * (right - left)) - _PAGE_ENTRIES // 2
        first = max(left, min(guess, right - _PAGE_ENTRIES))
        page = pair.read(column, first, min(first + _PAGE_ENTRIES, right))
        if page[0] > value:
            if first == left:
                break
            right, most = first, int(page[0])
        elif page[-1] <= value and first + len(page) < right:
            left, least = first + len(page) - 1, int(page[-1])
        else:
            return first, page
    raise pair.damaged("its entries do not rise from 0")
