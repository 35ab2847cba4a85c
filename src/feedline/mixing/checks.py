"""Users' numbers, names and ranks, checked once on their way in."""

import math
import operator
from collections.abc import Collection, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from feedline.errors import FeedlineError, suggestion
from feedline.ranks import find_launch

Weight = int | float | Fraction | Decimal

_MAX_JSON_DEPTH = 64


def check_int(value: Any, what: str, least: int | None = 0, most: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the bounds. `what` names it in errors."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise FeedlineError(f"{what} is {value!r}, and must be a whole number.")
    if least is not None and number < least:
        raise FeedlineError(f"{what} is {number}, and must be at least {least}.")
    if most is not None and number > most:
        raise FeedlineError(f"{what} is {number:,}, and must be at most {most:,}.")
    return number


def check_epochs(value: Any, what: str) -> int | Fraction:
    """A positive number, as an int if it is whole. A float is read as it prints: 0.7 is 7/10."""
    try:
        epochs = Fraction(str(value.item() if hasattr(value, "item") else value))
    except (ValueError, RuntimeError):  # which is what True, nan and inf give
        epochs = Fraction(0)
    if epochs <= 0 or isinstance(value, str):
        raise FeedlineError(f"{what} is {value!r}, and must be a finite number above 0.")
    return epochs.numerator if epochs.denominator == 1 else epochs


def check_source_names(values: Any, names: Collection[str], what: str) -> Mapping[str, Any]:
    """`values`, if it is a mapping whose keys are all sources."""
    if not isinstance(values, Mapping):
        raise FeedlineError(f"{what} must map source names to numbers, and is {values!r}.")
    for name in values:
        if name not in names:
            raise FeedlineError(
                f'{what}: there is no source "{name}". {suggestion(str(name), names)}'
            )
    return values


def exact_weights(weights: Any, names: Collection[str], what: str) -> dict[str, Fraction]:
    """A weight for every name, 0 where none is given. A float is read as it prints: 0.7 is 7/10."""
    exact = dict.fromkeys(names, Fraction(0))
    for name, weight in check_source_names(weights, names, what).items():
        try:
            number = weight.item() if hasattr(weight, "item") else weight
            valid = not isinstance(number, bool) and math.isfinite(number) and number >= 0
            if valid:
                exact[name] = Fraction(str(number))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            valid = False
        if not valid:
            raise FeedlineError(
                f'{what}: the weight of "{name}" is {weight!r}. Give a finite number, 0 or more.'
            )
    if not any(exact.values()):
        raise FeedlineError(f"{what}: every weight is 0. Give one source a positive weight.")
    return exact


def exact_counts(counts: Any, names: Collection[str], batch_size: int, what: str) -> dict[str, int]:
    """A count for every name, 0 where none is given, that together fill one batch."""
    exact = dict.fromkeys(names, 0)
    for name, count in check_source_names(counts, names, what).items():
        exact[name] = check_int(count, f'{what}: the count for "{name}"')
    if (total := sum(exact.values())) != batch_size:
        raise FeedlineError(
            f"{what}: the counts sum to {total}, and must sum to the batch size, {batch_size} "
            "(all ranks together)."
        )
    return exact


def plain_json(value: Any, what: str, depth: int = 0) -> Any:
    """A deep copy that JSON would give back unchanged. Arrays and tensors become plain numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth > _MAX_JSON_DEPTH:
        raise FeedlineError(f"{what} is nested more than {_MAX_JSON_DEPTH} deep.")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: plain_json(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item, what, depth + 1) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise FeedlineError(
        f"{what} holds {value!r:.80}, which cannot be saved as JSON. "
        "Use finite numbers, strings, lists, and dicts with string keys."
    )


def data_parallel_ranks(rank: int | None, world_size: int | None, owner: str) -> tuple[int, int]:
    """The rank and the world size. They may be left out only by a process that runs alone."""
    only_one_given = (rank is None) != (world_size is None)
    alone = not rank and world_size in (None, 1)
    if only_one_given and not alone:
        raise FeedlineError(f"{owner} needs both rank and world_size, or neither.")
    if world_size is None and (launch := find_launch()) and launch.world_size > 1:
        raise FeedlineError(
            f"This is one of {launch.world_size} launched processes, and {owner} cannot know which "
            "of them are data-parallel. Pass rank= and world_size= (0 and 1 for whole batches)."
        )
    world_size = check_int(1 if world_size is None else world_size, "world_size", 1)
    rank = check_int(0 if rank is None else rank, "rank", 0, world_size - 1)
    return rank, world_size


def check_divides(batch_size: int, world_size: int, step: int = 0) -> None:
    """`step` is the first one of this size."""
    if extra := batch_size % world_size:
        sizes = [size for size in (batch_size - extra, batch_size - extra + world_size) if size]
        when = f" from step {step:,} on" if step else ""
        raise FeedlineError(
            f"batch_size is {batch_size}{when}, for all ranks together, and {world_size} ranks "
            f"cannot share it evenly. Use {' or '.join(map(str, sizes))}."
        )
