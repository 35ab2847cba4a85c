"""What feedline needs from a place that keeps files."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from feedline.storage.blobs import Blob
from feedline.storage.locks import Lock

# Gets a path relative to the folder that is listed. That of a folder ends with "/".
NameFilter = Callable[[str], bool]


@dataclass(frozen=True)
class Listing:
    """The files that match a glob, and the folders that the search saw on its way."""

    blobs: list[Blob]
    listed_prefix: str | None = None  # the paths that begin with this were listed
    folders: frozenset[str] = frozenset()

    def may_have_folder(self, path: str) -> bool:
        """False if there is surely no such folder beside a match, which saves asking for it."""
        was_listed = self.listed_prefix is not None and path.startswith(self.listed_prefix)
        return not was_listed or path in self.folders


class Store(Protocol):
    """The functions of `feedline.storage` have the same names, and say more about each."""

    high_latency: bool
    is_file_system: bool  # other programs can open its paths, and a rename publishes a file

    def absolute(self, path: str) -> str: ...

    def real_path(self, path: str) -> str: ...

    def open_blob(self, path: str) -> Blob: ...

    def open_start(self, path: str, length: int) -> tuple[Blob, bytes]: ...

    def find_start(self, path: str, length: int) -> tuple[Blob, bytes] | None: ...

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def list_blobs(self, folder: str, keep: NameFilter) -> list[Blob]: ...

    def glob(self, folder: str, patterns: Sequence[str]) -> Listing: ...

    def write_bytes(self, path: str, content: bytes) -> None: ...

    def write_blob(self, path: str, source: Blob) -> None: ...

    def staged(self, path: str) -> AbstractContextManager[str]: ...

    def needs_parts(self, size: int) -> bool: ...

    def check_writable(self, folder: str) -> None: ...

    def try_lock(self, path: str) -> Lock | None: ...

    def remove(self, path: str) -> None: ...

    def remove_folder(self, folder: str) -> None: ...
