"""The operations and host waits that a T5-base step would ask of a GPU. Needs no GPU.

    python benchmarks/operations.py

tests/support/operations.py says how they are counted.
"""

import sys
from pathlib import Path

from harness import table
from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.operations import count_step
from support.t5 import T5_BASE

from feedline.training.layout import BatchShape


def main():
    rows = []
    for batch_size in (16, 128):
        shape = BatchShape(batch_size, seq_length=512, target_length=114)
        plain = count_step(T5_BASE, shape)
        dropped = count_step(replace(T5_BASE, dropout=0.1), shape)
        ratio = f"{dropped.operations / plain.operations:.2f} x"
        waits = [dropped.waits, dropped.waits_in_microbatches]
        rows.append([batch_size, plain.operations, dropped.operations, ratio, *waits])
    table(["Rows", "Operations", "With dropout", "Ratio", "Host waits", "In microbatches"], rows)


if __name__ == "__main__":
    main()
