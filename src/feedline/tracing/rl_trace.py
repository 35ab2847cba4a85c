"""Looking at an RL run, or at a recipe for one. It runs no policy and no reward of the user's.

A run's folder needs neither torch nor the model. A recipe needs the model's tokenizer, since that
decides which prompts are too long, and loads it as training would.
"""

import contextlib
from collections import defaultdict
from typing import Any

from feedline import storage
from feedline.corpus.rows import read_rows
from feedline.errors import FeedlineError, require_extra
from feedline.mixing.mixer import Mixer
from feedline.recipe.reading import Recipe
from feedline.recipe.rl import RlSource, RlTable
from feedline.rl.mix import recipe_mixer
from feedline.rl.model import PromptFormat, find_model
from feedline.rl.origins import Origins, read_origins
from feedline.rl.prompts import read_prompts
from feedline.rl.rows import BadRow, row_prompt
from feedline.runs.files import STATE_FILE, open_recipe, read_run
from feedline.storage.versioned import read_json
from feedline.tracing.trace import known_file

_VERSION = 1
_TEXT_CHARACTERS = 200


class _Opened:
    def __init__(self, source: str, state: str | None) -> None:
        recipe = open_recipe(source)
        self.table = table = recipe.table("rl", RlTable)
        is_run = read_run(path := storage.as_path(source)) is not None
        self.origins = read_origins(path) if is_run else _find_origins(recipe, table)
        if missing := table.sources.keys() - self.origins.keys():
            raise FeedlineError(
                f'{path} is damaged: it does not list the rows of "{min(missing)}".'
            )
        sizes = {name: range(self.origins[name].samples) for name in table.sources}
        self.mixer = recipe_mixer(recipe, table, sizes, run_code=False)
        if state or is_run:
            self.mixer.load_state_dict(read_json(state or storage.join(path, STATE_FILE)))


def open_mixer(source: str, state: str | None = None) -> tuple[Mixer, int]:
    """The mixer, whose items are sample numbers, and the recipe's steps."""
    opened = _Opened(source, state)
    return opened.mixer, opened.table.steps


def trace_step(source: str, step: int, state: str | None = None) -> dict[str, Any]:
    """`text` is the start of the prompt as its file holds it today; empty if that is gone."""
    opened = _Opened(source, state)
    rows: list[dict[str, Any]] = []
    wanted: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for draw in opened.mixer.batch(step):
        origins = opened.origins.get(draw.source)
        file, line = origins.place(draw.index) if origins else (None, None)
        if file and line and draw.source in opened.table.sources:
            wanted[draw.source, file].add(line)
        document = {"dataset": file, "document": draw.index, "file": file, "line": line}
        rows.append(
            {
                "source": draw.source,
                "epoch": draw.epoch,
                "sample": draw.index,
                "documents": [document],
            }
        )
    texts = {
        (name, file, line): text
        for (name, file), lines in wanted.items()
        for line, text in _texts(file, lines, opened.table.sources[name]).items()
    }
    for row in rows:
        document = row["documents"][0]
        row["text"] = texts.get((row["source"], document["file"], document["line"]), "")
    return {"version": _VERSION, "step": step, "rows": rows}


def steps_with(source: str, file: str, line: int, state: str | None = None) -> list[int]:
    """The steps that held a line: of those taken, or of all that a recipe plans."""
    opened = _Opened(source, state)
    file = known_file({lines.file for one in opened.origins.values() for lines in one.files}, file)
    mix, steps = opened.mixer._mix, opened.mixer.step
    if not state and not read_run(storage.as_path(source)):
        steps = opened.table.steps
        if mix.rules.policy is not None or not mix.reaches(steps - 1):
            mix.require(0)
            steps = mix.timeline.known_steps
    found: set[int] = set()
    for name, origins in opened.origins.items():
        if name in mix.names and (samples := origins.samples_at(file, line)):
            found.update(mix.steps_of(name, samples, steps))
    return sorted(found)


def _find_origins(recipe: Recipe, table: RlTable) -> dict[str, Origins]:
    require_extra("rl", "Measuring the prompts of an RL recipe")
    with contextlib.ExitStack() as resources:
        form = PromptFormat(find_model(recipe, table.model, resources), table)
        return {
            name: read_prompts(recipe, name, source, source.path, form).origins
            for name, source in table.sources.items()
        }


def _texts(file: str, lines: set[int], source: RlSource) -> dict[int, str]:
    texts, last = {}, max(lines)
    with contextlib.suppress(FeedlineError, BadRow):
        for line, row in read_rows(storage.as_path(file)):
            if line in lines:
                texts[line] = row_prompt(row, source)[-1]["content"][:_TEXT_CHARACTERS]
            if line >= last:
                break
    return texts
