"""Opening a recipe, and the two files that let a run's folder stand in for one.

`run.json` holds the recipe as it last ran. `data_state.json` holds the latest state of the run's
`Loader` or `Mixer`, whose history is what `plan` and `trace` need to follow changes mid-run.
"""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.recipe.reading import MAX_RECIPE_BYTES, Recipe, mapping_recipe, parse_recipe
from feedline.storage.versioned import read_versioned, write_json

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe
RunKind = Literal["train", "rl"]  # the command, and the recipe's table that has its output_dir
AdapterKind = Literal["adapter"]  # someone else's trainer, whose checkpoints are its own

RUN_FILE = "run.json"
STATE_FILE = "data_state.json"
METRICS_FILE = "metrics.jsonl"
_VERSION = 1


class RunFile(msgspec.Struct, frozen=True):
    """The content of `run.json`."""

    version: int
    kind: RunKind | AdapterKind
    folder: str  # the recipe's, where its relative paths start
    tables: dict[str, Any]

    @property
    def description(self) -> str:
        if self.kind == "adapter":
            return "a run of LoaderTrainer or LoaderDataModule"
        return f"a run of `feedline {self.kind}`"


def open_recipe(source: RecipeSource, settings: Iterable[str] = ()) -> Recipe:
    """The recipe in a TOML file, a mapping or a run's folder, with `--set` settings applied."""
    if isinstance(source, Recipe):
        recipe = source
    elif isinstance(source, Mapping):
        recipe = mapping_recipe(source)
    else:
        recipe = _read_recipe(storage.as_path(source))
    return recipe.overridden(settings)


def open_recipe_to_run(source: str, kind: RunKind, settings: Iterable[str] = ()) -> Recipe:
    """As `open_recipe`, but a run's folder also becomes the recipe's `output_dir`.

    A folder that was copied or moved still records the place that it came from, and training must
    not go on there.
    """
    path = storage.absolute(storage.as_path(source))
    if read_run(path):
        quoted_path = json.dumps(path, ensure_ascii=False)
        settings = [f"{kind}.output_dir={quoted_path}", *settings]
    return open_recipe(source, settings)


def _read_recipe(path: str) -> Recipe:
    if run := read_run(path):
        return Recipe(storage.join(path, RUN_FILE), run.folder, run.tables)
    if storage.is_folder(path):
        raise FeedlineError(f"{path} is neither a recipe nor a run's folder (no {RUN_FILE}).")
    content = storage.read_bytes(path, limit=MAX_RECIPE_BYTES)
    return parse_recipe(content, path, storage.parent(storage.absolute(path)))


def read_run(folder: str) -> RunFile | None:
    """None where `folder` is not a run's folder."""
    path = storage.join(folder, RUN_FILE)
    if folder.endswith(".toml") or not storage.exists(path):
        return None
    return read_versioned(path, RunFile, _VERSION)


def write_run(folder: str, kind: RunKind | AdapterKind, recipe: Recipe) -> None:
    content = RunFile(_VERSION, kind, recipe.folder, recipe.tables)
    write_json(storage.join(folder, RUN_FILE), content)


def write_data_state(folder: str, state: Mapping[str, Any]) -> None:
    write_json(storage.join(folder, STATE_FILE), state)
