"""The `feedline` command with tiny blocks, for tests that start it as a program of its own."""

import sys

from feedline import cli
from feedline.corpus import blocks
from feedline.order import best_fit

BLOCK_BYTES = 1024
GROUP_TOKENS = 1500  # that are packed at a time
FEEDLINE = [sys.executable, __file__]

if __name__ == "__main__":
    blocks.BLOCK_BYTES = BLOCK_BYTES
    best_fit.MAX_GROUP_TOKENS = GROUP_TOKENS
    cli.main()
