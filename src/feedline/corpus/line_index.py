"""Where each record of a plain text file starts, and on which line.

The index is a hidden file beside the data or, where that cannot be written, an entry of the cache.
Its stamp says which content it describes.
"""

import contextlib
import os
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.corpus.blocks import open_corpus
from feedline.corpus.inputs import Input
from feedline.corpus.lines import Lines
from feedline.errors import FeedlineError
from feedline.storage import local
from feedline.storage.cache import Cache
from feedline.storage.mapping import MappedFile
from feedline.storage.versioned import check_version

VERSION = 1
ENTRY = np.dtype([("offset", "<u8"), ("line", "<u8")])
HEADER = struct.Struct("<8sQQ16s")  # magic, version, records, stamp

_MAGIC = b"FEEDLINE"
_MAPPED_BYTES = 1 << 20  # a mapping holds descriptors, which thousands of small files cannot afford


@dataclass(frozen=True)
class Entries:
    """The content of an index. Call `check` before reading the array, which may be mapped."""

    array: NDArray[Any]
    location: str | None = None  # the index's path, or the cache's; None if it is stored nowhere
    mapped: MappedFile | None = None

    def check(self) -> None:
        if self.mapped:
            self.mapped.check()


@dataclass(frozen=True)
class LineIndex:
    """The index that one version of a file should have."""

    entry: Input
    stamp: bytes
    cache: Cache

    @classmethod
    def of(cls, entry: Input, cache: Cache) -> "LineIndex":
        return cls(entry, entry.blob.stamp(), cache)

    @property
    def path(self) -> str:
        folder, name = os.path.split(self.entry.path)
        return storage.join(folder, f".{name}.index")

    @property
    def cache_key(self) -> str:
        return f"line index {VERSION} {self.stamp.hex()}"

    def header(self, records: int) -> bytes:
        return HEADER.pack(_MAGIC, VERSION, records, self.stamp)

    def find(self) -> Entries | None:
        """A stale or damaged index counts as none."""
        beside = None
        with contextlib.suppress(OSError, FeedlineError):  # such as another user's file
            beside = storage.find_start(self.path, HEADER.size)
        if beside and self._fits(beside[1], beside[0].size):
            with contextlib.suppress(FeedlineError):  # another process has just replaced it
                return self._load(beside[0].open_local(self.cache), self.path)
        if cached := self.cache.find(self.cache_key):
            return self._load(cached, self.cache.folder)
        return None

    def build(self, beside: bool) -> Entries:
        """Index the file in this process, and keep the result if there is anywhere to keep it."""
        array = scan(self.entry)
        content = self.header(len(array)) + array.tobytes()
        if beside:
            with contextlib.suppress(FeedlineError):
                storage.write_bytes(self.path, content)
                return Entries(array, self.path)
        with contextlib.suppress(FeedlineError):
            self.put_in_cache(len(content), lambda file: local.write_at(file, 0, content))
            return Entries(array, self.cache.folder)
        return Entries(array)

    def put_in_cache(self, size: int, fill: Callable[[int], Any]) -> None:
        self.cache.get(self.cache_key, f"The index of {self.entry.path}", size, fill).close()

    def _fits(self, header: bytes, size: int) -> bool:
        """Whether a file with this header and size is the whole index of this very content."""
        if len(header) < HEADER.size or not header.startswith(_MAGIC):
            return False
        _, version, records, stamp = HEADER.unpack(header)
        check_version(max(version, 1), VERSION, self.path)
        return bool(stamp == self.stamp and size == HEADER.size + records * ENTRY.itemsize)

    def _load(self, file: BinaryIO, location: str) -> Entries | None:
        """Takes over `file`."""
        size = os.fstat(file.fileno()).st_size
        mapped = MappedFile(location, file, size) if size >= _MAPPED_BYTES else None
        if mapped:
            content = mapped.content
        else:
            with file:
                content = file.read()
        if not self._fits(content[: HEADER.size], size):
            return None
        return Entries(np.frombuffer(content, ENTRY, offset=HEADER.size), location, mapped)


def scan(entry: Input) -> NDArray[Any]:
    """The entries of a whole file."""
    corpus = open_corpus([entry])
    return join_entries((block.offset, corpus.lines_of(block)) for block in corpus.all_blocks())


def join_entries(blocks: Iterable[tuple[int, Lines]]) -> NDArray[Any]:
    """The entries of consecutive blocks, each given by its offset and its lines.

    Line numbers count from the first block's start.
    """
    parts = [np.zeros(0, ENTRY)]
    lines_before = 0
    for offset, lines in blocks:
        entries = np.empty(len(lines.starts), ENTRY)
        entries["offset"] = offset + lines.starts
        entries["line"] = lines_before + lines.numbers
        parts.append(entries)
        lines_before += lines.total
    return np.concatenate(parts)
