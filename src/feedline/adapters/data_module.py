"""`LoaderDataModule`: a recipe's [data] for Lightning."""

from typing import Any, Literal

from feedline.errors import FeedlineError, require_extra, warn

try:
    from lightning.pytorch import Callback, LightningDataModule, Trainer
except ImportError:
    require_extra("lightning", "LoaderDataModule")
    raise

from feedline.adapters.lightning_run import LightningRun
from feedline.adapters.updates import Updates
from feedline.adapters.validation import Validation
from feedline.loading.loader import stream_of
from feedline.loading.microbatches import BatchFormat, check_microbatch_size
from feedline.loading.opening import NoSamplesError
from feedline.mixing.checks import check_int
from feedline.runs.files import RecipeSource, open_recipe


class LoaderDataModule(LightningDataModule):
    """One step of the recipe is one update: this sets the Trainer's `accumulate_grad_batches`.

    Let `training_step` and `validation_step` return `self.model(**batch).loss`.

    Args:
        recipe: a TOML file, a run's folder, or a mapping of the same shape.
        microbatch_size: the rows of one `training_step`. By default, a rank's rows of a step over
            `accumulate_grad_batches`.
        format, flatten: as for `Loader.as_torch`.
        valid_limit: validate on only this many samples of each source.
    """

    def __init__(
        self,
        recipe: RecipeSource,
        microbatch_size: int | None = None,
        *,
        format: Literal["feedline", "transformers"] = "transformers",
        flatten: bool = False,
        valid_limit: int | None = None,
    ) -> None:
        super().__init__()
        self._recipe = open_recipe(recipe)
        self._microbatch_size = microbatch_size
        self._format = BatchFormat(format, flatten)
        self._valid_limit = valid_limit
        self._run: LightningRun | None = None

    def setup(self, stage: str) -> None:
        if self._run is not None and self._run.trainer is self.trainer:
            return
        trainer = self.trainer
        if trainer is None:
            raise FeedlineError(
                "A LoaderDataModule learns its rank from a Trainer. Pass it to trainer.fit."
            )
        ranks = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
        common = self._recipe, ranks.get("rank", 0), ranks.get("num_replicas", 1), self._format
        size = self._microbatch_size
        if size is not None:
            size = check_int(size, "microbatch_size", 1)
        updates = Updates(*common, size, 1 if size else trainer.accumulate_grad_batches)
        if size is not None:
            check_microbatch_size(size, stream_of(updates.loader))
        _set_accumulation(trainer, updates.microbatches)
        try:
            validation = Validation(*common, updates.microbatch_rows, self._valid_limit)
        except NoSamplesError:
            validation = None
        self._run = LightningRun(trainer, updates, validation)
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        # First, so that a checkpoint finds the step consumed and the policy fed.
        others = [callback for callback in callbacks if not isinstance(callback, LightningRun)]
        callbacks[:] = [self._run, *others]

    def train_dataloader(self) -> Any:
        return self._started_run().microbatches()

    def val_dataloader(self) -> Any:
        return self._started_run().validation or []

    def state_dict(self) -> dict[str, Any]:
        run = self._started_run()
        return {"loader": run.updates.loader.state_dict(), "validated_at": run.validated_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint may come from other ranks, weights, sources and another batch size."""
        run = self._started_run()
        if run.trainer.evaluating or run.trainer.predicting:
            return  # those need only the weights, and may have any other data
        run.updates.load(state_dict["loader"])
        run.validated_at = state_dict["validated_at"]
        run.was_restored = True

    def teardown(self, stage: str) -> None:
        self._started_run().updates.loader.close()

    def _started_run(self) -> LightningRun:
        self.setup("fit")
        assert self._run is not None
        return self._run


def _set_accumulation(trainer: Trainer, microbatches: int) -> None:
    if trainer.accumulate_grad_batches not in (1, microbatches):
        warn(
            f"accumulate_grad_batches is {trainer.accumulate_grad_batches}, but the recipe's "
            f"batch_size decides what an update holds. It takes {microbatches} here."
        )
    if microbatches > 1 and not trainer.lightning_module.automatic_optimization:
        raise FeedlineError(
            "Under manual optimization Lightning accumulates nothing, so a step would be "
            f"{microbatches} updates. Leave out microbatch_size, and split the batch yourself."
        )
    trainer.accumulate_grad_batches = microbatches
