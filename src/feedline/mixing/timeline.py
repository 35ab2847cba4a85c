"""A history that grows into the future as far as it is asked about.

How a step is filled depends on the steps before it and on the rules, and on nothing else. A run
that resumes at any step therefore goes on as the unbroken run did.
"""

from bisect import bisect_right
from collections.abc import Mapping
from operator import mul

import numpy as np
from numpy.typing import NDArray

from feedline.mixing.history import MAX_DRAWS, History
from feedline.mixing.lengths import LengthSpan
from feedline.mixing.rules import Rules
from feedline.mixing.step_ranges import StepRange
from feedline.order.permutation import Ints
from feedline.order.shares import Weights, draws_to_reach, lowest_terms, reduced, share_array

_NO_LIMIT = 2 * MAX_DRAWS


class Timeline:
    def __init__(
        self, rules: Rules, names: list[str], span: LengthSpan, past: History, steps: int
    ) -> None:
        """`past` holds the first `steps` steps of the sources in `names`; `span` has the rest."""
        self.history = past
        self.known_steps = steps
        self.ended = False  # no step after the known ones can be filled
        self._rules = rules
        self._names = names
        self._phase_starts = list(rules.phases)
        self._phase_weights: dict[int, Weights] = {}
        self._changes = sorted({*rules.phases, *rules.batch_sizes})
        # The cursor at which each source is exhausted.
        self._limits: Ints = np.full(len(names), _NO_LIMIT, np.int64)
        for source, name in enumerate(names):
            if name in rules.max_epochs:
                draws = span.draws_within(name, rules.max_epochs[name])
                self._limits[source] = min(int(span.first_cursors[source]) + draws, _NO_LIMIT)
        self._cursors_at_start = past.cursors(steps)  # a resume may have lowered a limit below one
        draws_left = MAX_DRAWS - past.draws_before(steps)
        self.last_step = steps + draws_left // rules.largest_batch_size - 1

    def extend_to(self, steps: int) -> None:
        """Know the first `steps` steps, unless the run ends sooner or a policy decides them."""
        steps = min(steps, self.last_step + 1)
        while self.known_steps < steps and not self.ended and self._rules.policy is None:
            next_phase = bisect_right(self._phase_starts, self.known_steps)
            next_change = bisect_right(self._changes, self.known_steps)
            stop = steps
            if next_change < len(self._changes):
                stop = min(stop, self._changes[next_change])
            self._fill(self._weights_from(self._phase_starts[next_phase - 1]), stop)

    def add_step(self, counts: Mapping[str, int]) -> None:
        """Add one step with a policy's counts, or else end the run."""
        self._fill(reduced([counts.get(name, 0) for name in self._names]), self.known_steps + 1)

    def draws_left(self, source: int) -> int:
        """How many more draws the source has after the known steps."""
        return max(0, int(self._limits[source] - self.history.cursors(self.known_steps)[source]))

    def _weights_from(self, phase_start: int) -> Weights:
        if phase_start not in self._phase_weights:
            by_name = self._rules.phases[phase_start]
            weights = lowest_terms([by_name.get(name, 0) for name in self._names])
            self._phase_weights[phase_start] = weights
        return self._phase_weights[phase_start]

    def _fill(self, weights: Weights, stop: int) -> None:
        """Add steps up to `stop`, or up to the one that exhausts a source, or else end the run."""
        if self._rules.max_epochs and not self._rules.stop_when_exhausted:
            weights = self._without_exhausted(weights, self.history.cursors(self.known_steps))
            if not any(weights):
                self.ended = True
                return
        batch_size = self._rules.batch_size_at(self.known_steps)
        steps = self.history.next_range(self.known_steps, batch_size, reduced(weights))
        at_limit = self._first_step_at_a_limit(steps, stop) if self._rules.max_epochs else stop
        if at_limit > self.known_steps:
            self._add(steps, min(at_limit, stop))
        if at_limit < stop:
            self._fill_step_at_a_limit(steps)

    def _add(self, steps: StepRange, stop: int) -> None:
        self.history.extend(steps)
        self.known_steps = stop

    def _first_step_at_a_limit(self, steps: StepRange, stop: int) -> int:
        """The first step of the range in which a source meets its limit, or else `stop`."""
        targets = self._limits - steps.origin
        if self._rules.stop_when_exhausted:
            # A source that has just reached its limit ends the run only when it is asked for more.
            targets += 1
        draws = draws_to_reach(steps.weights, targets, most=steps.phase_draws_before(stop) + 1)
        return steps.step + (draws - steps.phase_draws - 1) // steps.batch_size

    def _fill_step_at_a_limit(self, steps: StepRange) -> None:
        """One step in which a source gives what it has left, and the others make up the rest."""
        step = self.known_steps
        after = steps.cursors_at(step + 1)
        most = np.maximum(self._limits, self._cursors_at_start)
        if (after <= most).all():
            self._add(steps, step + 1)
            return
        weights = steps.weights
        while excess := int(np.maximum(after - most, 0).sum()):
            after = np.minimum(after, most)
            weights = self._without_exhausted(weights, after)
            if self._rules.stop_when_exhausted or not any(weights):
                self.ended = True
                return
            after += share_array(reduced(weights), excess)
        counts = reduced((after - steps.cursors_at(step)).tolist())
        self._add(self.history.next_range(step, steps.batch_size, counts), step + 1)

    def _without_exhausted(self, weights: Weights, cursors: Ints) -> Weights:
        has_draws = cursors < self._limits
        kept = _masked(weights, has_draws)
        if any(kept) or self._rules.policy is None:
            return kept
        # The policy asked only for sources that are used up; the configured weights step in.
        return _masked(self._weights_from(0), has_draws)


def _masked(weights: Weights, keep: NDArray[np.bool_]) -> Weights:
    return tuple(map(mul, weights, keep.tolist()))
