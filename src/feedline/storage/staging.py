"""Where an output is built, and how it then takes its place.

A stage is a locked local folder: `OUTPUT.partial` beside a local output, so that publishing is
renaming, or a scratch folder for an output on S3. Of the files that are published together the
last is the one whose presence says that all are there. It is the first old one to go and the last
new one to come, so a reader sees the old output, none, or the new.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from feedline import storage
from feedline.errors import FeedlineError
from feedline.storage import local
from feedline.storage.blobs import file_error

Move = tuple[
    str, str
]  # staged file or folder, and target; with nothing staged the target just goes

_LOCK, _MOVES, _OLD, _OWNER = "feedline.lock", "moves.json", "old", "owner"


def scratch_folder(output: str, scratch: str | None) -> str:
    name = hashlib.blake2b(os.fsencode(output), digest_size=8).hexdigest()
    return os.path.join(os.path.abspath(scratch or tempfile.gettempdir()), f"feedline-{name}")


def stage_folder(output: str, scratch: str | None) -> str:
    return scratch_folder(output, scratch) if storage.is_remote(output) else output + ".partial"


class StagingFolder:
    """Held by one process. Taking it completes a publishing that a kill cut short."""

    def __init__(self, output: str, scratch: str | None = None) -> None:
        self.output = output
        self.folder = stage_folder(output, scratch)
        self._remote_lock = output + ".lock"
        try:
            self._lock = self._take_lock()
            if os.path.exists(self._path(_MOVES)):
                self._rename(json.loads(storage.read_bytes(self._path(_MOVES))))
        except OSError as error:
            raise file_error(error.filename or self.folder, error) from None

    def check_free(self, target: str, overwrite: bool) -> None:
        """A local output is replaced, as by any command; one on S3 only on request."""
        if not storage.is_remote(target):
            if os.path.isdir(target):
                raise FeedlineError(f"{target} is a folder. Name an output inside it.")
        elif not overwrite and storage.exists(target) and not self._holds_remote_lock():
            raise FeedlineError(
                f"{target} already exists. To replace it, add --overwrite (in Python, "
                "overwrite=True)."
            )

    def publish(
        self,
        moves: Sequence[Move],
        overwrite: bool,
        uploaded: Mapping[str, Callable[[], None]] | None = None,
    ) -> None:
        """`uploaded` has, for staged files whose parts are on S3 already, what makes them show."""
        if storage.is_remote(self.output):
            self._publish_remote(moves, overwrite, uploaded or {})
            return
        for staged, _ in files_of(moves):
            local.sync(staged)
        plan = [(staged if os.path.exists(staged) else "", target) for staged, target in moves]
        storage.write_bytes(self._path(_MOVES), json.dumps(plan).encode())
        self._rename(plan)

    def clear(self) -> None:
        """Remove all work, and keep the lock."""
        for name in set(os.listdir(self.folder)) - {_LOCK, _OWNER, _MOVES, _OLD}:
            path = self._path(name)
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def close(self, keep: bool = False) -> None:
        if not keep and not os.path.exists(self._path(_MOVES)):
            with contextlib.suppress(OSError):
                self.clear()
                storage.remove(self._path(_OWNER))
                storage.remove_folder(self._path(_OLD))
                os.unlink(self._path(_LOCK))  # last: it marks the folder as ours
                os.rmdir(self.folder)
        self._lock.close()

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _take_lock(self) -> BinaryIO:
        while True:
            os.makedirs(self.folder, exist_ok=True)
            if (names := os.listdir(self.folder)) and _LOCK not in names:
                raise FeedlineError(f"{self.folder} is in the way: feedline did not make it.")
            lock = open(self._path(_LOCK), "ab")  # noqa: SIM115
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                lock.close()
                if isinstance(error, BlockingIOError):
                    raise FeedlineError(
                        f"Another job is writing {self.output}. Wait, or name another output."
                    ) from None
                raise FeedlineError(
                    f"{self.folder} cannot be locked ({error.strerror}). Use a file system that "
                    "has locks; Lustre needs the mount option flock."
                ) from None
            with contextlib.suppress(FileNotFoundError):  # its last holder may have removed it
                if os.path.samestat(os.fstat(lock.fileno()), os.stat(self._path(_LOCK))):
                    return lock
            lock.close()

    def _rename(self, moves: Sequence[Move]) -> None:
        """Safe to repeat after a kill. An error puts the old output back."""
        pending = [(new, target) for new, target in moves if not new or os.path.exists(new)]
        os.makedirs(self._path(_OLD), exist_ok=True)
        aside = [
            (target, os.path.join(self._path(_OLD), os.path.basename(target)))
            for _, target in reversed(pending)
            if len(moves) > 1 and os.path.lexists(target)
        ]
        done: list[Move] = []
        try:
            for source, target in aside + [move for move in pending if move[0]]:
                os.replace(source, target)
                done.append((source, target))
        except OSError as error:
            for source, target in reversed(done):
                os.replace(target, source)
            if len(pending) == len(moves) and not os.listdir(self._path(_OLD)):
                os.unlink(self._path(_MOVES))
            raise file_error(self.output, error) from None
        local.sync(os.path.dirname(self.folder))
        shutil.rmtree(self._path(_OLD))
        os.unlink(self._path(_MOVES))

    def _publish_remote(
        self, moves: Sequence[Move], overwrite: bool, uploaded: Mapping[str, Callable[[], None]]
    ) -> None:
        def show(move: Move) -> None:
            uploaded[move[0]]() if move[0] in uploaded else storage.copy_file(*move)

        *first, last = files_of(moves)
        self.check_free(last[1], overwrite)
        if not self._holds_remote_lock():
            self._lock_remote(last[1], overwrite)
        with ThreadPoolExecutor(8) as threads:
            if first:
                storage.remove(last[1])
            for staged, target in moves:
                if not os.path.isfile(staged):
                    storage.remove_folder(target)
            list(threads.map(show, first))
        show(last)
        storage.remove(self._remote_lock)

    def _holds_remote_lock(self) -> bool:
        """Whether an earlier attempt's lock is still on S3. Only then is what lies there ours."""
        if not os.path.exists(self._path(_OWNER)):
            return False
        owner = storage.read_bytes(self._path(_OWNER))
        found = storage.find_start(self._remote_lock, len(owner))
        return found is not None and found[1] == owner

    def _lock_remote(self, target: str, overwrite: bool) -> None:
        """Jobs with different stages meet only on S3."""
        from feedline.storage import s3

        lock, owner = self._remote_lock, secrets.token_hex(16).encode()
        storage.write_bytes(self._path(_OWNER), owner)
        if not s3.put_if_absent(lock, owner) and not self._holds_remote_lock():
            os.unlink(self._path(_OWNER))
            raise FeedlineError(
                f"Another job is publishing {self.output}. If that job has died, remove {lock}."
            )
        if not overwrite and storage.exists(target):  # another job won by a moment
            os.unlink(self._path(_OWNER))
            storage.remove(lock)
            self.check_free(target, overwrite)


def files_of(moves: Sequence[Move]) -> list[Move]:
    """The same moves, file by file."""
    files = []
    for staged, target in moves:
        if os.path.isfile(staged):
            files.append((staged, target))
        else:
            inside = storage.list_blobs(staged)
            files += [(blob.path, target + blob.path.removeprefix(staged)) for blob in inside]
    return files
