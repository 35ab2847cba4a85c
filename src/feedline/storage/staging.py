"""Where an output is built, and how it then takes its place.

A staging folder is local and locked: `OUTPUT.partial` beside a local output, so that publishing is
renaming, or a scratch folder for an output on S3. Of the files that are published together, the
last is the one whose presence says that all are there. It is the first old one to go and the last
new one to come, so a reader sees the old output, none, or the new.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from feedline import storage
from feedline.errors import FeedlineError, file_error
from feedline.storage import locks
from feedline.storage.moves import OLD_FOLDER, PLAN_FILE, Move, RenamingPublisher, files_of

if TYPE_CHECKING:
    from feedline.storage.s3_publishing import S3Publisher

__all__ = ["Move", "StagingFolder", "files_of", "scratch_folder", "stage_folder"]

_LOCK_FILE = "feedline.lock"
_TOKEN_FILE = "owner"


def scratch_folder(output: str, scratch: str | None) -> str:
    """The output's own folder inside `scratch`, by default inside the temporary folder."""
    name = hashlib.blake2b(os.fsencode(output), digest_size=8).hexdigest()
    return os.path.join(os.path.abspath(scratch or tempfile.gettempdir()), f"feedline-{name}")


def stage_folder(output: str, scratch: str | None) -> str:
    """The path of the output's staging folder."""
    if storage.store_of(output).is_file_system:
        return output + ".partial"
    return scratch_folder(output, scratch)


class StagingFolder:
    """Held by one process. Taking it completes a publishing that a kill cut short.

    It also shows that the output can be written, before any work is done.
    """

    def __init__(self, output: str, scratch: str | None = None) -> None:
        self.output = output
        self.folder = stage_folder(output, scratch)
        self._publisher: RenamingPublisher | S3Publisher
        if storage.store_of(output).is_file_system:
            self._publisher = RenamingPublisher(output, self.folder)
        else:
            from feedline.storage import s3_publishing

            storage.check_writable(storage.parent(output))
            self._publisher = s3_publishing.S3Publisher(output, self._path(_TOKEN_FILE))
        try:
            with contextlib.ExitStack() as on_failure:
                self._lock = on_failure.enter_context(self._take_lock())
                self._publisher.recover()
                on_failure.pop_all()
        except OSError as error:
            raise file_error(error.filename or self.folder, error) from None

    def check_free(self, target: str, overwrite: bool) -> None:
        """A local output is replaced, as by any command; one on S3 only with `overwrite`."""
        self._publisher.check_free(target, overwrite)

    def publish(
        self,
        moves: Sequence[Move],
        overwrite: bool,
        uploaded: Mapping[str, Callable[[], None]] | None = None,
    ) -> None:
        """`uploaded` has, for each staged file whose parts are on S3, the call that joins them."""
        self._publisher.publish(moves, overwrite, uploaded or {})

    def clear(self) -> None:
        """Remove all work, and keep the lock."""
        for name in set(os.listdir(self.folder)) - {_LOCK_FILE, _TOKEN_FILE, PLAN_FILE, OLD_FOLDER}:
            path = self._path(name)
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def close(self, keep: bool = False) -> None:
        """Release the folder, and remove it unless it is to be kept or publishing is half done."""
        if not keep and not os.path.exists(self._path(PLAN_FILE)):
            with contextlib.suppress(OSError):
                self.clear()
                storage.remove(self._path(_TOKEN_FILE))
                storage.remove_folder(self._path(OLD_FOLDER))
                # The lock's file goes last, because it marks the folder as ours. It is closed
                # before the folder goes, because NFS keeps an open file under another name.
                self._lock.release(remove=True)
                os.rmdir(self.folder)
        self._lock.release()

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _take_lock(self) -> locks.Lock:
        os.makedirs(self.folder, exist_ok=True)
        names = os.listdir(self.folder)
        if names and _LOCK_FILE not in names:
            raise FeedlineError(f"{self.folder} is in the way: feedline did not make it.")
        lock = locks.try_lock(self._path(_LOCK_FILE))
        if lock is None:
            raise FeedlineError(
                f"Another job is writing {self.output}. Wait, or name another output."
            )
        return lock
