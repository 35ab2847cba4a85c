"""A recipe's mixer, which `rl`, `plan` and `trace` must all build in the same way."""

from collections.abc import Mapping

from feedline.mixing.arguments import mix_arguments
from feedline.mixing.mixer import Dataset, Mixer
from feedline.recipe.reading import Recipe
from feedline.recipe.rl import RlTable


def recipe_mixer(
    recipe: Recipe, table: RlTable, sources: Mapping[str, Dataset], *, run_code: bool
) -> Mixer:
    return Mixer(
        sources,
        table.prompts_per_step,
        seed=table.seed,
        rank=0,
        world_size=1,
        shuffle=table.shuffle,
        **mix_arguments(recipe, table, table.sources, run_code=run_code),
    )
