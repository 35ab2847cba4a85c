"""A causal model in a plain loop: FSDP2, accumulation and torch.distributed.checkpoint.

torchrun --nproc-per-node 2 examples/fsdp_loop.py recipe.toml HuggingFaceTB/SmolLM2-135M runs/fsdp

Run it again to go on, with any number of ranks and any change of the recipe's sources.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import feedline


class ModelAndOptimizer:
    """Their shards, in the form that torch.distributed.checkpoint saves and reshards."""

    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer

    def state_dict(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"weights": weights, "moments": moments}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["weights"],
            optim_state_dict=state["moments"],
        )


def main(recipe, model, output_dir, steps, save_every, microbatch_size, lr):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    loader = feedline.Loader(recipe, rank=dist.get_rank(), world_size=dist.get_world_size())
    batches = loader.as_torch(format="transformers", microbatch_size=microbatch_size)
    state = {"model": ModelAndOptimizer(model, optimizer), "data": batches}
    if finished := sorted(Path(output_dir).glob("step-*/.metadata")):  # that file is written last
        dcp.load(state, checkpoint_id=finished[-1].parent)

    step_loss = torch.zeros((), device=device)
    while loader.step < steps and (batch := next(batches, None)):
        loss = model(**batch.to(device)).loss  # its share of the step's mean: divide by nothing
        loss.backward()
        step_loss += loss.detach()
        if not batch.ends_step:
            continue
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(step_loss)
        if dist.get_rank() == 0:
            print(f"step {batch.step} loss {step_loss / dist.get_world_size():.5f}", flush=True)
        step_loss.zero_()
        if loader.step % save_every == 0 or loader.step >= steps:
            dcp.save(state, checkpoint_id=Path(output_dir, f"step-{loader.step:08d}"))
    dist.destroy_process_group()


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
