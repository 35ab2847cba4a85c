"""A run whose `seq_length` changes on resume, as for a long-context phase.

Another length cuts a source into other samples, so a cursor cannot carry over. The history goes on
counting draws as ever. What changes is the position that a draw stands for: in each span of steps
with one length, a source's position is its cursor plus a shift. A source that was last drawn at
another length is shifted to the start of its next epoch. Any other goes on where it was.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from feedline.errors import FeedlineError
from feedline.mixing.history import MAX_DRAWS, History
from feedline.mixing.rules import Rules
from feedline.mixing.state import EarlierLength, SourceIdentity, State, check_same_source, damaged
from feedline.order.permutation import Ints
from feedline.order.samples import SampleOrder

MAX_SIGHTINGS = 1_000_000
_ORDER_SETTINGS = ("seed", "shuffle", "block_size", "lanes")


class Progress(NamedTuple):
    """How far a source had come when it was last drawn."""

    seq_length: int | None
    size: int
    position: int
    epochs: Fraction  # one that was left for another length counts by its fraction


@dataclass(frozen=True, eq=False)
class LengthSpan:
    """Steps with one `seq_length`. Arrays have an entry for each source that the run has had."""

    seq_length: int | None  # None for a Mixer
    steps: range
    sizes: dict[str, int]  # the sources that these steps may draw from
    order: SampleOrder
    first_cursors: Ints
    shifts: Ints  # from a cursor to a position
    before: dict[str, Progress]  # of the sources that earlier spans drew from

    def restarts(self, name: str) -> bool:
        """Whether the source begins a fresh epoch here, having been drawn at another length."""
        return name in self.before and self.before[name].seq_length != self.seq_length

    def epochs_before(self, name: str) -> Fraction:
        return self.before[name].epochs if name in self.before else Fraction(0)

    def draws_within(self, name: str, max_epochs: int | Fraction) -> int:
        """How many draws a source may give from the span's first step on."""
        return max(0, math.floor((max_epochs - self.epochs_before(name)) * self.sizes[name]))

    def draws_of(self, name: str, source: int, samples: Sequence[int], stop: int) -> Ints:
        """The cursors below `stop`, in rising order, at which a source gives any of `samples`."""
        first = int(self.first_cursors[source])
        shift = int(self.shifts[source])
        size = self.sizes[name]
        epochs = range((first + shift) // size, -(-(stop + shift) // size))
        if (sightings := len(epochs) * len(samples)) > MAX_SIGHTINGS:
            raise FeedlineError(
                f'In these steps "{name}" serves this about {sightings:,} times, '
                f"and at most {MAX_SIGHTINGS:,} can be listed. Give a smaller --steps."
            )
        epoch, sample = np.meshgrid(np.array(epochs, np.int64), np.array(samples, np.int64))
        cursors = self.order.positions(np.full_like(epoch, source), epoch, sample) - shift
        return np.sort(cursors[(first <= cursors) & (cursors < stop)])


def length_spans(
    settings: Mapping[str, Any],
    names: list[str],
    sizes: dict[str, int],
    earlier: list[EarlierLength],
    history: History,
) -> list[LengthSpan]:
    """The `earlier` spans, and then the present one, which has these `sizes` and no end."""
    order_settings = {key: settings[key] for key in _ORDER_SETTINGS if key in settings}
    lengths: list[tuple[int | None, int, dict[str, int]]] = [
        (length.seq_length, length.stop, length.sizes) for length in earlier
    ]
    lengths.append((settings.get("seq_length"), 2 * MAX_DRAWS, sizes))
    spans: list[LengthSpan] = []
    for seq_length, stop, span_sizes in lengths:
        start = spans[-1].steps.stop if spans else 0
        cursors = history.cursors(start)
        before = _progress_after(spans[-1], names, cursors) if spans else {}
        positions = np.zeros(len(names), np.int64)
        for number, name in enumerate(names):
            if name in before and name in span_sizes:
                positions[number] = _first_position(before[name], seq_length, span_sizes[name])
        all_sizes = {name: span_sizes.get(name, 1) for name in names}
        span = LengthSpan(
            seq_length=seq_length,
            steps=range(start, stop),
            sizes=span_sizes,
            order=SampleOrder(all_sizes, **order_settings),
            first_cursors=cursors,
            shifts=positions - cursors,
            before=before,
        )
        spans.append(span)
    return spans


def _progress_after(span: LengthSpan, names: list[str], cursors: Ints) -> dict[str, Progress]:
    progress = dict(span.before)
    for number in np.flatnonzero(cursors != span.first_cursors):
        name = names[number]
        if name not in span.sizes:
            raise damaged(f'it lacks the size of "{name}" at seq_length {span.seq_length}')
        size = span.sizes[name]
        draws = int(cursors[number] - span.first_cursors[number])
        progress[name] = Progress(
            seq_length=span.seq_length,
            size=size,
            position=int(cursors[number] + span.shifts[number]),
            epochs=span.epochs_before(name) + Fraction(draws, size),
        )
    return progress


def _first_position(before: Progress, seq_length: int | None, size: int) -> int:
    if before.seq_length == seq_length:
        return before.position
    next_epoch = -(-before.position // before.size)
    if next_epoch * size > MAX_DRAWS:
        raise damaged(f"it has {next_epoch:,} epochs of one source, too many to count on from")
    return next_epoch * size


def resumed_spans(
    state: State,
    history: History,
    settings: Mapping[str, Any],
    present: Mapping[str, SourceIdentity],
    rules: Rules,
) -> list[LengthSpan]:
    """The spans of a run that goes on from `state`, whose `history` is over all sources' names."""
    names = sorted(state.sources | dict(present))
    sizes = {name: source.size for name, source in present.items()}
    saved_sizes = {name: source.size for name, source in state.sources.items()}
    if not state.changes_length(settings):
        return length_spans(settings, names, saved_sizes | sizes, [], history)

    earlier = list(state.earlier_lengths)
    start = earlier[-1].stop if earlier else 0
    has_drawn = history.cursors(state.step) > history.cursors(start)
    drawn_sizes = {names[n]: saved_sizes[names[n]] for n in np.flatnonzero(has_drawn)}
    if drawn_sizes:
        earlier.append(EarlierLength(state.settings["seq_length"], state.step, drawn_sizes))
    # Seen from a span that starts at this very step, all draws so far are earlier ones.
    from_here = length_spans(settings, names, sizes, earlier, history)
    _check_kept_sources(from_here[-1], present, rules)
    if drawn_sizes and state.settings["seq_length"] == settings["seq_length"]:
        return length_spans(settings, names, drawn_sizes | sizes, earlier[:-1], history)
    return from_here


def _check_kept_sources(
    span: LengthSpan, present: Mapping[str, SourceIdentity], rules: Rules
) -> None:
    for name, source in present.items():
        if name not in span.before:
            continue
        before = span.before[name]
        if not span.restarts(name):
            check_same_source(name, replace(source, size=before.size), source)
        elif not rules.restart_on_new_length and rules.may_draw(name, span.steps.start):
            raise FeedlineError(
                f"The state is for another order of the data: seq_length was {before.seq_length} "
                f'and is now {span.seq_length}, which cuts "{name}" into other samples. Change '
                'that back, draw only from new sources, or set on_new_length = "restart" in '
                "[data] to start a fresh epoch of those that you keep."
            )


def saved_lengths(spans: list[LengthSpan], step: int) -> list[EarlierLength]:
    """All spans but the present one, as far as they lie before `step`."""
    return [
        EarlierLength(span.seq_length or 0, min(span.steps.stop, step), span.sizes)
        for span in spans[:-1]
        if span.steps.start < step
    ]
