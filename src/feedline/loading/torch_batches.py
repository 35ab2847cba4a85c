"""A `Loader`'s batches as tensors, for a torch `DataLoader` with any number of workers."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from feedline.errors import FeedlineError, warn
from feedline.loading import callers
from feedline.loading.batches import Batch
from feedline.loading.stream import StreamOwner
from feedline.loading.worker_link import WorkerLink
from feedline.mixing.state import parse_state
from feedline.order.hashing import derive_key


class TorchBatches(IterableDataset[Batch]):
    """Without workers this moves the loader itself. Worker w of n serves every n-th step."""

    def __init__(self, loader: StreamOwner) -> None:
        stream = loader._stream
        if stream.workers is None:
            stream.workers = WorkerLink()
        self._loader = loader
        self._stream = stream
        self._link = stream.workers
        self._is_training = stream.pass_steps is None
        self._worker_loader: StreamOwner | None = None  # only in a worker
        self._was_restored = False  # whether that has loaded a state and not served from it yet

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker is None:
            self._warn_of_a_repeat()
            self._link.first_step = None
            return map(as_tensors, self._loader)
        if self._is_training and self._link.copy_is_stale:
            # An error raised right here would kill the worker, and never reach the user.
            return iter(_refuse_stale_worker, None)
        if worker.id == 0:
            self._warn_of_a_repeat()
            self._link.first_step = self._stream.step
        if self._worker_loader is None or not self._was_restored:
            self._worker_loader = self._copy_for_worker(worker.num_workers)
            iter(self._worker_loader)  # starts a finished pass again
            self._worker_loader._stream.pass_over(worker.id)
        self._was_restored = False
        return map(as_tensors, iter(self._worker_loader.__next__, None))

    def set_epoch(self, epoch: int) -> None:
        """Changes nothing. Accelerate calls it before each loop over a prepared DataLoader."""
        prepared = callers.prepared_by_accelerate()
        if prepared is None:
            return
        is_sharded = self._stream.settings.world_size > 1
        if prepared.crashes or (prepared.shards and is_sharded):
            raise FeedlineError(callers.ACCELERATE_REFUSAL)
        if self._is_training:
            warn(
                "A prepared DataLoader fetches ahead, so the Loader's state is past the batch in "
                f"use, and a resume from it would lose a step. {callers.ACCELERATE_WAY}"
            )

    def state_dict(self) -> dict[str, Any]:
        """For torchdata's StatefulDataLoader, which calls it in each worker."""
        callers.warn_of_distributed_checkpoint()
        stream = (self._worker_loader or self._loader)._stream
        # Its snapshots track each key by itself; in a list the state stays in one piece.
        return {"loader": [stream.mix.state()], "rules": self._rules_digest()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        worker = get_worker_info()
        if worker is None:
            self._loader.load_state_dict(state["loader"][0])
            return
        saved_length = parse_state(state["loader"][0]).settings.get("seq_length")
        has_new_length = saved_length != self._stream.split.table.seq_length
        if worker.num_workers > 1 and (has_new_length or state["rules"] != self._rules_digest()):
            raise FeedlineError(
                "The mix or the batch size has changed, or seq_length, and this DataLoader's "
                "workers would each begin the change at another step. Resume through the Loader "
                "itself: loader.load_state_dict(state), with a state from "
                "loader.state_dict(step=...)."
            )
        self._worker_loader = self._copy_for_worker(worker.num_workers)
        self._worker_loader.load_state_dict(state["loader"][0])
        self._was_restored = True
        original = self._stream.mix
        restored = self._worker_loader._stream.mix
        gets_that_far = original.reaches(restored.step - 1)
        if not gets_that_far or original.state(restored.step) != restored.state():
            self._link.note_other_past()

    def _copy_for_worker(self, workers: int) -> StreamOwner:
        loader = copy.copy(self._loader)
        loader._stream = self._stream.for_worker(workers)
        return loader

    def _warn_of_a_repeat(self) -> None:
        step = self._stream.step
        if self._is_training and self._link.first_step == step and not self._was_restored:
            warn(
                f"This loop repeats the batches from step {step:,} on, because workers do "
                "not move their Loader. To go on instead, keep one iterator, or first call "
                "loader.load_state_dict(loader.state_dict(step=...))."
            )

    def _rules_digest(self) -> str:
        """Saved states hold this, so the text that is hashed must stay as it is."""
        rules = self._stream.mix.rules
        text = repr(
            (
                rules.batch_size,
                rules.phases,
                rules.max_epochs,
                rules.stop_when_exhausted,
                rules.skips,
            )
        )
        if rules.batch_sizes != {0: rules.batch_size}:
            text += repr(rules.batch_sizes)
        return f"{derive_key(text):016x}"


def as_tensors(batch: Batch) -> Batch:
    return {
        key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for key, value in batch.items()
    }


def _refuse_stale_worker() -> Batch:
    raise FeedlineError(
        "The Loader has loaded a state since these persistent workers started, and they would "
        "serve the old steps again. Make a new DataLoader after load_state_dict."
    )
