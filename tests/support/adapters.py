"""A tiny Llama in each trainer, and the same training written by hand to compare it with."""

import contextlib
import functools
import json
import os
import signal
from itertools import product
from pathlib import Path

import pytest
import torch
from support.loopback import rank_environment, rendezvous
from support.scripts import run_example
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import feedline

VOCABULARY = 32
LR = 1e-2
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}</s>{% endgeneration %}"
    "{% else %}{{ message.content }}={% endif %}{% endfor %}"
)


def new_model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    return LlamaForCausalLM(config)


def row_losses(model, batch):
    """Each row's summed loss, with every document run by itself."""
    losses = []
    for row in range(len(batch["tokens"])):
        tokens = torch.tensor(batch["tokens"][row])
        starts = (batch["position_ids"][row] == 0).nonzero()[0]
        documents = tokens.tensor_split(starts[1:].tolist())
        logits = torch.cat([model(document[None]).logits[0] for document in documents])
        each = cross_entropy(logits, torch.tensor(batch["labels"][row]), reduction="none")
        losses.append(each @ torch.tensor(batch["loss_mask"][row]))
    return torch.stack(losses)


def mean_loss(model, batch):
    return row_losses(model, batch).sum() / batch["loss_mask"].sum()


@torch.no_grad()
def losses_by_source(model, sources, batches):
    sums = torch.zeros(2, len(sources))
    for batch in batches:
        source = torch.tensor(batch["source"])
        sums[0].index_add_(0, source, row_losses(model, batch))
        sums[1].index_add_(0, source, torch.tensor(batch["loss_mask"].sum(axis=1)))
    means = {name: float(sums[0, n] / sums[1, n]) for n, name in enumerate(sources) if sums[1, n]}
    return float(sums[0].sum() / sums[1].sum()), means


def gradient(parameters):
    whole = [getattr(p.grad, "full_tensor", lambda p=p: p.grad)() for p in parameters]
    return torch.cat([values.flatten() for values in whole])


def new_trainer(recipe, folder, model=None, valid_limit=None, **options):
    from transformers import TrainingArguments

    model = model or new_model()
    options = {"per_device_train_batch_size": 2, "logging_steps": 1} | options
    args = TrainingArguments(
        str(folder), lr_scheduler_type="constant", max_grad_norm=0, use_cpu=True, **options
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    return feedline.LoaderTrainer(
        model, args, recipe=recipe, valid_limit=valid_limit, optimizers=(optimizer, None)
    )


def new_lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()
            self.served = []

        def training_step(self, batch):
            self.served.append((batch.step, batch.source.tolist(), batch.sample.tolist()))
            return self.model(**batch).loss

        def validation_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=LR)

    return Module()


def train_watched(kind, recipe, folder, steps, killed_at):
    """One rank of a run that saves every third step. Each update adds a line to a rank's log."""
    folder = Path(folder)
    rank = int(os.environ.get("RANK", 0))
    seen = {"rows": [], "loss": 0.0, "tokens": 0, "microbatches": 0}
    updates = []
    forward = LlamaForCausalLM.forward

    def watched_forward(model, **inputs):
        outputs = forward(model, **inputs)
        if torch.is_grad_enabled():
            targets = inputs["shift_labels"]
            logits = outputs.logits.transpose(1, 2)
            seen["rows"] += inputs["input_ids"].tolist()
            seen["loss"] += cross_entropy(logits, targets, reduction="sum").item()
            seen["tokens"] += int((targets != -100).sum())
            seen["microbatches"] += 1
        return outputs

    def before_update(optimizer, *_):
        if not seen["rows"]:
            return  # a checkpointer's empty step, which only creates the optimizer's state
        if len(updates) == killed_at:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        updates.append(seen | {"gradient": gradient(parameters).tolist()})
        with open(folder / f"updates-{rank}", "a") as log:
            print(json.dumps(updates[-1]), file=log)
        seen.update(rows=[], loss=0.0, tokens=0, microbatches=0)

    LlamaForCausalLM.forward = functools.wraps(forward)(watched_forward)
    if kind == "lightning":
        _fit(recipe, folder / "run", steps, before_update)
        return
    register_optimizer_step_pre_hook(before_update)
    if kind == "trainer":
        trainer = new_trainer(recipe, folder / "run", max_steps=steps, save_steps=3)
        trainer.train(resume_from_checkpoint=killed_at is None)
    else:
        options = "--steps", steps, "--save-every", 3, "--microbatch-size", 2, "--lr", LR
        arguments = recipe, folder / "model", folder / "run", *options
        with contextlib.ExitStack() as stack:
            if kind == "fsdp" and "RANK" not in os.environ:  # as torchrun starts a single rank
                os.environ.update(stack.enter_context(rendezvous()) | rank_environment(0, 1))
            run_example(f"{kind}_loop.py", folder / "printed", *arguments)


