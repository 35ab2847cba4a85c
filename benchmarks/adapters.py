"""What `format="transformers"` costs the Loader, and what the adapters add to a training step.

python benchmarks/adapters.py

Times are CPU time on one thread. The model has the shape of SmolLM2-135M. Its step is scaled up
from one short row, which leaves out some of attention's cost and so overstates the adapters' share.
"""

import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from harness import FEEDLINE, table
from transformers import LlamaConfig, LlamaForCausalLM

import feedline
from feedline.adapters.source_losses import row_losses
from feedline.adapters.updates import Updates
from feedline.loading.microbatches import BatchFormat
from feedline.runs.files import open_recipe

LENGTH = 2048
ROWS = 32
MICROBATCH_ROWS = 8
MICROBATCHES = [(ROWS, False), (MICROBATCH_ROWS, False), (MICROBATCH_ROWS, True), (1, True)]
VOCABULARY = 49152
MODEL_TOKENS = 128
BOUNDS = {"eod_id": 0, "eod_mask_loss": True, "reset_position_ids": True}


def write_documents(prefix):
    generator = np.random.default_rng(0)
    with feedline.TokenWriter(prefix, dtype="uint16") as writer:
        for length in generator.integers(20, 1500, 20_000):
            writer.add_document(np.append(generator.integers(1, VOCABULARY, length), 0))


def seconds(function, rounds=5):
    """The best of several rounds."""
    times = []
    for _ in range(rounds):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def seconds_a_step(batches, parts=1, steps=30):
    def take():
        for _ in islice(batches, steps * parts):
            pass

    return seconds(take, rounds=2) / steps


def rates(recipes):
    rows = []
    for name, recipe in recipes.items():
        loader = feedline.Loader(recipe)
        for size, flatten in MICROBATCHES:
            batches = feedline.Loader(recipe).as_torch("transformers", size, flatten)
            # In turns, so that a busy machine slows both alike.
            turns = [
                (seconds_a_step(loader), seconds_a_step(batches, ROWS // size)) for _ in range(9)
            ]
            plain, formatted = np.median(turns, axis=0).tolist()
            millions = ROWS * LENGTH / 1e6
            rows.append(
                [name, size, flatten, millions / plain, millions / formatted, plain / formatted]
            )
    header = ["Data", "Microbatch", "flatten", "Loader, M tokens/s", "transformers", "Share kept"]
    table(header, rows)


def shares_of_a_step(recipe, folder):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    tokens = torch.randint(VOCABULARY, (1, MODEL_TOKENS))
    scale = ROWS * LENGTH / MODEL_TOKENS
    step = scale * seconds(lambda: model(tokens, labels=tokens).loss.backward(), rounds=2)

    batch_format = BatchFormat("transformers", flatten=False)
    updates = Updates(open_recipe(recipe), 0, 1, batch_format, MICROBATCH_ROWS, 1)
    logits = torch.randn(1, MODEL_TOKENS, VOCABULARY)
    costs = {
        "Every step: reading and cutting it": seconds_a_step(iter(updates), updates.microbatches),
        "A logged step: writing the state": seconds(lambda: updates.publish(folder)),
        "A logged step of LoaderTrainer: each source's loss": scale
        * seconds(lambda: row_losses(logits, {"shift_labels": tokens}, 1)),
    }
    rows = [[name, 1000 * cost, f"{100 * cost / step:.2g}%"] for name, cost in costs.items()]
    table(["The adapters' work", "ms", f"Share of a step of {step:,.0f} s"], rows)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_documents(Path(folder, "documents"))
        data = {"seq_length": LENGTH, "batch_size": ROWS, "blend": [f"{folder}/documents"]}
        recipes = {"plain": {"data": data}, "with bounds": {"data": data | BOUNDS}}
        recipes["cu_seqlens alone"] = {"data": data | {"eod_id": 0, "cu_seqlens": True}}
        feedline_merge = [*FEEDLINE, "merge", f"{folder}/documents", "-o", f"{folder}/packed"]
        subprocess.run([*feedline_merge, "--pack", str(LENGTH)], check=True, capture_output=True)
        recipes["packed"] = {"data": data | {"blend": [f"{folder}/packed"]}}
        rates(recipes)
        shares_of_a_step(recipes["with bounds"], folder)


if __name__ == "__main__":
    main()
