"""One rank's rows, computed many steps at a time: NumPy's cost for a call dwarfs that for a row."""

from typing import NamedTuple

from feedline.mixing.mix import GlobalBatches, Mix
from feedline.order.permutation import Ints
from feedline.order.rows import rank_slice

_MAX_RANK_ROWS = 1 << 14
_MAX_GLOBAL_CELLS = 1 << 17  # steps x (rows or sources)
_SHORT_JUMP_STEPS = 64


class RowPlan(NamedTuple):
    """Consecutive steps. Arrays are (steps, this rank's rows)."""

    batches: GlobalBatches
    rank_rows: slice  # this rank's part of a global batch
    source: Ints
    epoch: Ints
    sample: Ints

    @property
    def first_step(self) -> int:
        return self.batches.first_step

    @property
    def steps(self) -> range:
        return range(self.first_step, self.first_step + len(self.source))


def plan_rows(mix: Mix, step: int, steps: int, rank: int, world_size: int) -> RowPlan:
    """Up to `steps` steps from the known `step` on."""
    batches = mix.batches(step, steps)
    rank_rows = rank_slice(batches.source.shape[1], rank, world_size)
    source = batches.source[:, rank_rows]
    epoch, sample = mix.span_at(step).order.samples(source, batches.position[:, rank_rows])
    return RowPlan(batches, rank_rows, source, epoch, sample)


def max_steps_in_a_plan(mix: Mix, world_size: int) -> int:
    batch_size = mix.rules.largest_batch_size
    by_rank = _MAX_RANK_ROWS * world_size // batch_size
    by_all_ranks = _MAX_GLOBAL_CELLS // max(batch_size, len(mix.names))
    return max(1, min(by_rank, by_all_ranks))


class RowPlanner:
    """Plans grow while steps are asked for in order, so a lone look-up costs one step's work."""

    def __init__(self, mix: Mix, rank: int, world_size: int) -> None:
        self._mix = mix
        self._rank = rank
        self._world_size = world_size
        self._max_steps = max_steps_in_a_plan(mix, world_size)
        self._plan: RowPlan | None = None
        self._steps = range(0)

    def plan_with(self, step: int) -> RowPlan:
        """A plan that holds `step`, which the mix must know."""
        if self._plan is None or step not in self._steps:
            # A DataLoader's workers stride over the steps, so a short jump counts as in order.
            in_order = self._plan is not None and 0 <= step - self._steps.stop < _SHORT_JUMP_STEPS
            steps = min(self._max_steps, 4 * len(self._steps)) if in_order else 1
            self._plan = plan_rows(self._mix, step, steps, self._rank, self._world_size)
            self._steps = self._plan.steps
        return self._plan
