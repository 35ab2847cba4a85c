"""A mix as plain JSON values. Nothing in it depends on the rank or on the world size."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from feedline.errors import FeedlineError
from feedline.mixing.history import MAX_DRAWS, History
from feedline.order.rows import MAX_BATCH_SIZE
from feedline.storage.versioned import convert_versioned

# A state has version 2 only if it has `earlier_lengths`, so that all others load in any release.
_NEWEST_VERSION = 2

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_DRAWS)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAWS)]
_BatchSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH_SIZE)]
_Owed = Annotated[float, msgspec.Meta(ge=-MAX_BATCH_SIZE, le=MAX_BATCH_SIZE)]


class InconsistentStateError(FeedlineError):
    """The parts of a state do not fit together."""


class SourceIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a resume compares, to know that a source is still the same."""

    size: _Positive
    fingerprint: str | None = None
    tokenizer: str | None = None  # its digest, where the data records one
    # The recipe's keys for it, by which a source that was dropped can still be traced.
    location: dict[str, Any] | None = None


class SavedRange(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What cannot be computed of a `StepRange`."""

    step: _Count
    batch_size: _BatchSize
    weights: tuple[int, ...]
    refills: tuple[tuple[_Count, _BatchSize], ...]


class PolicyMemory(msgspec.Struct, frozen=True):
    """What a policy carries from one step to the next."""

    state: dict[str, Any] = {}
    owed: dict[str, _Owed] = {}
    feedback: dict[str, Any] = {}
    feedback_step: _Count = 0


class EarlierLength(msgspec.Struct, frozen=True):
    """A `seq_length` that the run has left. It held from the `stop` of the one before."""

    seq_length: _Positive
    stop: _Positive  # the first step at the next length
    sizes: dict[str, _Positive]  # at this length, of the sources that were drawn


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    step: _Count
    settings: dict[str, Any]
    sources: dict[str, SourceIdentity]
    drawn: dict[str, _Count]
    history: list[SavedRange]
    skipped: list[tuple[_Count, _Count]]
    policy: PolicyMemory
    pending: list[_Count]
    earlier_lengths: list[EarlierLength] = []

    def changes_length(self, settings: Mapping[str, Any]) -> bool:
        """Whether a training run that goes on under `settings` has had another `seq_length`."""
        saved = self.settings.get("seq_length")
        if settings["kind"] != "Loader" or type(saved) is not int or saved < 1:
            return False
        return bool(self.earlier_lengths) or saved != settings["seq_length"]


def version_for(earlier_lengths: Sequence[EarlierLength]) -> int:
    return _NEWEST_VERSION if earlier_lengths else 1


def parse_state(value: object, place: str = "The data state") -> State:
    plain = dict(value) if isinstance(value, Mapping) else value
    try:
        state = convert_versioned(plain, State, _NEWEST_VERSION, place)
        msgspec.json.encode(state)  # what cannot be saved again must not come in
    except (TypeError, ValueError, RecursionError) as error:
        raise damaged(f"it is not plain JSON ({error})") from None
    if state.drawn.keys() != state.sources.keys() or not state.sources:
        raise damaged("its counts are not those of its sources")
    if max(state.pending, default=-1) >= sum(state.drawn.values()):
        raise damaged("it waits for a draw that was never made")
    if any(not start < stop <= state.step for start, stop in state.skipped):
        raise damaged("it skips steps that it has not reached")
    if state.version != version_for(state.earlier_lengths):
        raise damaged(f"its earlier_lengths do not fit its version, {state.version}")
    stops = [length.stop for length in state.earlier_lengths]
    if any(stop >= next_stop for stop, next_stop in pairwise([*stops, state.step + 1])):
        raise damaged("its earlier_lengths do not end in order before its step")
    for length in state.earlier_lengths:
        if state.settings.get("kind") != "Loader" or length.sizes.keys() - state.sources.keys():
            raise damaged("its earlier_lengths are not those of its sources")
    return state


def check_same_data(
    state: State, settings: Mapping[str, Any], sources: Mapping[str, SourceIdentity]
) -> None:
    """Refuse a state whose cursors would point at other samples now.

    Where `seq_length` changes, it and the sizes that follow from it are left to `lengths.py`.
    """
    if (kind := state.settings.get("kind")) != settings["kind"]:
        raise FeedlineError(f"This state was saved by a {kind}, not by a {settings['kind']}.")
    changes_length = state.changes_length(settings)
    keys = {*settings, *state.settings}
    if changes_length:
        keys.remove("seq_length")
    changes = [
        f"{key} was {state.settings.get(key)!r} and is now {settings.get(key)!r}"
        for key in sorted(keys)
        if state.settings.get(key) != settings.get(key)
    ]
    if changes:
        raise FeedlineError(
            f"The state is for another order of the data: {'; '.join(changes)}. "
            "Change that back, or start a new run."
        )
    for name, now in sources.items():
        then = state.sources.get(name, now)
        # One that was away and never drawn may have its size from before a change of length.
        if changes_length or (now.fingerprint and not state.drawn.get(name)):
            then = msgspec.structs.replace(then, size=now.size)
        check_same_source(name, then, now)
    tokenizers = {source.tokenizer for source in (*state.sources.values(), *sources.values())}
    if len(tokenizers - {None}) > 1:
        raise FeedlineError(
            "The state was saved with data from another tokenizer than the present sources have. "
            "Prepare them with the same one, or start a new run."
        )


def check_same_source(name: str, then: SourceIdentity, now: SourceIdentity) -> None:
    if then.size != now.size:
        change = f"had {then.size:,} samples when the state was saved, and has {now.size:,} now"
    elif then.fingerprint != now.fingerprint:
        change = "has other content than when the state was saved (its fingerprint differs)"
    else:
        return
    raise FeedlineError(
        f'Source "{name}" {change}. Restore it, or add the new data under a new name.'
    )


def saved_ranges(history: History) -> list[SavedRange]:
    return [SavedRange(r.step, r.batch_size, r.weights, r.refills) for r in history.ranges]


def rebuild_history(state: State, names: Sequence[str]) -> History:
    """The saved history over `names`, a sorted list that includes the state's own."""
    numbers = {name: number for number, name in enumerate(names)}
    places = [numbers[name] for name in sorted(state.sources)]
    starts = [saved.step for saved in state.history] + [state.step]
    if starts[0] != 0:
        raise damaged("its history does not start at step 0")
    history = History(len(names))
    for saved, stop in zip(state.history, starts[1:], strict=True):
        if stop <= saved.step or not _is_valid(saved, len(places)):
            raise damaged(f"its history is wrong at step {saved.step}")
        weights = _spread(saved.weights, places, len(names))
        history.extend(history.next_range(saved.step, saved.batch_size, weights))
        for source, count in saved.refills:
            history.add_refill(stop - 1, places[source], count)
        if history.draws_before(stop) > MAX_DRAWS:
            raise damaged(f"its history has too many draws by step {stop}")
    drawn = [state.drawn.get(name, 0) for name in names]
    if history.cursors(state.step).tolist() != drawn:
        raise damaged("its history does not add up to its counts")
    return history


def _is_valid(saved: SavedRange, sources: int) -> bool:
    return (
        len(saved.weights) == sources
        and min(saved.weights) >= 0
        and any(saved.weights)
        and (not saved.refills or max(saved.refills)[0] < sources)
    )


def _spread(values: tuple[int, ...], places: Iterable[int], length: int) -> tuple[int, ...]:
    """The values at their `places` among `length` zeros."""
    if len(values) == length:
        return values
    spread = [0] * length
    for place, value in zip(places, values, strict=True):
        spread[place] = value
    return tuple(spread)


def damaged(cause: str) -> FeedlineError:
    return InconsistentStateError(
        f"The data state is damaged: {cause}. Resume from an earlier checkpoint."
    )
