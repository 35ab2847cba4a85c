"""From a mix's positions to samples, and from samples to a batch.

Training mixes the sources. A validation or test pass is a mix too, of one unshuffled source that
stands for all samples end to end, so both have the same steps, ranks, state and read-ahead.
"""

from typing import Any

import numpy as np

from feedline.errors import FeedlineError
from feedline.loading.opening import OpenSplit
from feedline.loading.step_rows import StepRows
from feedline.mixing.arguments import mix_arguments
from feedline.mixing.mix import Mix
from feedline.mixing.row_plans import RowPlan
from feedline.mixing.rules import check_rules
from feedline.mixing.state import SourceIdentity
from feedline.order.hashing import derive_key
from feedline.recipe.reading import Recipe

Batch = dict[str, Any]

_ZERO_IN_PADDING = {"loss_mask", "source", "input_cut", "target_cut"}


class BatchBuilder:
    """For training: the sources in the recipe's mix."""

    pass_samples: int | None = None  # training has no passes

    def __init__(self, split: OpenSplit) -> None:
        self.split = split

    def new_mix(self, recipe: Recipe, *, run_code: bool = True) -> Mix:
        """Without `run_code`, a policy of the user's is not imported."""
        table = self.split.table
        sources = self.split.identities()
        sizes = {name: source.size for name, source in sources.items()}
        arguments = mix_arguments(recipe, table, self.split.sources, run_code=run_code)
        try:
            rules = check_rules(
                sizes,
                table.batch_size,
                skip_steps=table.skip_steps,
                ramp=table.ramp,
                restart_on_new_length=table.on_new_length == "restart",
                **arguments,
            )
        except FeedlineError as error:
            raise FeedlineError(f"{recipe.name}: {error}") from None
        return Mix(sources, self.split.settings(), rules)

    def rows(self, mix: Mix, plan: RowPlan, step: int) -> StepRows:
        if (seq_length := mix.span_at(step).seq_length) != self.split.table.seq_length:
            raise FeedlineError(
                f"Step {step:,} was served with seq_length {seq_length}. To read it, use a Loader "
                "with the recipe of that time, or `feedline trace`."
            )
        index = step - plan.first_step
        source = mix.places[plan.source[index]]
        if len(mix.names) > len(mix.present) and (source < 0).any():
            dropped = mix.names[plan.source[index][source.argmin()]]
            raise FeedlineError(
                f'Step {step:,} drew from "{dropped}", which the recipe no longer has. '
                "Bring it back, with weight 0, to read that step."
            )
        # Copies, since the user may change a batch and the plan may serve this step again.
        epoch = plan.epoch[index].copy()
        sample = plan.sample[index].copy()
        return StepRows(step, source, epoch, sample, len(source))

    def build(self, rows: StepRows, samples: Any) -> Batch:
        return {
            "step": rows.step,
            **self.split.objective.arrays(samples, rows),
            "source": rows.source,
            "epoch": rows.epoch,
            "sample": rows.sample,
        }


class PassBuilder(BatchBuilder):
    """Each sample once. Padding rows repeat the last sample's tokens, under a zero mask."""

    pass_samples: int

    def __init__(self, split: OpenSplit, limit: int | None, only: str | None = None) -> None:
        """With `only`, the pass has no samples of any other source."""
        super().__init__(split)
        self.limit = limit
        self.sizes = [
            min(size, limit or size) if only in (None, name) else 0
            for name, size in zip(split.sources, split.samples.sizes, strict=True)
        ]
        self._bounds = np.cumsum([0, *self.sizes])
        self.pass_samples = sum(self.sizes)

    def new_mix(self, recipe: Recipe, *, run_code: bool = True) -> Mix:
        name = self.split.name
        batch_size = self.split.table.batch_size
        padded_samples = self.pass_samples + -self.pass_samples % batch_size
        fingerprints = [source.fingerprint or "" for source in self.split.identities().values()]
        fingerprint = derive_key(*self.split.sources, *self.sizes, *fingerprints)
        settings = self.split.settings() | {
            "kind": f"Loader of the {name} split",
            "shuffle": "none",
            "batch_size": batch_size,
        }
        rules = check_rules({name: padded_samples}, batch_size, max_epochs=1)
        return Mix({name: SourceIdentity(padded_samples, f"{fingerprint:016x}")}, settings, rules)

    def rows(self, mix: Mix, plan: RowPlan, step: int) -> StepRows:
        places = plan.sample[step - plan.first_step]  # among all samples, end to end
        real_rows = int((places < self.pass_samples).sum())
        places = np.minimum(places, self.pass_samples - 1)
        source = self._bounds.searchsorted(places, "right") - 1
        sample = places - self._bounds[source]
        return StepRows(step, source, np.zeros_like(sample), sample, real_rows)

    def build(self, rows: StepRows, samples: Any) -> Batch:
        batch = super().build(rows, samples)
        for key in batch.keys() & _ZERO_IN_PADDING:
            batch[key][rows.real_rows :] = 0
        batch["sample"][rows.real_rows :] = -1
        return batch
