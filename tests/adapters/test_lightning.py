import contextlib
import json

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, OnExceptionCheckpoint
from support import adapters
from torch.utils.data import DataLoader

from feedline import FeedlineError, Loader, LoaderDataModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


def new_trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **quiet | options)


def fit(recipe, folder, microbatch_size=4, resume=None, **options):
    module = adapters.new_lightning_module()
    data = LoaderDataModule(recipe, microbatch_size, valid_limit=2)
    new_trainer(folder, **options).fit(module, data, ckpt_path=resume)
    return module


def state_in(folder):
    return json.loads((folder / "data_state.json").read_text())


def test_the_defaults_train_to_the_end_of_the_data_and_validate_each_source(make_recipe, tmp_path):
    ramp = [{"step": 2, "batch_size": 16}]
    recipe = make_recipe({"up": {"max_epochs": 1}, "down": {}}, skip_steps=[[1, 2]], schedule=ramp)
    module = adapters.new_lightning_module()
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path)
    trainer.fit(module, LoaderDataModule(recipe, microbatch_size=4))

    batches = list(Loader(recipe))
    assert trainer.global_step == len(batches) > 3
    served = [sample for _, _, samples in module.served for sample in samples]
    assert served == [sample for batch in batches for sample in batch["sample"]]
    valid = Loader(recipe, split="valid")
    overall, by_source = adapters.losses_by_source(module.model, valid.sources, valid)
    expected = {"valid_loss": overall} | {f"valid_loss/{n}": v for n, v in by_source.items()}
    assert {key: float(trainer.callback_metrics[key]) for key in expected} == pytest.approx(
        expected
    )
    assert state_in(tmp_path / "lightning_logs/version_0")["step"] == len(batches) + 1


class FailWithinAStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 4:
            raise InterruptedError


@pytest.mark.parametrize(
    "saved", ["before validation", "after validation", "at the end", "within a step"]
)
def test_under_a_policy_any_checkpoint_resumes_to_the_unbroken_run(make_recipe, tmp_path, saved):
    recipe = make_recipe(policy=make_recipe.policy)
    unbroken = fit(recipe, tmp_path / "unbroken", max_steps=5, val_check_interval=4)
    assert set(state_in(tmp_path / "unbroken")["policy"]["state"]["seen"]) == {"up", "down"}

    run = tmp_path / "run"
    callbacks = {
        "before validation": [ModelCheckpoint(run, every_n_train_steps=2)],
        "after validation": [ModelCheckpoint(run, "{step}", save_top_k=-1)],
        "at the end": [ModelCheckpoint(run, save_on_train_epoch_end=True)],
        "within a step": [OnExceptionCheckpoint(run), FailWithinAStep()],
    }[saved]
    with contextlib.suppress(InterruptedError):
        fit(recipe, run, max_steps=3, val_check_interval=4, callbacks=callbacks)
    checkpoint = min(run.glob("*.ckpt"))
    resumed = fit(recipe, run, resume=checkpoint, max_steps=5, val_check_interval=4)

    first_step = 3 if saved == "at the end" else 2
    assert resumed.served == unbroken.served[2 * first_step :]
    assert state_in(run) == state_in(tmp_path / "unbroken")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


def test_a_scheduler_learns_the_runs_length_and_resumes_with_other_microbatches(
    make_recipe, tmp_path
):
    recipe = make_recipe({"up": {"max_epochs": 1.5}})
    lengths = []

    def scheduled(microbatch_size, resume=None, interval="step", **options):
        module = adapters.new_lightning_module()

        def configure_optimizers():
            lengths.append(module.trainer.estimated_stepping_batches)
            optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, lengths[-1])
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

        module.configure_optimizers = configure_optimizers
        data = LoaderDataModule(recipe, microbatch_size, valid_limit=2)
        new_trainer(tmp_path, **options).fit(module, data, ckpt_path=resume)
        return module

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    unbroken = scheduled(4, callbacks=[saving])
    resumed = scheduled(2, resume=tmp_path / "step=3.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())
    assert lengths == [len(list(Loader(recipe)))] * 2
    with pytest.warns(match="the rate would never change"):
        scheduled(4, interval="epoch", max_steps=1)


def test_the_last_checkpoint_is_found_as_the_manual_shows(make_recipe, tmp_path):
    for steps in (2, 3):
        saving = ModelCheckpoint(tmp_path / "run", every_n_train_steps=2, save_last=True)
        module = fit(make_recipe(), tmp_path, 8, "last", max_steps=steps, callbacks=[saving])
    assert [step for step, _, _ in module.served] == [2]


def test_a_checkpoint_of_a_run_validated_by_time_validates_on_other_data(make_recipe, tmp_path):
    module = fit(make_recipe(), tmp_path, max_steps=1, val_check_interval={"hours": 1})
    module.trainer.save_checkpoint(tmp_path / "saved.ckpt")
    longer = make_recipe(seq_length=20)
    [metrics] = new_trainer(tmp_path).validate(
        adapters.new_lightning_module(), LoaderDataModule(longer), tmp_path / "saved.ckpt"
    )
    valid = Loader(longer, split="valid")
    overall, _ = adapters.losses_by_source(module.model, valid.sources, valid)
    assert metrics["valid_loss"] == pytest.approx(overall)


def test_a_policy_that_runs_out_of_data_ends_the_run(make_recipe, tmp_path):
    recipe = make_recipe({"up": {"max_epochs": 1}, "down": {}}, policy=make_recipe.policy)
    with pytest.warns(match="policy gets no feedback"):
        module = fit(recipe, tmp_path, None, accumulate_grad_batches=4)
    assert len(module.served) == 4 * len(list(Loader(recipe)))
    assert module.trainer.current_epoch == 1


def test_half_precision_leaves_the_token_count_exact(make_recipe, tmp_path):
    recipe = make_recipe(seq_length=50, batch_size=36)
    divisors = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            divisors.append(batch["num_items_in_batch"].item())

    module = fit(recipe, tmp_path, 12, max_steps=1, precision="bf16-true", callbacks=[Watch()])
    assert divisors == pytest.approx([Loader(recipe).batch(0)["loss_mask"].sum() / 3] * 3)
    assert "valid_loss/up" in module.trainer.callback_metrics


def test_what_lightning_would_get_wrong_is_refused_or_warned_of(make_recipe, tmp_path):
    recipe = make_recipe()
    with pytest.raises(FeedlineError, match="microbatch_size 3 does not divide"):
        fit(recipe, tmp_path, 3)
    with pytest.warns(match="nothing ends it"), pytest.raises(InterruptedError):
        fit(recipe, tmp_path, max_epochs=1, callbacks=[FailWithinAStep()])
    for limit in (1, 3, 0.5):
        with pytest.raises(FeedlineError, match="limit_train_batches"):
            fit(recipe, tmp_path, limit_train_batches=limit)
    module = adapters.new_lightning_module()
    with pytest.raises(FeedlineError, match="LoaderDataModule"):
        new_trainer(tmp_path, max_steps=1).fit(module, Loader(recipe).as_torch("transformers"))
    module.training_step = lambda batch: module.model(batch["tokens"]).logits.sum()
    with pytest.warns(match="LoaderDataModule"):
        plain = DataLoader(Loader(recipe).as_torch(), batch_size=None)
        new_trainer(tmp_path, max_steps=1).fit(module, plain)
    with pytest.raises(FeedlineError, match="no state of this DataModule"):
        fit(recipe, tmp_path, resume=next(tmp_path.glob("checkpoints/*")), max_steps=2)
