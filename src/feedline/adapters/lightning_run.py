"""One Lightning Trainer's run over a recipe: the callback that a `LoaderDataModule` adds to it.

The whole run is one of Lightning's epochs. Its microbatches have a length, because Lightning would
otherwise fetch one ahead, before a policy has had its feedback.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from feedline.adapters.updates import MOST_STEPS, Updates
from feedline.adapters.validation import Validation
from feedline.errors import FeedlineError, warn
from feedline.loading.microbatches import Microbatch, restore_copy


class LightningRun(Callback):
    def __init__(self, trainer: Trainer, updates: Updates, validation: Validation | None) -> None:
        self.trainer: Any = trainer  # many of its options are attributes that it does not declare
        self.updates = updates
        self.validation = validation
        self.validated_at = 0  # the last global step at which the policy was fed
        self.was_restored = False
        self._resumed_step: int | None = None  # a checkpoint's global step, until training begins
        self._folder: str | None = None  # only on rank 0, once training has begun

    def microbatches(self) -> "_Microbatches":
        trainer = self.trainer
        if trainer.ckpt_path and not self.was_restored:
            raise FeedlineError(
                f"{trainer.ckpt_path} has no state of this DataModule, so the data cannot go on "
                "where it was. To start a new run from its weights, use load_from_checkpoint."
            )
        limit = trainer.limit_train_batches  # the int 1 is one batch, and the float 1.0 is all
        if (isinstance(limit, int) or limit != 1.0) and not trainer.fast_dev_run:
            raise FeedlineError(
                "limit_train_batches would end epochs in the middle of the recipe's steps. Use "
                "max_steps, and val_check_interval to validate on the way."
            )
        # `estimated_stepping_batches` calls this before Lightning has restored its global step.
        first_step = trainer.global_step if self._resumed_step is None else self._resumed_step
        left = self.updates.updates_left()
        last_step = MOST_STEPS if left is None else first_step + left
        if trainer.max_steps >= 0:
            last_step = min(last_step, trainer.max_steps)
        elif left is not None:
            # Otherwise `estimated_stepping_batches` would count on 1,000 epochs of this length.
            trainer.fit_loop.epoch_loop.max_steps = last_step
        elif trainer.max_epochs != -1 and not self.updates.has_max_epochs:
            warn(
                "The whole run is one of Lightning's epochs, and nothing ends it. Set max_steps, "
                "or give a source max_epochs in the recipe."
            )
        self._recount_microbatches(first_step)
        return _Microbatches(self, last_step)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        self._resumed_step = checkpoint["global_step"]
        self._recount_microbatches(checkpoint["global_step"])
        # Lightning restores its loops later, and must not bring the old count back.
        progress = trainer.fit_loop.epoch_loop.batch_progress
        checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"] = progress.state_dict()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resumed_step = None
        _warn_of_schedulers_by_epoch(trainer, pl_module)
        interval = self._validation_interval
        if self.validation is not None and isinstance(interval, float) and interval == 1:
            self.updates.warn_of_no_feedback("set val_check_interval")
        folder = trainer.log_dir  # every rank must ask
        if folder is not None and trainer.is_global_zero and not self.trainer.fast_dev_run:
            self.updates.start_run(folder)
            self._folder = folder
        is_owed = self.validated_at < trainer.global_step and self._is_validation_due()
        if is_owed and self.updates.has_policy and trainer.enable_validation:
            # Lightning saves a step before it validates it, and a resume leaves the validation out.
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(batch, Microbatch):
            restore_copy(batch, self.updates.latest)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(batch, Microbatch) and self.validation is not None:
            restore_copy(batch, self.validation.latest)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % self.updates.microbatches:
            return
        self.updates.finish_update()
        if trainer.is_last_batch:
            trainer.should_stop = True  # or Lightning would begin another epoch
        log_every = self.trainer.log_every_n_steps
        if log_every and trainer.global_step % log_every == 0:
            pl_module.log_dict(self.updates.epochs(), batch_size=1)
            self._publish()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is None and self.updates.has_policy:
            raise FeedlineError(
                "The recipe's policy is fed each source's validation loss. Let validation_step "
                "return the batch's mean loss."
            )
        if loss is not None and self.validation is not None:
            self.validation.add(loss)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.validation is None or trainer.sanity_checking:
            return
        overall, by_source = self.validation.losses.means()
        if not by_source:
            return
        named = {f"valid_loss/{name}": loss for name, loss in by_source.items()}
        pl_module.log_dict({"valid_loss": overall} | named)
        # No feedback from the extra one at the end, or an extended run would take other data.
        is_extra = trainer.should_stop and not self._is_validation_due()
        if trainer.state.fn == "fit" and not is_extra:
            self.updates.feed_policy(by_source)
            self.validated_at = trainer.global_step

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._publish()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish()

    def _publish(self) -> None:
        if self._folder is not None:
            self.updates.publish(self._folder)

    @property
    def _validation_interval(self) -> int | float | None:
        """Microbatches, or a share of the whole run. None where it is a time."""
        return getattr(self.trainer, "val_check_interval", None)

    def _is_validation_due(self) -> bool:
        interval = self._validation_interval
        done = self.trainer.global_step * self.updates.microbatches
        return isinstance(interval, int) and done % interval == 0

    def _recount_microbatches(self, global_step: int) -> None:
        """Lightning updates whenever its count of microbatches is a multiple of those in a step.

        A checkpoint may have counted with other ranks, or stopped in the middle of a step.
        """
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        done = global_step * self.updates.microbatches
        for counts in (progress.current, progress.total):
            counts.ready = counts.started = counts.processed = counts.completed = done
        progress.is_last_batch = False


def _warn_of_schedulers_by_epoch(trainer: Trainer, module: LightningModule) -> None:
    intervals = [config.interval for config in trainer.lr_scheduler_configs]
    if module.automatic_optimization and "epoch" in intervals:
        warn(
            "Lightning steps this learning-rate scheduler once an epoch, and the whole run is one "
            'epoch, so the rate would never change. Give the scheduler "interval": "step" in '
            "configure_optimizers."
        )


class _Microbatches:
    """Being no DataLoader, this is given no sampler."""

    def __init__(self, run: LightningRun, last_step: int) -> None:
        self._run = run
        self._length = last_step * run.updates.microbatches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Microbatch]:
        yield from self._run.updates
        self._run.trainer.should_stop = True  # max_epochs has ended a run under a policy

    def state_dict(self) -> dict[str, Any]:
        """The DataModule keeps the state. Without these two, Lightning warns that nothing does."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
