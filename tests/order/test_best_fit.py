"""Best fit on the histogram equals best fit piece by piece, and its order never changes."""

import numpy as np
import pytest

from feedline.order.best_fit import best_fit, group_starts, place_documents


def piece_by_piece(lengths, row_length):
    free = []
    places = {}
    for piece in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        fitting = [(space, row) for row, space in enumerate(free) if space >= lengths[piece]]
        space, row = min(fitting, default=(row_length, len(free)))
        free[row : row + 1] = [space - lengths[piece]]
        places[piece] = row
    return len(free), list(places.items())


@pytest.mark.parametrize("row_length", [2, 7, 64, 256, 70_000])
def test_it_equals_the_textbook_algorithm(row_length):
    draw = np.random.default_rng(row_length)
    for _ in range(40):
        longest = draw.integers(1, row_length + 1)
        choices = draw.integers(1, longest + 1, draw.integers(1, 40))
        lengths = draw.choice(choices, draw.integers(0, 150))
        rows, pieces, row = best_fit(lengths, row_length)
        places = list(zip(pieces.tolist(), row.tolist(), strict=True))
        assert (rows, places) == piece_by_piece(lengths.tolist(), row_length)


def test_the_order_is_pinned():
    placement = place_documents(np.array([3, 19, 5, 2, 8, 3, 1, 6, 4]), 8)
    # row, offset, length, document, and the offset in that
    assert np.array(placement[1:]).T.tolist() == [
        [0, 0, 6, 7, 0],
        [0, 6, 2, 3, 0],
        [1, 0, 8, 4, 0],
        [2, 0, 4, 8, 0],
        [2, 4, 3, 1, 16],
        [2, 7, 1, 6, 0],
        [3, 0, 8, 1, 8],
        [4, 0, 3, 5, 0],
        [5, 0, 8, 1, 0],
        [6, 0, 5, 2, 0],
        [6, 5, 3, 0, 0],
    ]
    assert group_starts(100_000_000, 2048).tolist() == [0, 33_333_334, 66_666_668]
    assert group_starts(1 << 25, 2048).tolist() == [0]
    assert group_starts(1 << 28, 1 << 20).tolist() == [0, 1 << 27]


def test_rows_are_full_and_long_documents_are_spread_over_them():
    lengths = np.random.default_rng(0).lognormal(6, 1, 20_000).astype(np.int64) + 1
    placement = place_documents(lengths, 2048)
    assert lengths.sum() / (placement.rows * 2048) > 0.999
    assert (np.bincount(placement.document) == -(-lengths // 2048)).all()  # the fewest pieces
    pieces_by_tenth = np.bincount(placement.row * 10 // placement.rows)
    assert pieces_by_tenth.max() < 1.25 * pieces_by_tenth.min()
