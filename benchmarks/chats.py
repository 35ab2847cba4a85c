"""`feedline prepare --chat --pack` beside TRL's SFTTrainer, on 200,000 conversations and SmolLM2.

Both use all cores, give only the assistant's tokens loss, and pack rows of 2,048 by best fit.
feedline is timed as a whole process. TRL is timed on every tenth conversation, from loading the
file until its trainer is built, and without its imports. What does not grow with the input is
measured on a hundred conversations and counted once; the rest is multiplied by ten.

Usage: python benchmarks/chats.py
"""

import os
import shutil
import sys

from harness import FEEDLINE, WORK, corpus, measure, race, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 2048
SHARE = 10
OUT = WORK / "chats"
TRL = """
import sys, time
from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

name, length, cores, folder, *paths = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
for number, path in enumerate(paths):
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(
        folder, packing=True, max_length=int(length), assistant_only_loss=True,
        dataset_num_proc=int(cores), use_cpu=True, bf16=False, report_to=[],
    )
    start = time.perf_counter()
    rows = load_dataset("json", data_files=path, split="train", cache_dir=f"{folder}/{number}")
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    print("seconds", time.perf_counter() - start)
"""


def trl_seconds(path):
    """For the whole file, as estimated from a part of it."""
    lines = path.read_bytes().splitlines(keepends=True)
    few, part = OUT / "few.jsonl", OUT / "part.jsonl"
    few.write_bytes(b"".join(lines[:100]))
    part.write_bytes(b"".join(lines[::SHARE]))
    cores = len(os.sched_getaffinity(0))
    command = [sys.executable, "-c", TRL, MODEL, LENGTH, cores, OUT / "trl", few, few, part]
    _, _, output = measure(command, {"HF_DATASETS_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1})
    times = [float(line.split()[1]) for line in output.splitlines() if line.startswith("seconds")]
    _, fixed, of_part = times  # the first run only warms up
    return fixed + SHARE * (of_part - fixed)


def main():
    path = corpus("chats")
    prepare = [*FEEDLINE, "prepare", path, "-o", OUT / "data", "--tokenizer", MODEL, "--chat"]
    ((name, ours, _, peak),) = race({"prepare --chat --pack": [*prepare, "--pack", LENGTH]}, OUT, 3)
    theirs = trl_seconds(path)
    rows = [(name, ours, 1.0, peak), ("TRL's SFTTrainer, scaled", theirs, theirs / ours, "")]
    table(("Command", "Seconds", "Time / first", "Peak MB"), rows)
    shutil.rmtree(OUT, ignore_errors=True)


if __name__ == "__main__":
    main()
