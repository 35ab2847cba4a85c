"""Where a run's checkpoints lie, and which of them are complete.

A checkpoint's manifest is written last and removed first, so a folder that has one is complete.
What the manifest says, and which files lie beside it, is up to the command that wrote it.
"""

import re

from feedline import storage

MANIFEST_FILE = "checkpoint.json"

_CHECKPOINTS_FOLDER = "checkpoints"
_FILE_OF_A_CHECKPOINT = re.compile(r"step-(?P<steps>\d{8}|[1-9]\d{8,})/(?P<name>.*)")


def checkpoint_folder(run_folder: str, steps: int) -> str:
    return storage.join(run_folder, _CHECKPOINTS_FOLDER, f"step-{steps:08d}")


def complete_checkpoints(run_folder: str) -> list[str]:
    """Their folders, oldest first."""
    return [folder for folder, complete in _find_checkpoints(run_folder).items() if complete]


def unfinished_checkpoints(run_folder: str) -> list[str]:
    return [folder for folder, complete in _find_checkpoints(run_folder).items() if not complete]


def latest_checkpoint(run_folder: str) -> str | None:
    folders = complete_checkpoints(run_folder)
    return folders[-1] if folders else None


def remove_stale_checkpoints(run_folder: str, keep: int) -> None:
    """Remove the unfinished ones, and all but the last `keep` complete ones (0 keeps all)."""
    found = _find_checkpoints(run_folder)
    kept = [folder for folder, complete in found.items() if complete][-keep:]
    for folder in found:
        if folder not in kept:
            storage.remove(storage.join(folder, MANIFEST_FILE))
            storage.remove_folder(folder)


def _find_checkpoints(run_folder: str) -> dict[str, bool]:
    """Whether each checkpoint is complete, oldest first. Folders named otherwise are not ours."""
    root = storage.join(storage.absolute(run_folder), _CHECKPOINTS_FOLDER, "")
    started: set[int] = set()
    complete: set[int] = set()
    for blob in storage.list_blobs(root):
        if found := _FILE_OF_A_CHECKPOINT.fullmatch(blob.path.removeprefix(root)):
            started.add(int(found["steps"]))
            if found["name"] == MANIFEST_FILE:
                complete.add(int(found["steps"]))
    return {checkpoint_folder(run_folder, steps): steps in complete for steps in sorted(started)}
