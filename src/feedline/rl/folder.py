"""A run's folder, local or on S3, laid out like that of `feedline train`.

TRL writes a checkpoint under a name of its own in a local folder. Once every rank has written its
part, the files move to their place, and the manifest that follows them marks it complete.
"""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import msgspec
from torch import distributed

from feedline import storage
from feedline.errors import FeedlineError
from feedline.mixing.mixer import Mixer
from feedline.recipe.mix import Positive
from feedline.recipe.reading import Recipe
from feedline.recipe.rl import RlTable
from feedline.rl.origins import Origins, read_origins, write_origins
from feedline.runs.files import STATE_FILE, read_run, write_data_state, write_run
from feedline.storage.versioned import read_json, read_versioned, write_json
from feedline.training.checkpoints import (
    MANIFEST,
    checkpoint_folder,
    complete_checkpoints,
    remove_stale,
)

SAVING_FOLDER = "saving"
_VERSION = 1
# The Trainer restores these with the optimizer, and would ignore new values without a word.
_OPTIMIZER_KEYS = (
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "learning_rate",
    "optim",
    "optim_args",
    "weight_decay",
)
_TENSOR_SUFFIXES = (".pt", ".pth", ".safetensors")


class Manifest(msgspec.Struct, frozen=True):
    version: int
    steps: Positive  # steps done, and so the number of the next one
    fixed: dict[str, Any]  # the recipe's values that a resume may not change
    file_bytes: dict[str, int] = {}  # of the files with tensors


def read_manifest(checkpoint: str) -> Manifest:
    return read_versioned(storage.join(checkpoint, MANIFEST), Manifest, _VERSION)


def _file_bytes(checkpoint: str) -> dict[str, int]:
    root = storage.join(storage.absolute(checkpoint), "")
    blobs = (blob for blob in storage.list_blobs(root) if blob.path.endswith(_TENSOR_SUFFIXES))
    return {blob.path.removeprefix(root): blob.size for blob in blobs}


def _check_files(checkpoint: str) -> None:
    """The Trainer would go on without a word if the optimizer's or the generators' were gone."""
    found = _file_bytes(checkpoint)
    for name, size in read_manifest(checkpoint).file_bytes.items():
        if found.get(name) != size:
            fault = f"has {found[name]:,} bytes, not {size:,}" if name in found else "is missing"
            raise FeedlineError(
                f"{checkpoint} is damaged: {name} {fault}. Restore it, or remove that folder to "
                "resume from the checkpoint before it."
            )


class RunFolder:
    """Opening it changes nothing. Every rank makes the same calls, and rank 0 does the writing."""

    def __init__(self, recipe: Recipe, table: RlTable, rank: int, resources: ExitStack) -> None:
        self._recipe, self._table, self._resources = recipe, table, resources
        self.writes = rank == 0
        self.path = storage.as_path(recipe.resolve(table.output_dir)).rstrip("/")
        self.local = self._scratch() if storage.is_remote(self.path) else self.path
        if (run := read_run(self.path)) and run.kind != "rl":
            raise FeedlineError(f"{self.path} holds a run of feedline train. Change rl.output_dir.")
        self.last = next(reversed(complete_checkpoints(self.path)), None)
        self.steps = 0
        self._origins: dict[str, Origins] = {}
        if self.last:
            manifest = read_manifest(self.last)
            self._check_fixed(manifest.fixed)
            self.steps, self._origins = manifest.steps, read_origins(self.path)

    def check_rows(self, origins: Mapping[str, Origins]) -> None:
        for name, now in origins.items():
            if (then := self._origins.get(name)) and then.fingerprint != now.fingerprint:
                raise FeedlineError(
                    f'Source "{name}" has other rows than when {self.last} was saved '
                    f"({now.samples:,} now, {then.samples:,} then), so its cursor would point at "
                    "the wrong ones. Restore its files and the limit on a prompt's length, or "
                    "give it a new name to start it afresh."
                )

    def fetch_last(self, mixer: Mixer) -> str | None:
        """A local copy of the last checkpoint, whose data state `mixer` has accepted."""
        if not self.last:
            return None
        _check_files(self.last)
        mixer.load_state_dict(read_json(storage.join(self.last, STATE_FILE)))
        if not storage.is_remote(self.last):
            return self.last
        storage.copy_folder(self.last, copy := self._scratch())
        return copy

    def begin(self, origins: Mapping[str, Origins], mixer: Mixer) -> None:
        _barrier()  # all have read what is now replaced
        if self.writes:
            write_origins(self.path, {**self._origins, **origins})
            write_data_state(self.path, mixer.state_dict())
            write_run(self.path, "rl", self._recipe)

    def publish(self, updates: int, steps: int) -> None:
        """Make a checkpoint of the run out of what TRL saved after `updates` updates."""
        saved = os.path.join(self.local, SAVING_FOLDER, f"checkpoint-{updates}")
        target = checkpoint_folder(self.path, steps)
        if self.writes:
            storage.remove_folder(target)  # the remains of a save that was cut short
        _barrier()
        if self.local != self.path:
            self._upload(saved, target)
        elif self.writes:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.rename(saved, target)
            shutil.rmtree(os.path.dirname(saved))  # with the remains of any save cut short
        _barrier()
        if self.writes:
            manifest = Manifest(_VERSION, steps, self._fixed(), _file_bytes(target))
            write_json(storage.join(target, MANIFEST), manifest)
            remove_stale(self.path, self._table.keep_checkpoints)
        self.last, self.steps = target, steps

    def _upload(self, saved: str, target: str) -> None:
        storage.copy_folder(saved, target)
        shutil.rmtree(saved)
        storage.copy_folder(self.local, self.path)  # whatever logs [rl.trl] asked for
        for blob in storage.list_blobs(os.path.join(self.local, "completions")):
            storage.remove(blob.path)

    def _scratch(self) -> str:
        return self._resources.enter_context(tempfile.TemporaryDirectory(prefix="feedline-rl-"))

    def _fixed(self) -> dict[str, Any]:
        table = self._table
        optimizer = {f"trl.{key}": table.trl.get(key) for key in _OPTIMIZER_KEYS}
        return {"model": table.model, "trl.num_iterations": table.iterations, **optimizer}

    def _check_fixed(self, saved: Mapping[str, Any]) -> None:
        for key, now in self._fixed().items():
            if (then := saved.get(key)) != now:
                raise FeedlineError(
                    f"{self._recipe.name}: rl.{key} is {_shown(now)}, but was {_shown(then)} when "
                    f"{self.last} was saved, and cannot change on resume. Restore it, or start "
                    "a new run: set rl.model to that checkpoint, and another rl.output_dir."
                )


def _shown(value: Any) -> str:
    return "unset" if value is None else repr(value)


def _barrier() -> None:
    if distributed.is_initialized():
        distributed.barrier()
