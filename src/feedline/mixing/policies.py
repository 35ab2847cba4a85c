"""The shipped policies. Each starts from the configured weights, which by default follow size."""

import decimal
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from feedline.errors import FeedlineError
from feedline.mixing.checks import Weight, check_int, exact_weights
from feedline.mixing.context import PolicyContext

Phases = dict[int, dict[str, Fraction]]  # first step -> weights, in step order, from step 0


class PlannedPolicy(ABC):
    """A policy whose whole future is known, so that any step can be computed at once."""

    @abstractmethod
    def _phases(self, sizes: Mapping[str, int], weights: dict[str, Fraction]) -> Phases: ...

    def __call__(self, context: PolicyContext) -> dict[str, int]:
        """For use inside a policy of your own."""
        weights = exact_weights(context.weights, context.sizes, "weights")
        phases = self._phases(context.sizes, weights)
        return context.share(phases[max(step for step in phases if step <= context.step)])


@dataclass(frozen=True)
class ProportionalPolicy(PlannedPolicy):
    """Shares follow size, so that all sources finish an epoch together."""

    def _phases(self, sizes: Mapping[str, int], weights: dict[str, Fraction]) -> Phases:
        return {0: {name: Fraction(size) for name, size in sizes.items()}}


@dataclass(frozen=True)
class TemperaturePolicy(PlannedPolicy):
    """Shares follow weight ** (1 / temperature): 1 changes nothing, and more evens them out."""

    temperature: float

    def __post_init__(self) -> None:
        _check_range(self.temperature, "temperature", 0.01, math.inf)

    def _phases(self, sizes: Mapping[str, int], weights: dict[str, Fraction]) -> Phases:
        if self.temperature == 1:
            return {0: weights}
        top = max(weights.values())
        return {0: {name: self._power(weight / top) for name, weight in weights.items()}}

    def _power(self, ratio: Fraction) -> Fraction:
        # Decimal arithmetic is the same on every machine; the C library's pow is not.
        if not ratio:
            return ratio
        digits = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN)
        logarithm = digits.ln(digits.divide(ratio.numerator, ratio.denominator))
        power = digits.exp(digits.divide(logarithm, decimal.Decimal(str(self.temperature))))
        return Fraction(max(1, round(Fraction(power) * 10**12)), 10**12)


@dataclass(frozen=True)
class SchedulePolicy(PlannedPolicy):
    """New weights from given steps on. A source that an entry leaves out gets nothing."""

    weights_by_step: Mapping[int, Mapping[str, Weight]]

    def __post_init__(self) -> None:
        if not isinstance(self.weights_by_step, Mapping):
            raise FeedlineError('Write a schedule like {0: {"web": 1}, 5000: {"code": 1}}.')

    def _phases(self, sizes: Mapping[str, int], weights: dict[str, Fraction]) -> Phases:
        phases = {0: weights}
        for step, entry in self.weights_by_step.items():
            first = check_int(step, "A step of the schedule")
            phases[first] = exact_weights(entry, sizes, f"The schedule at step {step}")
        return dict(sorted(phases.items()))


@dataclass(frozen=True, kw_only=True)
class RewardPolicy:
    """Moves draws to the sources whose reward is still low. Feed back a mean reward by source.

    A source's weight is multiplied by how far its running mean reward lies below `high`, as a
    fraction of `high - low` and never under `floor`. A source with no reward yet counts as hardest.
    """

    smoothing: float = 0.8  # the part of the running mean that survives a step
    floor: float = 0.1
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        _check_range(self.smoothing, "smoothing", 0, 1)
        _check_range(self.floor, "floor", 1e-9, 1)
        _check_range(self.low, "low", -1e300, 1e300)
        _check_range(self.high, "high", math.nextafter(self.low, math.inf), 1e300)

    def __call__(self, context: PolicyContext) -> dict[str, int]:
        means = context.state.setdefault("mean_rewards", {})
        if not isinstance(means, dict):
            raise FeedlineError("The policy's saved mean_rewards are damaged, or another policy's.")
        weights = {}
        for name, weight in context.weights.items():
            _check_range(means.get(name, 0), f'The saved mean reward of "{name}"', -1e300, 1e300)
            if (reward := context.feedback.get(name)) is not None:
                _check_range(reward, f'The feedback for "{name}"', -1e300, 1e300)
                means[name] = reward + self.smoothing * (means.get(name, reward) - reward)
            gap = (self.high - means.get(name, self.low)) / (self.high - self.low)
            weights[name] = weight * min(1.0, max(self.floor, gap))
        return context.share(weights)


def _check_range(value: Any, what: str, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise FeedlineError(f"{what} is {value!r}, and must be a number from {least} to {most}.")
