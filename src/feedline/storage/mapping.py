"""A file mapped into memory, with a check that it is still what was mapped.

A mapping follows its file: after an overwrite it shows the new bytes, and reading past a cut kills
the process with SIGBUS. So readers call `check` before they read, and copy what they hand on.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import BinaryIO

from feedline.errors import FeedlineError, changed_error


class CannotMapError(FeedlineError):
    """Some network file systems cannot map files."""


class MappedFile:
    def __init__(
        self, path: str, file: BinaryIO, size: int, verify: Callable[[int], None] | None = None
    ) -> None:
        """Takes over `file`. `verify` gets its descriptor, and raises if the content changed."""
        weakref.finalize(self, file.close)
        self._path = path
        self._descriptor = file.fileno()
        self._size = size
        self._verify = verify
        self.content: mmap.mmap | bytes = b""  # an empty file cannot be mapped
        try:
            if size:
                self.content = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        except ValueError:  # the file is shorter than `size`
            raise changed_error(path) from None
        except OSError as error:
            raise CannotMapError(f"{path} cannot be mapped: {error.strerror}.") from None

    def check(self) -> None:
        """Raise if the file was overwritten or cut. It costs one `fstat`."""
        if self._verify:
            self._verify(self._descriptor)
        elif os.fstat(self._descriptor).st_size != self._size:
            raise changed_error(self._path)
