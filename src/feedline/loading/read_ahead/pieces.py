"""In block order: the piece that each row lies in, and whether to fetch all of it at once.

A piece is one block's part in one lane (see `order/samples.py`). Its samples lie side by side in
the file, and the lane serves them all before it goes on to its next piece.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.mixing.mix import Mix
from feedline.mixing.row_plans import RowPlan
from feedline.order.permutation import Ints


class Piece(NamedTuple):
    lane: int  # source x lanes + the lane within that source
    first: int  # its lowest sample
    length: int
    last_position: int  # the source's draw that uses it up
    fetch_whole: bool


def pieces_of(
    plan: RowPlan, steps: Sequence[int], mix: Mix, start_positions: Ints
) -> Iterator[list[Piece]]:
    """For each of these steps of the plan, the piece of each of this rank's rows.

    A piece is fetched whole if this rank gets at least half of its lane's draws, and at least half
    of the piece is left. `start_positions` is where reading began. A piece that was under way then
    counts however little is left of it: one request is far quicker than many.
    """
    batches = plan.batches
    lanes = mix.order.lanes
    indices = [step - plan.first_step for step in steps]
    lanes_of_all = batches.source * lanes + mix.order.lane_of(batches.source, batches.position)
    lane = lanes_of_all[indices, plan.rank_rows]  # (steps, this rank's rows), as are the next
    position = batches.position[indices, plan.rank_rows]
    source = plan.source[indices]

    piece = mix.order.pieces(source, position)
    first_position = position - piece.turn * lanes
    last_position = first_position + (piece.length - 1) * lanes
    much_is_left = 2 * piece.turn <= piece.length
    was_under_way = first_position < start_positions[source]
    fetch_whole = _is_mostly_mine(lane, lanes_of_all) & (much_is_left | was_under_way)
    for step in zip(lane, piece.first, piece.length, last_position, fetch_whole, strict=True):
        yield list(map(Piece, *(column.tolist() for column in step)))


def _is_mostly_mine(lane: Ints, lanes_of_all: Ints) -> np.ndarray:
    """For each of this rank's rows: whether the rank has half or more of that lane's rows."""
    distinct, inverse, my_draws = np.unique(lane, return_inverse=True, return_counts=True)
    ordered = np.sort(lanes_of_all, axis=None)
    all_draws = ordered.searchsorted(distinct, "right") - ordered.searchsorted(distinct)
    return np.asarray((2 * my_draws >= all_draws)[inverse])
