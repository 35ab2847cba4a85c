"""The `feedline` command with tiny blocks, for tests that start it as a program of its own."""

import sys

from feedline import cli
from feedline.corpus import blocks

BLOCK_BYTES = 1024
FEEDLINE = [sys.executable, __file__]

if __name__ == "__main__":
    blocks.BLOCK_BYTES = BLOCK_BYTES
    cli.main()
