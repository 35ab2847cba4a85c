"""The weights, policy, limits and skipped steps of a mix, checked and brought to one form."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from feedline.errors import FeedlineError, warn
from feedline.mixing.checks import (
    Weight,
    check_epochs,
    check_int,
    check_source_names,
    exact_counts,
    exact_weights,
)
from feedline.mixing.context import Policy
from feedline.mixing.policies import Phases, PlannedPolicy
from feedline.order.rows import MAX_BATCH_SIZE
from feedline.order.shares import lowest_terms, shares_of


@dataclass(frozen=True)
class Rules:
    batch_size: int  # before any ramp
    batch_sizes: dict[int, int]  # first step -> size, in step order, from step 0
    phases: Phases  # under a policy: one phase, the weights that its context shows
    policy: Policy | None
    max_epochs: dict[str, int | Fraction]
    stop_when_exhausted: bool
    skips: list[range]
    restart_on_new_length: bool

    @cached_property
    def largest_batch_size(self) -> int:
        return max(self.batch_sizes.values())

    @cached_property
    def _ramp_steps(self) -> list[int]:
        return list(self.batch_sizes)

    def batch_size_at(self, step: int) -> int:
        """The size of a step that is still to come. Past steps have theirs in the history."""
        return self.batch_sizes[self._ramp_steps[bisect_right(self._ramp_steps, step) - 1]]

    def steps_to_draw(self, draws: int, start: int = 0) -> int:
        """The step by which those from `start` on have made `draws` draws, if none ends the run."""
        for next_change in self._ramp_steps[bisect_right(self._ramp_steps, start) :]:
            until_then = (next_change - start) * self.batch_size_at(start)
            if draws <= until_then:
                break
            draws -= until_then
            start = next_change
        return start - (-draws // self.batch_size_at(start))

    def may_draw(self, name: str, step: int) -> bool:
        """Whether a source can be drawn at `step` or later."""
        if self.policy is not None:
            return True
        current = max(start for start in self.phases if start <= step)
        return any(weights[name] for start, weights in self.phases.items() if start >= current)


def check_rules(
    sizes: Mapping[str, int],
    batch_size: int,
    *,
    weights: Mapping[str, Weight] | None = None,
    quotas: Mapping[str, int] | None = None,
    policy: Policy | None = None,
    max_epochs: Weight | Mapping[str, Weight] | None = None,
    when_exhausted: Literal["stop", "share"] = "stop",
    skip_steps: Iterable[Sequence[int]] = (),
    ramp: Mapping[int, int] | None = None,
    restart_on_new_length: bool = False,
) -> Rules:
    """`ramp` gives the batch size from certain steps on."""
    batch_size = check_int(batch_size, "batch_size", 1, MAX_BATCH_SIZE)
    if ramp and quotas is not None:
        raise FeedlineError(
            "The schedule sets batch_size, and quotas fill a batch of one size only. "
            "Give the same numbers as weights."
        )
    batch_sizes = _batch_sizes(batch_size, ramp or {})
    phases = {0: _base_weights(sizes, batch_size, weights, quotas)}
    if isinstance(policy, PlannedPolicy):
        phases = policy._phases(sizes, phases[0])
        policy = None
        _warn_of_short_phases(phases, batch_sizes)
    elif policy is not None and (isinstance(policy, type) or not callable(policy)):
        raise FeedlineError(f"policy is {policy!r}. Give a function of one argument, the context.")
    if when_exhausted not in ("stop", "share"):
        raise FeedlineError(f'when_exhausted is {when_exhausted!r}. Use "stop" or "share".')
    if not isinstance(max_epochs, Mapping):
        max_epochs = {} if max_epochs is None else dict.fromkeys(sizes, max_epochs)
    limits = {
        name: check_epochs(epochs, f'max_epochs of "{name}"')
        for name, epochs in check_source_names(max_epochs, sizes, "max_epochs").items()
    }
    if not isinstance(skip_steps, Iterable):
        raise FeedlineError(f"skip_steps is {skip_steps!r}. Give a list of pairs: [[100, 120]].")
    return Rules(
        batch_size=batch_size,
        batch_sizes=batch_sizes,
        phases=phases,
        policy=policy,
        max_epochs=limits,
        stop_when_exhausted=when_exhausted == "stop",
        skips=merge_ranges(_skipped_steps(pair) for pair in skip_steps),
        restart_on_new_length=restart_on_new_length,
    )


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """The same steps as sorted ranges that neither overlap nor touch."""
    result: list[range] = []
    for steps in sorted(filter(None, ranges), key=lambda steps: steps.start):
        if result and steps.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, steps.stop))
        else:
            result.append(steps)
    return result


def _batch_sizes(batch_size: int, ramp: Mapping[int, int]) -> dict[int, int]:
    """An entry that repeats the size before it is left out, so one entry means no ramp."""
    sizes: dict[int, int] = {}
    previous = None
    for step, size in sorted({0: batch_size, **ramp}.items()):
        if size != previous:
            what = f"The schedule's batch_size at step {step}"
            sizes[step] = check_int(size, what, 1, MAX_BATCH_SIZE)
        previous = size
    return sizes


def _draws_between(batch_sizes: Mapping[int, int], start: int, stop: int) -> int:
    return sum(
        batch_sizes[first] * max(0, min(stop, end) - max(start, first))
        for first, end in pairwise([*batch_sizes, stop])
    )


def _base_weights(
    sizes: Mapping[str, int], batch_size: int, weights: Any, quotas: Any
) -> dict[str, Fraction]:
    """Quotas are weights too: shares are exact where a batch divides in whole numbers."""
    if weights is not None and quotas is not None:
        raise FeedlineError("Give weights or quotas, not both.")
    what = "weights" if quotas is None else "quotas"
    given = weights if quotas is None else quotas
    if given is None:
        given = sizes
    check_source_names(given, sizes, what)
    if missing := [name for name in sizes if name not in given]:
        raise FeedlineError(f'{what}: nothing is given for "{missing[0]}". Use 0 to leave it out.')
    if quotas is not None:
        given = exact_counts(quotas, sizes, batch_size, what)
    return exact_weights(given, sizes, what)


def _skipped_steps(pair: Any) -> range:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise FeedlineError(
            f"skip_steps holds {pair!r}. Give pairs: [[100, 120]] skips steps 100 to 119."
        )
    start = check_int(pair[0], "The start of a range in skip_steps")
    stop = check_int(pair[1], f"The end (left out) of skip_steps from {start}", start + 1)
    return range(start, stop)


def _warn_of_short_phases(phases: Phases, batch_sizes: Mapping[int, int]) -> None:
    """Each phase rounds on its own, and over many short ones the errors may all fall one way."""
    names = list(phases[0])
    starts = [(step, lowest_terms(list(weights.values()))) for step, weights in phases.items()]
    # An entry that repeats the weights before it starts no phase.
    starts[1:] = [after for before, after in pairwise(starts) if after[1] != before[1]]
    got = [0.0] * len(names)
    due = [0.0] * len(names)
    for (start, weights), (stop, _) in pairwise(starts):
        draws = _draws_between(batch_sizes, start, min(stop, start + (1 << 32)))
        total = sum(weights)
        for source, share in enumerate(shares_of(weights, draws)):
            got[source] += share
            due[source] += draws * weights[source] / total
    for name, count, target in zip(names, got, due, strict=True):
        if target - count > 2 + target / 50:
            warn(
                f'The schedule\'s phases are so short that rounding gives "{name}" {count:.0f} of '
                f"its {target:.0f} draws. Make them longer, or use a policy that returns "
                "context.share(weights), which carries remainders from step to step."
            )
