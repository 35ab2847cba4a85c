"""The loss on each source's first validation samples, which are the same at every evaluation."""

import numpy as np

from feedline.loading.loader import Loader
from feedline.loading.opening import NoSamplesError
from feedline.ranks.world import World
from feedline.training.pipeline import Pipeline
from feedline.training.planning import TrainingPlan


def open_validation(plan: TrainingPlan, replica: int) -> Loader | None:
    """None if the recipe has no validation data or asks for none."""
    if not plan.train.validates:
        return None
    limit = plan.train.eval_steps * plan.batch_shape.batch_size
    try:
        return Loader(
            plan.recipe, rank=replica, world_size=plan.layout.replicas, split="valid", limit=limit
        )
    except NoSamplesError:
        return None


def validate(pipeline: Pipeline, loader: Loader, world: World) -> tuple[float, dict[str, float]]:
    """The mean loss of a target token over all sources, and in each. The same on every rank."""
    own_losses = np.zeros(len(loader.sources))
    own_tokens = np.zeros(len(loader.sources))
    for batch in loader:
        row_losses = pipeline.evaluate(batch).cpu().numpy()
        if pipeline.has_loss:
            np.add.at(own_losses, batch["source"], row_losses)
            np.add.at(own_tokens, batch["source"], np.count_nonzero(batch["loss_mask"], axis=1))
    losses = world.sum_numbers(*own_losses)
    tokens = world.sum_numbers(*own_tokens)
    by_source = {
        name: loss / count
        for name, loss, count in zip(loader.sources, losses, tokens, strict=True)
        if count
    }
    return sum(losses) / sum(tokens), by_source
