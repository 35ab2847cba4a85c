"""What a rank does to the run's folder. Rank 0 writes all but the tensors."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from feedline import storage
from feedline.errors import FeedlineError
from feedline.loading.loader import Loader
from feedline.runs.files import write_data_state, write_run
from feedline.storage.versioned import write_json
from feedline.training import checkpoints
from feedline.training.group import World
from feedline.training.job import Job, model_inputs
from feedline.training.learner import Learner
from feedline.training.metrics import MetricsLog
from feedline.training.saving import save_tensors

_SHARE_IT = "Put output_dir on a file system that all machines share, or on S3."


class RunFolder:
    def __init__(self, job: Job, loader: Loader, log: MetricsLog | None) -> None:
        self._job, self._loader, self._log = job, loader, log

    def record(self, values: Mapping[str, Any]) -> None:
        if self._log:
            self._log.write(values)

    def amend(self, last: Mapping[str, Any], more: Mapping[str, Any]) -> None:
        if self._log:
            self._log.amend(last, more)

    def note_data_state(self) -> None:
        """Let `feedline trace` and `feedline plot` follow the run up to here."""
        if self._log:
            self._log.publish()
            write_data_state(self._job.folder, self._loader.state_dict())

    def save(self, learner: Learner) -> str:
        """Called by every rank."""
        job, loader = self._job, self._loader
        folder = checkpoints.checkpoint_folder(job.folder, loader.step)
        vocabulary = model_inputs(loader)[0]

        def publish(tensors: dict[str, checkpoints.Stored]) -> None:
            for file in {stored.file for stored in tensors.values()}:
                if not storage.exists(storage.join(folder, file)):
                    raise FeedlineError(f"Rank 0 cannot see {file} in {folder}. {_SHARE_IT}")
            with tempfile.TemporaryDirectory() as staged:
                vocabulary.tokenizer.save(staged)
                storage.copy_folder(staged, storage.join(folder, checkpoints.TOKENIZER_FOLDER))
            self.note_data_state()  # first, or a kill could leave it behind the checkpoint
            manifest = checkpoints.Manifest(
                checkpoints.VERSION,
                loader.step,
                learner.optimizer.updates,
                job.config,
                list(vocabulary.appended),
                loader.state_dict(),
                tensors,
            )
            write_json(storage.join(folder, checkpoints.MANIFEST), manifest)
            checkpoints.remove_stale(job.folder, job.train.keep_checkpoints)

        save_tensors(folder, learner.tensors(), publish)
        return folder


@contextlib.contextmanager
def _claimed(folder: str) -> Iterator[None]:
    """Keep a second run out, where the file system has locks. A killed run leaves none behind."""
    with contextlib.ExitStack() as stack:
        if not storage.is_remote(folder):
            os.makedirs(folder, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FeedlineError(
                    f"Another run is writing to {folder}. Stop it, or choose another output_dir."
                ) from None
            except OSError:
                pass
        yield


@contextlib.contextmanager
def open_folder(job: Job, loader: Loader, world: World) -> Iterator[RunFolder]:
    """Set the folder back to the loader's step: a killed run may have written past it."""
    with contextlib.ExitStack() as stack:
        log = None
        if world.rank == 0:
            stack.enter_context(_claimed(job.folder))
            write_run(job.folder, "train", job.recipe)
            checkpoints.remove_stale(job.folder, keep=0)
            log = stack.enter_context(MetricsLog(job.folder, loader.step))
        folder = RunFolder(job, loader, log)
        folder.note_data_state()
        if world.from_first(job.resume_from) != job.resume_from:
            raise FeedlineError(
                f"Ranks 0 and {world.rank} see different checkpoints in {job.folder}. {_SHARE_IT}"
            )
        yield folder
