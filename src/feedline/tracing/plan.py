"""What a run will draw from each source, worked out without reading a sample."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.errors import FeedlineError
from feedline.mixing.checks import check_int
from feedline.mixing.lengths import LengthSpan
from feedline.order.permutation import Ints
from feedline.tracing.protocol import TracedRun

_MANY_EPOCHS = 4
_MIN_CURVE_POINTS = 8
_MAX_CURVE_POINTS = 400
_DRAWS_PER_POINT = 200  # over fewer, a share would show mostly rounding

Curves = dict[str, list[tuple[int, float]]]  # by source: (step, value)


class SourcePlan(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    size: int  # samples in one epoch
    share: float
    samples: int
    tokens: int | None
    epochs: float
    loss_tokens: int | None = None  # by the source's average; only in a run with marks


class RampEntry(msgspec.Struct, frozen=True):
    step: int
    batch_size: int


class RunPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    steps: int
    batch_size: int
    sources: list[SourcePlan]
    warnings: list[str]
    ramp: list[RampEntry] = []  # only if the schedule changes the batch size


class Forecast:
    """A mix carried on to `steps`. Beyond a policy's known steps, its weights stand in for it."""

    def __init__(self, run: TracedRun, steps: int | None) -> None:
        mix = run.mix
        steps = steps or run.planned_steps()
        self._sample_tokens = {span: run.sample_tokens(span) for span in mix.spans}
        self._loss_shares = run.loss_shares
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
        samples = np.zeros(len(self._mix.names), object)  # of Python's integers, which cannot wrap
        tokens = np.zeros(len(self._mix.names), object)
        for span, sample_tokens in self._sample_tokens.items():
            served = self._served(span).astype(object)
            samples += served
            tokens += served * (sample_tokens or 1)
        has_tokens = None not in self._sample_tokens.values()
        total = max(1, tokens.sum())
        epochs = self._epochs(self.steps).tolist()
        sources = [
            SourcePlan(
                name=name,
                size=size,
                share=tokens[number] / total,
                samples=samples[number],
                tokens=tokens[number] if has_tokens else None,
                epochs=epochs[number],
                loss_tokens=self._loss_tokens(name, tokens[number]),
            )
            for number, (name, size) in enumerate(self._mix.sizes.items())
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
            warnings=[*self._warnings, *self._restarts(), *repeats],
            ramp=self._ramp(),
        )

    def curves(self) -> dict[str, Curves]:
        """By panel: each source's share since the point before, and its epochs."""
        if not self.steps:
            raise FeedlineError(
                "There is nothing to plot: max_epochs ends the run before its first step. "
                "Raise it, or lower the batch size."
            )
        draws = self._mix.draws_before(self.steps)
        points = min(_MAX_CURVE_POINTS, _MIN_CURVE_POINTS + draws // _DRAWS_PER_POINT)
        steps = sorted({self.steps * point // points for point in range(points + 1)})
        cursors = np.array([self._mix.cursors(step) for step in steps])  # (points, sources)
        counts = np.diff(cursors, axis=0)
        shares = counts / counts.sum(axis=1, keepdims=True)
        # A share holds from one point to the next, so it is drawn at both: a staircase.
        stair_steps = np.repeat(steps, 2)[1:-1].tolist()
        return {
            "share": self._by_source(stair_steps, np.repeat(shares, 2, axis=0)),
            "epochs": self._by_source(steps, np.array([self._epochs(step) for step in steps])),
        }

    def _loss_tokens(self, name: str, tokens: int) -> int | None:
        return round(tokens * self._loss_shares[name]) if name in self._loss_shares else None

    def _by_source(self, steps: list[int], values: NDArray[np.float64]) -> Curves:
        """`values` is (steps, sources)."""
        return {
            name: list(zip(steps, column, strict=True))
            for name, column in zip(self._mix.names, values.T.tolist(), strict=True)
        }

    def _served(self, span: LengthSpan) -> Ints:
        """Each source's draws in a span, less those of skipped steps."""
        counts = self._draws_in(span.steps)
        for skipped in self._mix.skips:
            start = max(skipped.start, span.steps.start)
            stop = min(skipped.stop, span.steps.stop)
            if start < stop:
                counts -= self._draws_in(range(start, stop))
        return counts

    def _draws_in(self, steps: range) -> Ints:
        """Each source's draws in those of `steps` that the plan covers."""
        start = min(steps.start, self.steps)
        stop = min(steps.stop, self.steps)
        return self._mix.cursors(stop) - self._mix.cursors(start)

    def _epochs(self, step: int) -> NDArray[np.float64]:
        """Each source's epochs before `step`, as `max_epochs` counts them."""
        epochs = np.zeros(len(self._mix.names))
        for span in self._mix.spans:
            if span.steps.start < step:
                draws = self._draws_in(range(span.steps.start, min(span.steps.stop, step)))
                epochs += draws / span.order.sizes
        return epochs

    def _ramp(self) -> list[RampEntry]:
        """The sizes of the plan's steps; for those that a state has passed, as they were."""
        rules = self._mix.rules
        if rules.batch_sizes == {0: rules.batch_size}:
            return []
        entries: list[RampEntry] = []
        for steps in self._mix.ranges_before(self.steps):
            if not entries or entries[-1].batch_size != steps.batch_size:
                entries.append(RampEntry(steps.step, steps.batch_size))
        return entries

    def _restarts(self) -> Iterator[str]:
        for span in self._mix.spans:
            drawn = dict(zip(self._mix.names, self._draws_in(span.steps).tolist(), strict=True))
            for name, before in span.before.items():
                seen = before.position % before.size / before.size
                if drawn[name] and seen and span.restarts(name):
                    yield self._seen_again(span, name, drawn[name], seen)

    def _seen_again(self, span: LengthSpan, name: str, draws: int, seen: float) -> str:
        """What a fresh epoch repeats of one that a new `seq_length` broke off at `seen`."""
        size = span.sizes[name]
        fresh = min(draws, size)
        # Two shuffles are independent, but file order begins with just what was seen.
        again = min(fresh, seen * size) if span.order.shuffle == "none" else fresh * seen
        unit = "tokens" if self._sample_tokens[span] else "samples"
        scale = self._sample_tokens[span] or 1
        return (
            f'At step {span.steps.start:,}, with seq_length {span.seq_length:,}, "{name}" leaves '
            f"an epoch at {seen:.0%} and starts a fresh one. Of the {fresh * scale:,} {unit} "
            f"drawn from that, about {round(again * scale):,} are seen again."
        )
