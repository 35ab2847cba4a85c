"""The entries of a mix's history, and a list that holds millions of them in little memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.order.permutation import Ints
from feedline.order.shares import Weights, share_array, share_counts

_RANGES_IN_A_PACK = 64

Refills = tuple[tuple[int, int], ...]  # (source, count)


class StepRange(msgspec.Struct, frozen=True, eq=False, gc=False):
    """Steps with one batch size and one set of weights. It lasts until the next range starts.

    A phase is the time for which the weights stay the same. It may span several ranges, and its
    shares are rounded over all of its draws.
    """

    step: int  # the first one
    batch_size: int
    phase_draws: int  # made in this phase before this range
    first_draw: int  # made in the whole run before this range
    weights: Weights
    origin: Ints  # the cursors at its first step, less the shares of `phase_draws`
    refills: Refills = ()  # extra draws within its last step
    refill_step: int | None = None

    def phase_draws_before(self, step: int) -> int:
        return self.phase_draws + (step - self.step) * self.batch_size

    def draws_before(self, step: int) -> int:
        return self.first_draw + (step - self.step) * self.batch_size

    def refills_at(self, step: int) -> Refills:
        return self.refills if step == self.refill_step else ()

    def cursors_at(self, step: int) -> Ints:
        """Each source's draws before a step, refills aside."""
        return self.origin + share_array(self.weights, self.phase_draws_before(step))

    def cursors(self, steps: Sequence[int]) -> Ints:
        """(len(steps), sources): `cursors_at` for each step."""
        draws = [self.phase_draws + (step - self.step) * self.batch_size for step in steps]
        return share_counts(self.weights, draws) + self.origin

    def steps_of(self, source: int, positions: Ints, stop: int) -> Ints:
        """For each position, the last step before `stop` whose cursor has not passed it."""
        low = np.full_like(positions, self.step)
        high = np.full_like(positions, stop)
        while (high - low > 1).any():
            middle = (low + high) // 2
            passed = self.cursors(middle.tolist())[:, source] > positions
            low = np.where(passed, low, middle)
            high = np.where(passed, middle, high)
        return low


class StepRanges:
    """A list of ranges that grows at its end.

    A policy starts a range at nearly every step, and as Python objects each would take 16 bytes a
    source and more. So all but the latest are kept in packs, which take about 2.
    """

    def __init__(self) -> None:
        self._packs: list[_Pack] = []
        self._latest: list[StepRange] = []  # empty only if there are no packs either
        self._unpacked: tuple[int, list[StepRange]] = (-1, [])  # the pack that was last used

    def __len__(self) -> int:
        return len(self._packs) * _RANGES_IN_A_PACK + len(self._latest)

    def __iter__(self) -> Iterator[StepRange]:
        for pack in self._packs:
            yield from pack.unpack()
        yield from self._latest

    def __getitem__(self, number: int) -> StepRange:
        pack, place = divmod(number, _RANGES_IN_A_PACK)
        if not place and pack < len(self._packs):
            return self._packs[pack].first
        return self._ranges_of(pack)[place]

    @property
    def last(self) -> StepRange:
        return self._latest[-1]

    @last.setter
    def last(self, steps: StepRange) -> None:
        self._latest[-1] = steps

    def append(self, steps: StepRange) -> None:
        if len(self._latest) == _RANGES_IN_A_PACK:
            self._packs.append(_Pack(self._latest))
            self._latest = []
        self._latest.append(steps)

    def head(self, count: int) -> "StepRanges":
        """An independent list of the first `count` ranges."""
        head = StepRanges()
        if count:
            pack, place = divmod(count - 1, _RANGES_IN_A_PACK)
            head._packs = self._packs[:pack]
            head._latest = self._ranges_of(pack)[: place + 1]
        return head

    def count_up_to(self, value: int, key: Callable[[StepRange], int]) -> int:
        """How many ranges have a `key` of at most `value`. Keys must not fall along the list."""
        pack = len(self._packs)
        if pack and value < key(self._latest[0]):
            pack = max(0, bisect_right(self._packs, value, key=lambda p: key(p.first)) - 1)
        return pack * _RANGES_IN_A_PACK + bisect_right(self._ranges_of(pack), value, key=key)

    def _ranges_of(self, pack: int) -> list[StepRange]:
        if pack == len(self._packs):
            return self._latest
        unpacked, ranges = self._unpacked
        if unpacked != pack:
            ranges = self._packs[pack].unpack()
            self._unpacked = (pack, ranges)
        return ranges


class _Pack:
    """Consecutive ranges as tables of the narrowest integers that hold them. Never changes."""

    def __init__(self, ranges: Sequence[StepRange]) -> None:
        self.first = ranges[0]
        self._counters = _table(
            [(r.step, r.batch_size, r.phase_draws, r.first_draw) for r in ranges]
        )
        self._weights = _narrowed(_table([r.weights for r in ranges]))
        # Origins are large, but each is only a little above the one before.
        self._rises = _narrowed(np.diff([r.origin for r in ranges], axis=0))
        self._refills = {r.step: (r.refills, r.refill_step) for r in ranges if r.refills}

    def unpack(self) -> list[StepRange]:
        origins = np.cumsum(np.vstack([self.first.origin, self._rises.astype(np.int64)]), axis=0)
        ranges = []
        for counters, weights, origin in zip(
            self._counters.tolist(), self._weights.tolist(), origins, strict=True
        ):
            step, batch_size, phase_draws, first_draw = counters
            refills, refill_step = self._refills.get(step, ((), None))
            ranges.append(
                StepRange(
                    step=step,
                    batch_size=batch_size,
                    phase_draws=phase_draws,
                    first_draw=first_draw,
                    weights=tuple(weights),
                    origin=origin,
                    refills=refills,
                    refill_step=refill_step,
                )
            )
        return ranges


def _table(rows: Sequence[Sequence[int]]) -> NDArray[Any]:
    try:
        return np.array(rows, np.int64)
    except OverflowError:  # exact weights may have any number of digits
        return np.array(rows, object)


def _narrowed(table: NDArray[Any]) -> NDArray[Any]:
    """The same numbers, none of them negative, in the smallest dtype."""
    return table.astype(np.min_scalar_type(table.max()))
