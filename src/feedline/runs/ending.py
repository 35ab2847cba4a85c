"""How a run of `train` or `rl` ended, for the command to tell its user."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ending:
    steps: int  # done so far, by this process and by those that it resumed
    checkpoint: str | None  # the latest; None if the data held no step at all
    interrupted: bool  # by SIGTERM
