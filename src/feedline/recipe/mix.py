"""The keys that [data] and [rl] share, and users' functions as a recipe names them."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any, Literal

import msgspec

from feedline.errors import FeedlineError, suggestion
from feedline.recipe.reading import Recipe, Table

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


class ScheduleEntry(Table, frozen=True, kw_only=True):
    step: Count
    weights: dict[str, int | float] | None = None
    batch_size: Positive | None = None

    def __post_init__(self) -> None:
        if self.weights is None and self.batch_size is None:
            raise ValueError("give weights, batch_size or both")


class SourceKeys(Table, frozen=True, kw_only=True):
    weight: int | float | None = None
    quota: Count | None = None
    max_epochs: Positive | Annotated[float, msgspec.Meta(gt=0)] | None = None


class MixKeys(Table, frozen=True, kw_only=True):
    schedule: list[ScheduleEntry] = []  # noqa: RUF012 (msgspec copies it)
    policy: str | None = None
    policy_options: dict[str, Any] = {}  # noqa: RUF012
    when_exhausted: Literal["stop", "share"] = "stop"

    @property
    def ramp(self) -> dict[int, int]:
        """The batch sizes that the schedule sets, by their first step."""
        return {entry.step: entry.batch_size for entry in self.schedule if entry.batch_size}


def load_function(recipe: Recipe, name: str, key: str) -> Callable[..., Any]:
    """The function that `module:function` or `file.py:function` names. This runs its module."""
    place = f'{recipe.name}: {key} = "{name}"'
    home, _, attribute = name.rpartition(":")
    if not home or not attribute:
        raise FeedlineError(f'{place}: write it as "file.py:function" or "module:function".')
    try:
        if home.endswith(".py"):
            module = _run_file(recipe.resolve(home), place)
        else:
            module = importlib.import_module(home)
    except FeedlineError:
        raise
    except Exception as error:
        raise FeedlineError(
            f"{place}: importing {home} failed: {type(error).__name__}: {error}"
        ) from error
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        choices = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        raise FeedlineError(
            f'{place}: {home} has no function "{attribute}". {suggestion(attribute, choices)}'
        )
    return function


def _run_file(path: str, place: str) -> ModuleType:
    # Named by path and content, so that two functions of one file share its globals.
    if not os.path.isfile(path):
        raise FeedlineError(f"{place}: there is no local file {path}.")
    with open(path, "rb") as file:
        text = file.read()
    name = "_feedline_user_" + hashlib.sha256(os.fsencode(path) + text).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = path
        try:
            exec(compile(text, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
