"""What a `Loader` and its copies in a DataLoader's workers must know of each other.

Workers never move the original, and it cannot move them. Three numbers in shared memory let each
side notice that it has fallen behind the other, where it would otherwise repeat or skip samples.
"""

import torch

_FIRST_STEP, _LOADS, _OTHER_PAST = range(3)
_NO_WORKERS = -1


class WorkerLink:
    def __init__(self) -> None:
        self._shared = torch.tensor([_NO_WORKERS, 0, 0]).share_memory_()
        self._loads = 0  # a worker's copy keeps the count that it was made with

    @property
    def first_step(self) -> int | None:
        """The step at which workers began to serve, or None if none do."""
        step = int(self._shared[_FIRST_STEP])
        return None if step == _NO_WORKERS else step

    @first_step.setter
    def first_step(self, step: int | None) -> None:
        self._shared[_FIRST_STEP] = _NO_WORKERS if step is None else step

    @property
    def copy_is_stale(self) -> bool:
        """Whether the original has loaded a state since this copy was made."""
        return int(self._shared[_LOADS]) != self._loads

    @property
    def has_other_past(self) -> bool:
        """Whether workers were restored to a history that the original does not have."""
        return bool(self._shared[_OTHER_PAST])

    def note_other_past(self) -> None:
        self._shared[_OTHER_PAST] = 1

    def note_load(self) -> None:
        self._loads += 1
        self._shared.copy_(torch.tensor([_NO_WORKERS, self._loads, 0]))
