"""A folder of whole files, named by what they hold, limited in size and shared by any processes.

An entry is filled as a part file, which its writer keeps locked, and appears by a rename. So many
workers cause one download, and a part file without a lock is a killed writer's, which the next
filling removes. Only names of the cache's own pattern are ever deleted. A process that has an entry
open or mapped keeps it, even if another evicts it.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from typing import BinaryIO

from feedline.errors import FeedlineError, file_error
from feedline.storage import locks
from feedline.storage.sizes import parse_bytes
from feedline.threads import pause

_OURS = re.compile(r"feedline-[0-9a-f]{40}\.(?:entry|(?P<reserved>\d+)\.part)")


def default_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("FEEDLINE_CACHE_DIR") or os.path.join(home, "feedline")


class Cache:
    def __init__(self, folder: str | None = None, limit_bytes: int | None = None) -> None:
        self.folder = folder or default_folder()
        if "://" in self.folder:
            raise FeedlineError(f"The cache must be a local folder, not {self.folder}.")
        self.limit_bytes = limit_bytes or parse_bytes(
            os.environ.get("FEEDLINE_CACHE_SIZE") or "64G", "FEEDLINE_CACHE_SIZE"
        )

    def find(self, key: str) -> BinaryIO | None:
        try:
            file = open(self._path(key) + ".entry", "rb")  # noqa: SIM115
        except OSError:
            return None
        with contextlib.suppress(OSError):  # another user's entry
            os.utime(file.fileno())
        return file

    def get(self, key: str, name: str, size: int, fill: Callable[[int], None]) -> BinaryIO:
        """The entry, opened. If it is missing, `fill` writes its `size` bytes to a descriptor."""
        if file := self._find_whole(key, size):
            return file
        if size > self.limit_bytes:
            raise FeedlineError(
                f"{name} needs {size:,} bytes in the cache {self.folder}, whose limit is "
                f"{self.limit_bytes:,}. Raise FEEDLINE_CACHE_SIZE."
            )
        part = f"{self._path(key)}.{size}.part"
        try:
            while True:
                with self._locked():
                    if file := self._find_whole(key, size):
                        return file
                    if not locks.is_locked(part) and self._make_room(size):
                        part_lock = locks.wait_for_lock(part)
                        break
                pause(0.05)
        except (OSError, FeedlineError) as error:
            raise self._folder_error(error) from None
        try:
            return self._fill(part_lock, fill, part, self._path(key) + ".entry")
        except OSError as error:
            raise self._folder_error(error) from None

    def _fill(
        self, part_lock: locks.FileLock, fill: Callable[[int], None], part: str, entry: str
    ) -> BinaryIO:
        with part_lock:
            try:
                fill(part_lock.descriptor)
                os.fsync(part_lock.descriptor)
                with self._locked():
                    os.replace(part, entry)
                    return open(entry, "rb")
            except BaseException:
                with self._locked(), contextlib.suppress(FileNotFoundError):
                    os.unlink(part)
                raise

    def _folder_error(self, error: Exception) -> FeedlineError:
        cause = file_error(self.folder, error) if isinstance(error, OSError) else error
        return FeedlineError(f"{cause} Set FEEDLINE_CACHE_DIR to another folder.")

    def _find_whole(self, key: str, size: int) -> BinaryIO | None:
        file = self.find(key)
        if file and os.fstat(file.fileno()).st_size != size:
            file.close()
            return None
        return file

    def _path(self, key: str) -> str:
        digest = hashlib.blake2b(os.fsencode(key), digest_size=20).hexdigest()
        return os.path.join(self.folder, f"feedline-{digest}")

    def _locked(self) -> locks.Lock:
        """Held while names come and go, so that the limit holds; never during a download."""
        return locks.wait_for_lock(os.path.join(self.folder, "feedline.lock"))

    def _make_room(self, size: int) -> bool:
        """Evict the least recently used entries. False if fillings under way leave no room."""
        entries = []
        for file in os.scandir(self.folder):
            if not (ours := _OURS.fullmatch(file.name)):
                continue
            if not ours["reserved"]:
                entries.append(file)
            elif locks.is_locked(file.path):
                size += int(ours["reserved"])
            else:
                os.unlink(file.path)
        if size > self.limit_bytes:
            return False
        for file in sorted(entries, key=lambda file: file.stat().st_mtime_ns, reverse=True):
            if size + file.stat().st_size > self.limit_bytes:
                os.unlink(file.path)
            else:
                size += file.stat().st_size
        return True
