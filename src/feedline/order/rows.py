"""The order of the rows in a batch, and each rank's slice of them."""

import numpy as np

from feedline.order.permutation import Ints
from feedline.order.samples import SampleOrder

# Up to here, float64 tells any two different row keys apart.
MAX_BATCH_SIZE = 1 << 24


def batch_rows(cursors: Ints, order: SampleOrder) -> tuple[Ints, Ints]:
    """Each row's source and its position in that source, both (steps, batch size).

    `cursors` is (steps + 1, sources): the draws made before each step, sources listed by name. Of a
    source's c draws in a step, draw i sorts at (2i + 1) / 2c, so that every slice has the same mix.
    """
    steps = len(cursors) - 1
    sources = cursors.shape[1]
    counts = np.diff(cursors, axis=0).ravel()
    cells = np.repeat(np.arange(len(counts)), counts)
    draw = np.arange(len(cells)) - (np.cumsum(counts) - counts)[cells]
    source = (cells % sources).reshape(steps, -1)
    position = (cursors[:-1].ravel()[cells] + draw).reshape(steps, -1)
    keys = [((2 * draw + 1) / (2 * counts[cells])).reshape(steps, -1)]
    if order.shuffle == "block":
        # Consecutive lanes, bit-reversed, spread evenly over the batch, and a lane lands at about
        # the same place in every batch: on one rank, whatever the world size.
        keys.append(_reversed_bits(order.lane_of(source, position), order.lanes))
    rows = np.lexsort(keys, axis=1)
    return np.take_along_axis(source, rows, 1), np.take_along_axis(position, rows, 1)


def rank_slice(rows: int, rank: int, world_size: int) -> slice:
    return slice(rows * rank // world_size, rows * (rank + 1) // world_size)


def _reversed_bits(values: Ints, limit: int) -> Ints:
    result = np.zeros_like(values)
    for bit in range((limit - 1).bit_length()):
        result = (result << 1) | ((values >> bit) & 1)
    return result
