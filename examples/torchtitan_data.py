"""A recipe's [data] as the dataloader of torchtitan 0.3. In your config_registry.py:

    def llama3_on_a_recipe():
        return with_recipe(llama3_8b(), "recipe.toml")

torchtitan divides the loss by the step's loss tokens itself, and its checkpoints keep the state.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from torchtitan.components.dataloader import BaseDataLoader

import feedline


class RecipeDataLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """`dataset_path` is the recipe."""

    def __init__(self, config, *, dp_rank, dp_world_size, local_batch_size, **_):
        loader = feedline.Loader(config.dataset_path, rank=dp_rank, world_size=dp_world_size)
        self.batches = loader.as_torch(format="transformers", microbatch_size=local_batch_size)

    def __iter__(self):
        for batch in self.batches:
            inputs = {"input": batch["input_ids"], "positions": batch["position_ids"]}
            yield inputs, batch["shift_labels"]

    def state_dict(self):
        return self.batches.state_dict()

    def load_state_dict(self, state):
        self.batches.load_state_dict(state)


def with_recipe(config, recipe):
    """Make each step of the recipe one of torchtitan's updates."""
    data = tomllib.loads(Path(recipe).read_text())["data"]
    if any("batch_size" in entry for entry in data.get("schedule", [])):
        raise ValueError(f"torchtitan has one batch size for a run, and {recipe} schedules others.")
    config.training.global_batch_size = data["batch_size"]
    config.training.seq_len = data["seq_length"]
    config.dataloader = RecipeDataLoader.Config(dataset_path=str(recipe))
    return config
