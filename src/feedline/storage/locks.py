"""The one lock between processes and threads: an `fcntl` lock on a regular file.

`flock` would not do: on GPFS it holds within one node only. We take the kind of `fcntl` lock that
belongs to the open file and not to the process. So two threads exclude each other, and closing
another descriptor of the same file releases nothing. A forked child closes its copies at once, and
so a lock ends with the process that took it, however that ends.
"""

import contextlib
import errno
import fcntl
import os
import struct
import sys
import threading
from typing import Self

from feedline.errors import FeedlineError, file_error


class LockingUnsupportedError(FeedlineError):
    """The file system has no locks."""


class Lock:
    """A lock that is held. This base class holds nothing, as for a store that has no locks."""

    def release(self, *, remove: bool = False) -> None:
        """Let go, and with `remove` delete the lock's file. A second call does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class FileLock(Lock):
    def __init__(self, path: str, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        """Only opens the file. Use `try_lock` or `wait_for_lock`."""
        self._path = path
        with _fork_guard:
            self.descriptor = os.open(path, flags, 0o666)
            _open_locks.add(self)

    def release(self, *, remove: bool = False) -> None:
        with _fork_guard:
            if self not in _open_locks:
                return
            _open_locks.remove(self)
            if remove:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
            # Closing would not be enough while a child that was just forked still has its copy.
            with contextlib.suppress(OSError):
                _set_lock(self.descriptor, fcntl.F_UNLCK, wait=False)
            os.close(self.descriptor)

    def _acquire(self, wait: bool, kind: int = fcntl.F_WRLCK) -> bool:
        try:
            _set_lock(self.descriptor, kind, wait)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise LockingUnsupportedError(
                f"{os.path.dirname(self._path)} cannot be locked ({error.strerror}). Use a file "
                "system that has locks; Lustre needs the mount option flock."
            ) from None
        return True

    def _was_removed(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self.descriptor), os.stat(self._path))
        except FileNotFoundError:
            return True


def try_lock(path: str) -> FileLock | None:
    """Lock the file at `path`, which is made if need be. None if another holds it."""
    return _lock(path, wait=False)


def wait_for_lock(path: str) -> FileLock:
    """Lock the file at `path`, as soon as no other holds it."""
    lock = _lock(path, wait=True)
    assert lock is not None
    return lock


def is_locked(path: str) -> bool:
    """Whether someone holds the lock now. It needs only the right to read the file."""
    try:
        with FileLock(path, os.O_RDONLY) as probe:
            return not probe._acquire(wait=False, kind=fcntl.F_RDLCK)
    except FileNotFoundError:
        return False


def _lock(path: str, wait: bool) -> FileLock | None:
    while True:
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            lock = FileLock(path)
        except OSError as error:
            raise file_error(error.filename or path, error) from None
        try:
            acquired = lock._acquire(wait)
            # The last holder may have removed the file after we opened it. Then we try a new one.
            if acquired and not lock._was_removed():
                return lock
        except BaseException:
            lock.release()
            raise
        lock.release()
        if not acquired and not wait:
            return None


def _set_lock(descriptor: int, kind: int, wait: bool) -> None:
    if sys.platform == "linux":
        request = struct.pack("h62x", kind)  # a `struct flock`; its zeros mean the whole file
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)
    else:  # on macOS, `flock` is the lock that belongs to the open file
        operation = fcntl.LOCK_UN if kind == fcntl.F_UNLCK else fcntl.LOCK_EX
        fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)


def _close_in_child() -> None:
    for lock in _open_locks:
        os.close(lock.descriptor)
    _open_locks.clear()
    _fork_guard.release()


_open_locks: set[FileLock] = set()
_fork_guard = threading.Lock()  # no fork comes between opening a lock's file and noting it
os.register_at_fork(
    before=_fork_guard.acquire, after_in_parent=_fork_guard.release, after_in_child=_close_in_child
)