def _fit(recipe, run, steps, before_update):
    import lightning

    module = new_lightning_module()
    module.on_before_optimizer_step = before_update  # its optimizer's step runs the backward pass
    saving = lightning.pytorch.callbacks.ModelCheckpoint(run, "{step}", every_n_train_steps=3)
    devices = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_steps=steps,
        callbacks=[saving],
        logger=False,
        default_root_dir=run,
    )
    data = feedline.LoaderDataModule(recipe, microbatch_size=2)
    trainer.fit(module, data, ckpt_path=next(run.glob("*.ckpt"), None))


def validate_in_both_trainers(recipe, folder):
    """One of two ranks."""
    import lightning

    valid = feedline.Loader(recipe, 0, 1, "valid")
    overall, by_source = losses_by_source(new_model(), valid.sources, valid)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, logger=False, default_root_dir=folder)
    [metrics] = trainer.validate(new_lightning_module(), feedline.LoaderDataModule(recipe, 2))
    named = {f"valid_loss/{name}": loss for name, loss in by_source.items()}
    assert metrics == pytest.approx({"valid_loss": overall} | named)

    metrics = new_trainer(recipe, folder, per_device_eval_batch_size=2).evaluate()
    assert metrics["eval_loss"] == pytest.approx(overall)
    assert {name: metrics[f"eval_{name}_loss"] for name in by_source} == pytest.approx(by_source)
    torch.distributed.destroy_process_group()


def prepare_dataloaders(recipe):
    """One of two ranks: each way in which `accelerator.prepare` would lose rows is refused."""
    from accelerate import Accelerator, DataLoaderConfiguration

    def without_step(batch):
        return {key: value for key, value in batch.items() if key != "step"}

    def first_batch(view, collate, **options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        return next(iter(accelerator.prepare(DataLoader(view, None, collate_fn=collate))))

    rank = int(os.environ["RANK"])
    for format, collate, dispatch in product(
        (None, "feedline"), (None, without_step), (None, False)
    ):
        view = feedline.Loader(recipe, rank, 2).as_torch(format)
        with pytest.raises(feedline.FeedlineError, match="register_for_checkpointing"):
            first_batch(view, collate, dispatch_batches=dispatch)

    whole = feedline.Loader(recipe, 0, 1)
    for dispatch in (None, False):
        with pytest.raises(feedline.FeedlineError, match="register_for_checkpointing"):
            first_batch(whole.as_torch(), None, dispatch_batches=dispatch)
    with pytest.warns(match="would lose a step"):  # this serves every row, as it always has
        batch = first_batch(whole.as_torch(), without_step)
    assert batch["sample"].tolist() == whole.batch(rank)["sample"].tolist()
    Accelerator(cpu=True, gradient_accumulation_steps=4)
    with pytest.warns(match="Leave that option out"):
        whole.as_torch("transformers", microbatch_size=2)
    torch.distributed.destroy_process_group()
