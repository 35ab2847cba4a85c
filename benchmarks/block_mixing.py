"""How well each shuffle mixes a corpus that is sorted by topic.

Usage: python benchmarks/block_mixing.py. The corpus is 2^21 samples in 64 topics of Zipf-like
sizes. Each token is its topic's number, and the batches are the Loader's own.
"""

import tempfile

import numpy as np
from harness import table

import feedline

SAMPLES = 1 << 21
TOPICS = 64
BATCH = 256
WINDOWS = (1, 64, 1024)
ORDERS = {
    "none": {"shuffle": "none"},
    "block, 32 lanes": {"shuffle": "block", "lanes": 32},
    "block (256 lanes, blocks of 256)": {"shuffle": "block"},
    "block, blocks of 32": {"shuffle": "block", "block_size": 32},
    "block, 2,048 lanes": {"shuffle": "block", "lanes": 2048},
    "full": {"shuffle": "full"},
}


def write(prefix, topics):
    with feedline.TokenWriter(prefix, dtype="uint16") as writer:
        writer.add_document(np.append(topics, 0))
    return prefix


def mixing(prefix, keys, shares):
    """Topics in a batch, and how far windows of steps are from the corpus's shares."""
    loader = feedline.Loader(
        {"data": {"seq_length": 1, "batch_size": BATCH, "blend": [prefix]} | keys}
    )
    batches = (next(loader)["tokens"][:, 0] for _ in range(SAMPLES // BATCH))
    counts = np.array([np.bincount(batch, minlength=TOPICS) for batch in batches])
    sums = (counts.reshape(-1, steps, TOPICS).mean(axis=1) / BATCH for steps in WINDOWS)
    distances = (np.abs(seen - shares).sum(axis=1).mean() / 2 for seen in sums)
    return [float((counts > 0).sum(axis=1).mean()), *(f"{distance:.1%}" for distance in distances)]


def main():
    sizes = np.cumsum(1 / np.arange(1, TOPICS + 1))
    topics = (sizes / sizes[-1]).searchsorted(np.arange(SAMPLES) / SAMPLES)
    shares = np.bincount(topics) / SAMPLES
    with tempfile.TemporaryDirectory() as folder:
        by_topic = write(f"{folder}/sorted", topics)
        shuffled = write(f"{folder}/shuffled", np.random.default_rng(0).permutation(topics))
        rows = [[name, *mixing(by_topic, keys, shares)] for name, keys in ORDERS.items()]
        rows.append(
            ["block, corpus shuffled first", *mixing(shuffled, {"shuffle": "block"}, shares)]
        )
    table(["shuffle", "topics in a batch", *(f"off over {n:,} steps" for n in WINDOWS)], rows)


if __name__ == "__main__":
    main()
