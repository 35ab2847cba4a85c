"""What a run will draw from each source, worked out without reading a sample."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.errors import FeedlineError
from feedline.mixing.checks import check_int
from feedline.tracing.protocol import TracedRun

_MANY_EPOCHS = 4
_MIN_CURVE_POINTS = 8
_MAX_CURVE_POINTS = 400
_DRAWS_PER_POINT = 200  # over fewer, a share would show mostly rounding

Curves = dict[str, list[tuple[int, float]]]  # by source: (step, value)


class SourcePlan(msgspec.Struct, frozen=True):
    name: str
    size: int  # samples in one epoch
    share: float
    samples: int
    tokens: int | None
    epochs: float


class RunPlan(msgspec.Struct, frozen=True):
    version: int
    steps: int
    batch_size: int
    sources: list[SourcePlan]
    warnings: list[str]


class Forecast:
    """A mix carried on to `steps`. Beyond a policy's known steps, its weights stand in for it."""

    def __init__(self, run: TracedRun, steps: int | None) -> None:
        mix = run.mix
        steps = steps or run.planned_steps()
        self._sample_tokens = run.sample_tokens
        self._warnings = []
        if mix.rules.policy and steps > mix.step:
            self._warnings.append(
                f"A policy decides the mix as the run goes. From step {mix.step:,} on, "
                "this plan assumes the configured weights."
            )
        self._mix = mix.branch(replace(mix.rules, policy=None))
        self.steps = self._mix.steps_within(check_int(steps, "--steps", 1, self._mix.last_step))
        if self.steps < steps:
            self._warnings.append(f"max_epochs ends the run after {self.steps:,} steps.")

    def summary(self) -> RunPlan:
        sample_tokens = self._sample_tokens
        drawn = self._mix.drawn(self.steps)
        served = self._served()
        total = max(1, sum(served.values()))
        sources = [
            SourcePlan(
                name=name,
                size=size,
                share=served[name] / total,
                samples=served[name],
                tokens=None if sample_tokens is None else served[name] * sample_tokens,
                epochs=drawn[name] / size,
            )
            for name, size in self._mix.sizes.items()
        ]
        repeats = [
            f'"{source.name}" is repeated for {source.epochs:,.1f} epochs, which invites '
            "memorising. Lower its weight, or set its max_epochs."
            for source in sources
            if source.epochs > _MANY_EPOCHS
        ]
        return RunPlan(
            version=1,
            steps=self.steps,
            batch_size=self._mix.rules.batch_size,
            sources=sources,
            warnings=self._warnings + repeats,
        )

    def curves(self) -> dict[str, Curves]:
        """By panel: each source's share since the point before, and its epochs."""
        if not self.steps:
            raise FeedlineError(
                "There is nothing to plot: max_epochs ends the run before its first step. "
                "Raise it, or lower the batch size."
            )
        draws = self.steps * self._mix.rules.batch_size
        points = min(_MAX_CURVE_POINTS, _MIN_CURVE_POINTS + draws // _DRAWS_PER_POINT)
        steps = sorted({self.steps * point // points for point in range(points + 1)})
        cursors = np.array([self._mix.cursors(step) for step in steps])  # (points, sources)
        counts = np.diff(cursors, axis=0)
        shares = counts / counts.sum(axis=1, keepdims=True)
        # A share holds from one point to the next, so it is drawn at both: a staircase.
        stair_steps = np.repeat(steps, 2)[1:-1].tolist()
        return {
            "share": self._by_source(stair_steps, np.repeat(shares, 2, axis=0)),
            "epochs": self._by_source(steps, cursors / self._mix.order.sizes),
        }

    def _by_source(self, steps: list[int], values: NDArray[np.float64]) -> Curves:
        """`values` is (steps, sources)."""
        return {
            name: list(zip(steps, column, strict=True))
            for name, column in zip(self._mix.names, values.T.tolist(), strict=True)
        }

    def _served(self) -> Mapping[str, int]:
        """Each source's draws, less those of skipped steps."""
        counts = self._mix.cursors(self.steps)
        for skipped in self._mix.skips:
            start = min(skipped.start, self.steps)
            stop = min(skipped.stop, self.steps)
            counts -= self._mix.cursors(stop) - self._mix.cursors(start)
        return dict(zip(self._mix.names, counts.tolist(), strict=True))
