"""A causal model under Accelerate. Run it again to go on, with any number of processes.

accelerate launch examples/accelerate_loop.py recipe.toml HuggingFaceTB/SmolLM2-135M runs/accelerate
"""

import argparse
import contextlib
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

import feedline


def main(recipe, model, output_dir, steps, save_every, microbatch_size, lr):
    # No gradient_accumulation_steps: the batches say where a step ends, and scale their own loss.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    model, optimizer = accelerator.prepare(model, optimizer)

    loader = feedline.Loader(recipe, accelerator.process_index, accelerator.num_processes)
    batches = loader.as_torch(format="transformers", microbatch_size=microbatch_size)
    accelerator.register_for_checkpointing(batches)
    if finished := sorted(Path(output_dir).glob("step-*/finished")):
        accelerator.load_state(finished[-1].parent, map_location="cpu")

    step_loss = torch.zeros((), device=accelerator.device)
    while loader.step < steps and (batch := next(batches, None)):
        with contextlib.nullcontext() if batch.ends_step else accelerator.no_sync(model):
            loss = model(**batch.to(accelerator.device)).loss
            accelerator.backward(loss)
        step_loss += loss.detach()
        if not batch.ends_step:
            continue
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = accelerator.gather(step_loss).mean()
        accelerator.print(f"step {batch.step} loss {mean_loss:.5f}", flush=True)
        step_loss.zero_()
        if loader.step % save_every == 0 or loader.step >= steps:
            checkpoint = Path(output_dir, f"step-{loader.step:08d}")
            accelerator.save_state(checkpoint)
            accelerator.wait_for_everyone()
            (checkpoint / "finished").touch()
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("model")
    parser.add_argument("output_dir")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--microbatch-size", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-4)
    main(**vars(parser.parse_args()))
