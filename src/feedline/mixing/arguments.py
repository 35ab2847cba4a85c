"""From a recipe's mixing keys to the keyword arguments of `Mixer` and `check_rules`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from feedline.errors import FeedlineError, suggestion
from feedline.mixing.context import Policy, PolicyContext
from feedline.mixing.policies import (
    ProportionalPolicy,
    RewardPolicy,
    SchedulePolicy,
    TemperaturePolicy,
)
from feedline.recipe.mix import MixKeys, SourceKeys, load_function
from feedline.recipe.reading import Recipe

_SHIPPED: dict[str, Callable[..., Policy]] = {
    "proportional": ProportionalPolicy,
    "temperature": TemperaturePolicy,
    "reward": RewardPolicy,
}


def mix_arguments(
    recipe: Recipe, keys: MixKeys, sources: Mapping[str, SourceKeys], *, run_code: bool = True
) -> dict[str, Any]:
    """Without `run_code` a policy of the user's is not imported, and cannot draw new steps.

    That is for `plan` and `trace`, which must be safe to use on someone else's run.
    """

    def given(key: str) -> dict[str, Any]:
        values = {name: getattr(source, key) for name, source in sources.items()}
        return {name: value for name, value in values.items() if value is not None}

    return {
        "weights": given("weight") or None,
        "quotas": given("quota") or None,
        "policy": _policy(recipe, keys, run_code),
        "max_epochs": given("max_epochs"),
        "when_exhausted": keys.when_exhausted,
    }


def _policy(recipe: Recipe, keys: MixKeys, run_code: bool) -> Policy | None:
    name = keys.policy
    options = keys.policy_options
    if len({entry.step for entry in keys.schedule}) < len(keys.schedule):
        raise FeedlineError(f"{recipe.name}: the schedule has two entries for one step.")
    steps = {entry.step: entry.weights for entry in keys.schedule if entry.weights is not None}
    if name is None:
        if options:
            raise FeedlineError(f"{recipe.name}: policy_options is given, but no policy.")
        return SchedulePolicy(steps) if steps else None
    if steps:
        raise FeedlineError(
            f"{recipe.name}: give a schedule or a policy, not both. "
            "Beside a policy, a schedule may set only batch_size."
        )
    if name in _SHIPPED:
        _check_call(recipe, name, _SHIPPED[name], (), options)
        return _SHIPPED[name](**options)
    if ":" not in name:
        raise FeedlineError(
            f'{recipe.name}: there is no policy "{name}". {suggestion(name, _SHIPPED)} '
            'Name one of your own as "file.py:function" or "module:function".'
        )
    if not run_code:
        return _not_loaded
    function = load_function(recipe, name, "policy")
    _check_call(recipe, name, function, (None,), options)
    return functools.partial(function, **options) if options else function


def _check_call(
    recipe: Recipe,
    name: str,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: Mapping[str, Any],
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        raise FeedlineError(
            f'{recipe.name}: the policy "{name}" cannot be called with these policy_options: '
            f"{error}. Its parameters are: {', '.join(signature.parameters) or 'none'}."
        ) from None


def _not_loaded(context: PolicyContext) -> Mapping[str, int]:
    raise FeedlineError("This run was opened to be looked at, and its policy was not loaded.")
