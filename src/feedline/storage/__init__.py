"""Named bytes: reading, finding, writing and locking files. Only this package knows local from S3.

A path is a string, local or `s3://bucket/key`. Most functions here pass it to the `Store` that it
belongs to. Other packages say what they need, and never ask which store that is.
"""

from contextlib import AbstractContextManager

from feedline.errors import FeedlineError, MissingFileError
from feedline.storage.blobs import Blob
from feedline.storage.local_store import LocalStore
from feedline.storage.locks import Lock
from feedline.storage.paths import (
    S3_SCHEME,
    PathLike,
    as_path,
    is_bucket,
    is_pattern,
    join,
    parent,
    resolve,
    split_pattern,
)
from feedline.storage.store import Listing, NameFilter, Store

__all__ = ["PathLike", "as_path", "is_bucket", "is_pattern", "join", "parent", "resolve"]


def store_of(path: str) -> Store:
    """The store that a path belongs to. Only the modules of this package may ask."""
    if path.startswith(S3_SCHEME):
        from feedline.storage.s3_store import S3Store  # boto3 is slow to import

        return S3Store()
    return LocalStore()


def absolute(path: str) -> str:
    return store_of(path).absolute(path)


def real_path(path: str) -> str:
    """The one spelling of a path, with links followed: for telling whether two are the same."""
    return store_of(path).real_path(path)


def has_high_latency(path: str) -> bool:
    """Whether each request waits for a server, so that it pays to make many at once."""
    return store_of(path).high_latency


def allows_side_files(path: str) -> bool:
    """Whether a reader may leave an index beside this file unasked. It never writes to a bucket."""
    return store_of(path).is_file_system


def require_file_system(path: str, message: str) -> None:
    """Raise `message` unless `os` functions and other programs can use the path."""
    if not store_of(path).is_file_system:
        raise FeedlineError(message)


def open_blob(path: str) -> Blob:
    """The file as it is now. Raises `MissingFileError` if there is none."""
    return store_of(path).open_blob(path)


def open_start(path: str, length: int) -> tuple[Blob, bytes]:
    """A blob and its first `length` bytes at most. On S3 that is one request."""
    return store_of(path).open_start(path, length)


def find_start(path: str, length: int) -> tuple[Blob, bytes] | None:
    """As `open_start`, but None where there is no such file."""
    return store_of(path).find_start(path, length)


def read_bytes(path: str, limit: int = 1 << 30) -> bytes:
    blob, start = open_start(path, 1 << 20)
    return read_rest(blob, start, limit)


def read_rest(blob: Blob, start: bytes, limit: int) -> bytes:
    """The whole of a blob whose `start` has been read."""
    if blob.size > limit:
        raise FeedlineError(f"{blob.path} has {blob.size:,} bytes; the limit is {limit:,}.")
    return start + blob.read(len(start), blob.size - len(start))


def exists(path: str) -> bool:
    """Whether there is a file at `path`. A folder does not count."""
    return store_of(path).exists(path)


def is_folder(path: str) -> bool:
    return store_of(path).is_folder(path)


def list_blobs(folder: str, keep: NameFilter = lambda name: True) -> list[Blob]:
    """All files in and below a folder, in code-point order of their paths.

    `keep` is asked about each file and each folder, by its path relative to `folder`; that of a
    folder ends with "/". What it refuses is not opened, and so cannot cause an error.
    """
    return sorted(store_of(folder).list_blobs(folder, keep), key=lambda blob: blob.path)


def glob_listing(pattern: str, base: str | None = None) -> Listing:
    """The files that match, in code-point order. `*` stays inside a folder, and `**` does not.

    A relative pattern starts at the folder `base`, whose name is taken literally.
    """
    folder, patterns = split_pattern(pattern, base)
    listing = store_of(folder).glob(folder, patterns)
    listing.blobs.sort(key=lambda blob: blob.path)
    return listing


def glob_blobs(pattern: str, base: str | None = None) -> list[Blob]:
    return glob_listing(pattern, base).blobs


def glob(pattern: str, base: str | None = None) -> list[str]:
    return [blob.path for blob in glob_blobs(pattern, base)]


def expand(pattern: str, base: str | None = None) -> list[str]:
    """The file of that very name, or else the files that match it as a glob.

    A name without wildcards is returned even if there is no such file: opening it says why not.
    A glob that matches nothing raises `MissingFileError`.
    """
    path = resolve(pattern, base)
    if not is_pattern(pattern) or exists(path):
        return [path]
    if paths := glob(pattern, base):
        return paths
    raise MissingFileError(f"{path} matches no file.")


def write_bytes(path: str, content: bytes) -> None:
    """Replace the file in one step, making its folder if need be."""
    store_of(path).write_bytes(path, content)


def staged(path: str) -> AbstractContextManager[str]:
    """A local path for another library to write. It replaces `path` if the block succeeds."""
    return store_of(path).staged(path)


def needs_parts(path: str, size: int) -> bool:
    """Whether a file of this size reaches `path` by a multipart upload, which ranks can share."""
    return store_of(path).needs_parts(size)


def check_writable(folder: str) -> None:
    """Raise now if files cannot be written in `folder`, which need not exist. Leaves nothing."""
    store_of(folder).check_writable(folder)


def try_lock(path: str) -> Lock | None:
    """Lock the file at `path` until it is released or this process ends. None if it is held.

    S3 has no such locks, so there the lock is always given and holds nothing.
    """
    return store_of(path).try_lock(path)


def copy_file(source: str, target: str) -> None:
    """Replace `target` in one step. Either side may be on S3."""
    store_of(target).write_blob(target, open_blob(source))


def copy_folder(source: str, target: str) -> None:
    """Copy file by file. What else is in `target` stays."""
    root = absolute(source).rstrip("/") + "/"
    for blob in list_blobs(source):
        name = blob.path.removeprefix(root)
        if name.startswith("/") or ".." in name.split("/"):
            raise FeedlineError(f"{blob.path}: a copy of this key would land outside {target}.")
        copy_file(blob.path, join(target, name))


def remove(path: str) -> None:
    """Remove a file, if it is there."""
    store_of(path).remove(path)


def remove_folder(folder: str) -> None:
    """Remove a folder and all in it, if it is there."""
    store_of(folder).remove_folder(folder)
