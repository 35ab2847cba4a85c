"""A plain DistributedDataParallel loop on a recipe's [data]. Run it again to go on.

torchrun --nproc-per-node 2 examples/ddp_loop.py recipe.toml checkpoint.pt --steps 100
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import feedline


def main(recipe, checkpoint, steps, vocab_size):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    loader = feedline.Loader(recipe, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(vocab_size, 32), torch.nn.Linear(32, vocab_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if os.path.exists(checkpoint):
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    # The loader batches and shards, so the DataLoader does neither.
    batches = iter(DataLoader(loader.as_torch(), batch_size=None))
    while loader.step < steps:
        batch = next(batches)
        logits = parallel(batch["tokens"]).transpose(1, 2)  # (rows, vocabulary, length)
        losses = cross_entropy(logits, batch["labels"], reduction="none") * batch["loss_mask"]
        totals = torch.stack([losses.detach().sum(), batch["loss_mask"].sum()])
        dist.all_reduce(totals)
        # Every token of the global batch weighs the same, and DDP divides by the ranks.
        (losses.sum() * world_size / totals[1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {batch['step']} loss {totals[0] / totals[1]:.5f}", flush=True)

    if rank == 0:  # the loader's state is the same on every rank
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    del parallel  # torch can hang at exit if the wrapper outlives the process group
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("checkpoint")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--vocab-size", type=int, default=50257)
    main(**vars(parser.parse_args()))
