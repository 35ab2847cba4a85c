"""WeightedSampler beside torch's WeightedRandomSampler: an epoch of a million draws.

python benchmarks/sampler.py
"""

import sys
import time

from harness import measure, table

DRAWS = 10**6
CASES = [
    ("torch", "each row", 2**24),
    ("feedline", "each row", 2**24),
    ("torch", "each row", 10**8),
    ("feedline", "each row", 10**8),
    ("feedline", "each dataset", 10**8),
]


def epoch(library, weights_for, rows):
    """Print the seconds from the weights to the last index."""
    import torch

    from feedline import WeightedSampler

    weights = [1, 3]
    sizes = [rows - rows // 10, rows // 10]
    if weights_for == "each row":
        weights = torch.rand(rows)
        sizes = None
    began = time.perf_counter()
    if library == "torch":
        sampler = torch.utils.data.WeightedRandomSampler(weights, DRAWS)
    else:
        sampler = WeightedSampler(weights, 100, DRAWS // 100, sizes=sizes)
    try:
        assert sum(1 for _ in sampler) == DRAWS
        print(f"{time.perf_counter() - began:.2f}")
    except RuntimeError as error:
        print(error)


def main():
    lines = []
    for case in CASES:
        _, peak_mb, seconds = measure([sys.executable, __file__, *case])
        lines.append([*case, seconds.strip(), peak_mb])
    table(["Sampler", "A weight for", "Rows", "Seconds", "Peak MB"], lines)


if __name__ == "__main__":
    if sys.argv[1:]:
        epoch(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
