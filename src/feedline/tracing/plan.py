"""What a run will draw from each source, worked out without reading a sample."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from feedline.errors import FeedlineError
from feedline.mixing.checks import whole
from feedline.mixing.mix import Mix

_MANY_EPOCHS = 4
_CURVE_POINTS = 400
_POINT_DRAWS = 200  # over fewer, a share would show mostly rounding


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

    def __init__(self, mix: Mix, steps: int, sample_tokens: int | None) -> None:
        self._sample_tokens = sample_tokens
        self._warnings = []
        if mix.rules.policy and steps > mix.step:
            self._warnings.append(
                f"A policy decides the mix as the run goes. From step {mix.step:,} on, "
                "this plan assumes the configured weights."
            )
        self._mix = mix.branch(replace(mix.rules, policy=None))
        self.steps = whole(steps, "--steps", 1, self._mix.timeline.last_step)
        if not self._mix.reaches(steps - 1):
            self.steps = self._mix.timeline.known_steps
            self._warnings.append(f"max_epochs ends the run after {self.steps:,} steps.")

    def summary(self) -> RunPlan:
        sample_tokens = self._sample_tokens
        drawn, served = self._mix.drawn(self.steps), self._served()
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
        return RunPlan(1, self.steps, self._mix.rules.batch_size, sources, self._warnings + repeats)

    def curves(self) -> dict[str, dict[str, list[tuple[int, float]]]]:
        """(step, value) for each source: its share since the point before, and its epochs."""
        if not self.steps:
            raise FeedlineError(
                "There is nothing to plot: max_epochs ends the run before its first step. "
                "Raise it, or lower the batch size."
            )
        points = min(_CURVE_POINTS, self.steps * self._mix.rules.batch_size // _POINT_DRAWS + 8)
        steps = sorted({self.steps * point // points for point in range(points + 1)})
        cursors = np.array([self._mix.timeline.history.cursors(step) for step in steps])
        counts = np.diff(cursors, axis=0)
        shares = np.repeat(counts / counts.sum(axis=1, keepdims=True), 2, axis=0)
        edges = np.repeat(steps, 2)[1:-1].tolist()
        panels = {"share": (edges, shares), "epochs": (steps, cursors / self._mix.order.sizes)}
        return {
            title: {
                name: list(zip(x, y, strict=True))
                for name, y in zip(self._mix.names, values.T.tolist(), strict=True)
            }
            for title, (x, values) in panels.items()
        }

    def _served(self) -> Mapping[str, int]:
        history = self._mix.timeline.history
        counts = history.cursors(self.steps)
        for skipped in self._mix.skips:
            start, stop = min(skipped.start, self.steps), min(skipped.stop, self.steps)
            counts -= history.cursors(stop) - history.cursors(start)
        return dict(zip(self._mix.names, counts.tolist(), strict=True))
