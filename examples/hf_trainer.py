"""The Hugging Face Trainer on a recipe's [data]. Run it again with more steps to go on.

python examples/hf_trainer.py recipe.toml openai-community/gpt2 runs/hf --steps 100
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import feedline


class Microbatches(TrainerCallback):
    """One step of the loader is one update. Being no DataLoader, this is not sharded again."""

    def __init__(self, loader, count):
        self.loader = loader
        self.count = count

    def __iter__(self):
        for batch in self.loader.as_torch():
            targets = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
            inputs = {
                "input_ids": batch["tokens"],
                "position_ids": batch["position_ids"],
                # The model shifts `labels` itself, and feedline's are shifted already.
                "labels": targets.roll(1, dims=1),
                "shift_labels": targets,  # keeps the last target, which that shift would lose
            }
            for part in range(self.count):
                yield {key: rows.tensor_split(self.count)[part] for key, rows in inputs.items()}

    def on_save(self, args, state, control, **_):
        if args.should_save:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", "data_state.json")
            path.write_text(json.dumps(self.loader.state_dict()))


def main(recipe, model, output_dir, steps):
    args = TrainingArguments(
        output_dir,
        max_steps=steps,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        logging_steps=1,
        ignore_data_skip=True,  # the loader's state resumes at once, with nothing to replay
        use_cpu=not torch.cuda.is_available(),
    )
    loader = feedline.Loader(recipe, rank=args.process_index, world_size=args.world_size)
    checkpoint = get_last_checkpoint(output_dir) if Path(output_dir).is_dir() else None
    if checkpoint:
        loader.load_state_dict(json.loads(Path(checkpoint, "data_state.json").read_text()))

    batches = Microbatches(loader, args.gradient_accumulation_steps)
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(model), args, callbacks=[batches])
    trainer.get_train_dataloader = lambda: batches
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("model")
    parser.add_argument("output_dir")
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
