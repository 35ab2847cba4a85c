"""Which rank am I, joining the others, and failing together.

There are two ways to fail together. The ranks of a job exchange little, and only through a `Group`,
so each exchange also carries the news of a failure (`group.py`). The ranks of a training run wait
in torch's collectives, which nothing interrupts, so a thread watches for the news (`failures.py`).

The names here need no torch to import. `world.py`, for training runs, does.
"""

from feedline.ranks.cores import usable_cores
from feedline.ranks.group import Group, join_ranks
from feedline.ranks.launch import Launch, find_launch, is_rank_zero

__all__ = ["Group", "Launch", "find_launch", "is_rank_zero", "join_ranks", "usable_cores"]
