"""A recipe or a run's folder, opened for `plan` and `trace`. None of the user's code runs."""

import contextlib
from collections.abc import Iterable

from feedline import storage
from feedline.errors import FeedlineError
from feedline.mixing.state import parse_state
from feedline.recipe.reading import Recipe
from feedline.reporting import Reporter
from feedline.runs.files import STATE_FILE, open_recipe, read_run
from feedline.storage.versioned import read_json
from feedline.tracing.loader_runs import LoaderRun
from feedline.tracing.protocol import TracedRun


def open_for_tracing(
    source: str, state_file: str | None, reporter: Reporter, settings: Iterable[str] = ()
) -> TracedRun:
    """A run's folder brings its own state. Without any, the recipe is taken to hold from step 0."""
    recipe = open_recipe(source, settings)
    path = storage.as_path(source)
    stored = read_run(path)
    is_rl = stored.kind == "rl" if stored else "rl" in recipe.tables and "data" not in recipe.tables
    run: TracedRun
    if is_rl:
        from feedline.tracing.rl_runs import RlRun  # imports the readers of records

        run = RlRun(recipe, path if stored else None)
    else:
        run = LoaderRun(recipe)
    if state_file is None and stored:
        state_file = storage.join(path, STATE_FILE)
    if state_file is not None:
        run.load(parse_state(read_json(storage.as_path(state_file)), state_file))
    elif folder := _started_run(recipe, "rl" if is_rl else "train"):
        reporter.say(
            f"This takes the recipe to hold from step 0. For the run as it went, give {folder}."
        )
    return run


def _started_run(recipe: Recipe, table: str) -> str | None:
    """The table's output_dir, if a run is there."""
    output_dir = recipe.unchecked(table, "output_dir")
    if isinstance(output_dir, str):
        folder = recipe.resolve(output_dir)
        with contextlib.suppress(FeedlineError):  # the answer serves only a remark
            return folder if read_run(folder) else None
    return None
