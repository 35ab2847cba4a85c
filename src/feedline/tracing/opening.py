"""A recipe or a run, opened to be looked at. None of the user's code runs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.loading.batches import TrainBatches
from feedline.loading.sources import Data, open_data
from feedline.mixing.mix import Mix
from feedline.mixing.state import check_same_source, parse_state
from feedline.recipe.data import DataSource
from feedline.recipe.reading import Recipe
from feedline.runs.files import STATE_FILE, open_recipe, read_run
from feedline.storage.versioned import read_json

Note = Callable[[str], None]  # takes a remark for the user that is no part of the result


@dataclass(frozen=True)
class Opened:
    recipe: Recipe
    data: Data
    mix: Mix

    def usual_steps(self) -> int:
        """The recipe's steps, else those of the state, else as many as the samples would fill."""
        steps = _train_key(self.recipe, "steps")
        if isinstance(steps, int) and steps > 0:
            return steps
        return self.mix.step or -(-sum(self.data.samples.sizes) // self.mix.rules.batch_size)

    def find_source(self, name: str, note: Note) -> tuple[Data, int] | None:
        """A source's data and its number there. A dropped one is sought where it last was."""
        if name in self.data.sources:
            return self.data, int(self.mix.places[self.mix.names.index(name)])
        saved = self.mix.sources[name]
        try:
            location = msgspec.convert(saved.location, DataSource)
            data = open_data(self.recipe, "train", {name: location})
            check_same_source(name, saved, data.identities()[name])
        except (FeedlineError, msgspec.ValidationError) as error:
            note(
                f'"{name}" has left the recipe and cannot be read where it was, so its documents '
                f"are left out. To see them, list it again with weight 0. ({error})"
            )
            return None
        return data, 0


def open_for_looking(source: str, state: str | None, note: Note) -> Opened:
    """`state` is a file; a run's folder brings its own."""
    recipe = open_recipe(source)
    data = open_data(recipe, "train")
    mix = TrainBatches(data).new_mix(recipe, run_code=False)
    if state is None and read_run(folder := storage.as_path(source)):
        state = storage.join(folder, STATE_FILE)
    if state is not None:
        mix.load(parse_state(read_json(storage.as_path(state)), state))
    elif folder := _started_run(recipe):
        note(f"This takes the recipe to hold from step 0. For the run as it went, give {folder}.")
    return Opened(recipe, data, mix)


def _started_run(recipe: Recipe) -> str:
    """The recipe's output_dir if a run is there, and else ""."""
    output = _train_key(recipe, "output_dir")
    with contextlib.suppress(FeedlineError):  # it serves only a remark
        if isinstance(output, str) and read_run(folder := recipe.resolve(output)):
            return folder
    return ""


def _train_key(recipe: Recipe, key: str) -> object:
    train = recipe.tables.get("train")
    return train.get(key) if isinstance(train, dict) else None
