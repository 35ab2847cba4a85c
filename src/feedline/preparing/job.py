"""A job makes one output, in phases that a kill can interrupt anywhere.

Its folders are named by a hash of everything that decides the output's bytes. So changed input or
options start afresh, and a straggler of a killed run can only write what belongs there anyway.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from feedline import __version__, storage
from feedline.errors import FeedlineError, InputError
from feedline.preparing.journal import Journal, R, forget_receipts, take_over
from feedline.preparing.team import Team
from feedline.storage import local
from feedline.storage.blobs import Blob
from feedline.storage.sizes import format_bytes
from feedline.storage.staging import StagingFolder, scratch_folder, stage_folder

T = TypeVar("T")

_MARK = "valid"  # made last and removed first: without it, nothing in the folders counts


class Job:
    def __init__(self, team: Team, output: str, identity: object) -> None:
        self.team, self.output = team, output
        name = hashlib.blake2b(repr((__version__, identity)).encode(), digest_size=12).hexdigest()
        given = team.resources.scratch
        if given and storage.is_remote(given):
            raise FeedlineError("--scratch must be a folder on a file system, not on S3.")
        stage = stage_folder(output, given)
        self._scratch_root = scratch_folder(output, given) if given else stage
        self.folder = os.path.join(stage, name)  # for the output's files
        self.scratch = os.path.join(self._scratch_root, name + ".scratch")
        self.stage: StagingFolder | None = None  # on rank 0
        self._resumed = False

    def phase(self, name: str, kind: type[R]) -> "Phase[R]":
        return Phase(self, *self.team.on_first(lambda: take_over(self.scratch, name, kind)))

    def remember(self, name: str, make: Callable[[], T], kind: type[T]) -> T:
        """The value of an earlier attempt, or else a new one. For rank 0."""
        path = os.path.join(self.scratch, name + ".json")
        if not os.path.exists(path):
            storage.write_bytes(path, msgspec.json.encode(make()))
        return msgspec.json.decode(storage.read_bytes(path), type=kind)

    def check_space(self, output_bytes: int, scratch_bytes: int = 0, counted: bool = True) -> None:
        """`counted`: what earlier attempts wrote is part of these amounts."""

        def check() -> None:
            needs: dict[int, tuple[str, int]] = {}
            for folder, size in ((self.folder, output_bytes), (self.scratch, scratch_bytes)):
                size = max(size - _used_bytes(folder) * counted, 0)
                named, other = needs.get(device := os.stat(folder).st_dev, (folder, 0))
                needs[device] = named, other + size
            for folder, size in needs.values():
                if size > (free := shutil.disk_usage(folder).free):
                    raise FeedlineError(
                        f"There is not enough space for {self.output}: it needs at least "
                        f"{format_bytes(size)} more in {os.path.dirname(folder)}, where "
                        f"{format_bytes(free)} are free. Free some, or move the temporary files "
                        "with --scratch."
                    )

        self.team.on_first(check)

    def create(self, phase: str, sizes: Mapping[str, int]) -> None:
        """Make the files, of their full size, that all ranks fill in `phase`."""

        def create() -> None:
            if any(not os.path.isfile(p) or os.path.getsize(p) != n for p, n in sizes.items()):
                forget_receipts(self.scratch, phase)
                for path, size in sizes.items():
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with local.writing(path, create=True) as descriptor:
                        local.allocate(descriptor, 0, size)
                        os.ftruncate(descriptor, size)

        self.check_space(sum(sizes.values()))
        self.team.on_first(create)

    def _open(self, targets: Sequence[str]) -> str:
        self.stage = StagingFolder(self.output, self.team.resources.scratch)
        for target in targets:
            self.stage.check_free(target, self.team.resources.overwrite)
        if all(os.path.exists(os.path.join(path, _MARK)) for path in (self.folder, self.scratch)):
            self._resumed = True
            self.team.report.say("Resuming the job that was interrupted.")
        else:
            if any(os.path.isdir(entry) for entry in os.scandir(self.stage.folder)):
                self.team.report.say(
                    "An unfinished job had other input or options: starting afresh."
                )
            self._clear()
        token = secrets.token_hex(8)
        for path in (self.folder, self.scratch):
            storage.write_bytes(os.path.join(path, _MARK), token.encode())
        return token

    def _check_shared(self, token: str) -> None:
        for path in (self.folder, self.scratch):
            with contextlib.suppress(FeedlineError):
                if storage.read_bytes(os.path.join(path, _MARK)) == token.encode():
                    continue
            raise FeedlineError(
                f"This rank cannot see {path}, which rank 0 made for this job. All ranks need the "
                "same options, and one shared file system for the output and for --scratch."
            )

    def _clear(self) -> None:
        assert self.stage
        storage.remove(os.path.join(self.folder, _MARK))
        if self._scratch_root != self.stage.folder:
            storage.remove_folder(self._scratch_root)
        self.stage.clear()

    def _close(self, keep: bool) -> None:
        if self.stage:
            if not keep:
                with contextlib.suppress(OSError):
                    self._clear()
            self.stage.close(keep)

    def _has_work(self) -> bool:
        """Its own or, if it failed before it could look, an earlier attempt's."""
        if not os.path.isdir(self.scratch):
            return bool(self.stage and len(os.listdir(self.stage.folder)) > 1)
        return (
            any(name != _MARK and not name.endswith(".ledger") for name in os.listdir(self.scratch))
            or self._resumed
        )


@contextlib.contextmanager
def open_job(team: Team, output: str, targets: Sequence[str], identity: object) -> Iterator[Job]:
    """Scratch files stay only after a fault that another attempt might not meet."""
    job = Job(team, output, identity)
    try:
        job._check_shared(team.on_first(lambda: job._open(targets)))
        yield job
        team.group.barrier()
    except BaseException as error:
        job._close(keep=not isinstance(error, InputError) and job._has_work())
        raise
    job._close(keep=False)


def identity_of(blobs: Iterable[Blob]) -> list[Any]:
    return [(blob.path, blob.version, getattr(blob, "changed_ns", 0)) for blob in blobs]


class Phase(Generic[R]):
    def __init__(self, job: Job, attempt: str, done: list[R]) -> None:
        self._job, self._attempt = job, attempt
        self.done = done

    def run(
        self,
        title: str,
        total_bytes: int,
        function: Callable[[T], Iterable[R | None]],
        tasks: Iterable[T | None],
        files: Callable[[R], Iterable[str]] = lambda receipt: (),
        stop: Callable[[R], bool] = lambda receipt: False,
    ) -> list[R]:
        """Run this rank's tasks, and return all receipts. `files` hold the work of a receipt."""

        def note(receipt: R) -> bool:
            journal.add(receipt, files(receipt))
            return stop(receipt)

        team, resumed = self._job.team, sum(receipt.weight for receipt in self.done)
        journal = Journal(self._job.scratch, self._attempt, team.group.rank)
        with contextlib.closing(journal):
            receipts = team.run(
                title, total_bytes, function, tasks, resumed, note, flush=journal.close
            )
        return self.done + team.joined(receipts)


def _used_bytes(folder: str) -> int:
    files = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return sum(os.stat(path).st_blocks * 512 for path in files)
