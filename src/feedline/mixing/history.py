"""What every step drew, run-length coded. All cursors follow from it by arithmetic.

A source's cursor is the number of draws that it has given. Sources are numbers here: places in
the sorted list of every name that the run has had.
"""

from collections.abc import Iterator
from operator import attrgetter

import msgspec
import numpy as np

from feedline.mixing.step_ranges import StepRange, StepRanges
from feedline.order.permutation import Ints
from feedline.order.shares import Weights, share_array

# Positions are int64, and this leaves room to add two of them.
MAX_DRAWS = 1 << 61
_SEARCHES_AT_ONCE = 4096  # each holds a cursor for every source

_first_step = attrgetter("step")
_first_draw = attrgetter("first_draw")


class History:
    """The last range has no end of its own: its owner knows how many steps it holds."""

    def __init__(self, sources: int) -> None:
        self.sources = sources
        self.ranges = StepRanges()

    def before(self, step: int) -> "History":
        """A copy that knows only the steps before `step`."""
        past = History(self.sources)
        past.ranges = self.ranges.head(self.ranges.count_up_to(step - 1, _first_step))
        return past

    def next_range(self, step: int, batch_size: int, weights: Weights) -> StepRange:
        """The range that would serve `step`, the first step that the history lacks.

        That is the last range, if nothing changes.
        """
        phase_draws = 0
        if step and self.ranges.last.weights == weights:
            last = self.ranges.last
            if last.batch_size == batch_size and not last.refills:
                return last
            phase_draws = last.phase_draws_before(step)
        origin = self.cursors(step)
        if phase_draws:
            origin -= share_array(weights, phase_draws)
        return StepRange(
            step=step,
            batch_size=batch_size,
            phase_draws=phase_draws,
            first_draw=self.draws_before(step),
            weights=weights,
            origin=origin,
        )

    def extend(self, steps: StepRange) -> None:
        """Go on with a range that `next_range` gave."""
        if not self.ranges or steps is not self.ranges.last:
            self.ranges.append(steps)

    def add_refill(self, step: int, source: int, count: int) -> None:
        """`step` is the last known one, and so ends its range."""
        last = self.ranges.last
        refills = (*last.refills, (source, count))
        self.ranges.last = msgspec.structs.replace(last, refills=refills, refill_step=step)

    def range_at(self, step: int) -> StepRange:
        last = self.ranges.last
        if step >= last.step:
            return last
        return self.ranges[self.ranges.count_up_to(step, _first_step) - 1]

    def next_change(self, step: int, known_steps: int) -> int:
        """The step at which the range that holds `step` ends."""
        if step >= self.ranges.last.step:
            return known_steps
        return self.ranges[self.ranges.count_up_to(step, _first_step)].step

    def cursors(self, step: int) -> Ints:
        """Each source's draws before `step`, which is at most one past the last known step."""
        if step == 0:
            return np.zeros(self.sources, np.int64)
        steps = self.range_at(step - 1)
        cursors = steps.cursors_at(step)
        for source, count in steps.refills_at(step - 1):
            cursors[source] += count
        return cursors

    def draws_before(self, step: int) -> int:
        """The sum of `cursors(step)`, without working out the shares."""
        if step == 0:
            return 0
        steps = self.range_at(step - 1)
        return steps.draws_before(step) + sum(count for _, count in steps.refills_at(step - 1))

    def steps_of_positions(self, source: int, positions: Ints, known_steps: int) -> Iterator[int]:
        """The step that made each of a source's draws, given in rising order."""

        def first_position(steps: StepRange) -> int:
            return int(steps.cursors_at(steps.step)[source])

        while len(positions):
            steps = self.ranges[self.ranges.count_up_to(int(positions[0]), first_position) - 1]
            stop = self.next_change(steps.step, known_steps)
            inside = int(positions.searchsorted(self.cursors(stop)[source]))
            count = min(inside, _SEARCHES_AT_ONCE)
            yield from steps.steps_of(source, positions[:count], stop).tolist()
            positions = positions[count:]

    def step_of_draw(self, draw: int, known_steps: int) -> int:
        """The step that made the run's draw number `draw`, given that a known step did."""
        steps = self.ranges[self.ranges.count_up_to(draw, _first_draw) - 1]
        step = steps.step + (draw - steps.first_draw) // steps.batch_size
        last_step = self.next_change(steps.step, known_steps) - 1  # the refills belong to this one
        return min(step, last_step)
