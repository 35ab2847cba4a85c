"""S3, and servers that speak its protocol, as a store.

S3 has no folders, only keys with slashes. Consoles and file-system drivers mark a folder with an
empty object named `raw/`, `raw` or `raw_$folder$`. Such a marker is never a file here.
"""

import contextlib
import dataclasses
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence

from feedline.errors import FeedlineError, warn
from feedline.storage import s3, s3_blob
from feedline.storage.blobs import Blob
from feedline.storage.local_blob import LocalBlob
from feedline.storage.locks import Lock
from feedline.storage.paths import WILDCARD, path_matches
from feedline.storage.s3_client import MissingObject, Refusal
from feedline.storage.store import Listing, NameFilter


class S3Store:
    high_latency = True
    is_file_system = False

    def absolute(self, path: str) -> str:
        return path

    def real_path(self, path: str) -> str:
        return path

    def open_blob(self, path: str) -> Blob:
        """By a GET, because the refusal of a HEAD does not say why."""
        return self.open_start(path, 1)[0]

    def open_start(self, path: str, length: int) -> tuple[Blob, bytes]:
        blob, start = s3_blob.open_start(path, length)
        if blob.size == 0 and (path.endswith("/") or self.is_folder(path)):
            raise MissingObject(f"{path} is a folder, where a file is needed.", 404)
        return blob, start

    def find_start(self, path: str, length: int) -> tuple[Blob, bytes] | None:
        try:
            return self.open_start(path, length)
        except Refusal as refusal:
            if _is_absent(path, refusal):
                return None
            raise

    def exists(self, path: str) -> bool:
        return self.find_start(path, 1) is not None

    def is_folder(self, path: str) -> bool:
        try:
            return next(s3_blob.list_prefix(_as_prefix(path), page_keys=10), None) is not None
        except Refusal as refusal:
            if refusal.status == 403:  # reading the path as a file then works, or says why not
                return False
            raise

    def list_blobs(self, folder: str, keep: NameFilter) -> list[Blob]:
        prefix = _as_prefix(folder)
        blobs = _listing(prefix, recursive=True).blobs
        return [blob for blob in blobs if _is_kept(blob.path.removeprefix(prefix), keep)]

    def glob(self, folder: str, patterns: Sequence[str]) -> Listing:
        prefix = _as_prefix(folder)
        # MinIO refuses a prefix whose last part is "." or "..".
        name_start = WILDCARD.split(patterns[0])[0].rstrip(".")
        listing = _listing(prefix + name_start, recursive=len(patterns) > 1 or patterns[0] == "**")
        matches = [
            blob
            for blob in listing.blobs
            if path_matches(blob.path.removeprefix(prefix).split("/"), patterns)
        ]
        return dataclasses.replace(listing, blobs=matches)

    def write_bytes(self, path: str, content: bytes) -> None:
        s3.put(path, content)

    def write_blob(self, path: str, source: Blob) -> None:
        s3.upload(source, path)

    @contextlib.contextmanager
    def staged(self, path: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
            staged = os.path.join(folder, "staged")
            yield staged
            s3.upload(LocalBlob.open(staged), path)

    def needs_parts(self, size: int) -> bool:
        return size > s3.MIN_PART_BYTES

    def check_writable(self, folder: str) -> None:
        probe = f"{_as_prefix(folder)}.feedline-{secrets.token_hex(8)}.probe"
        try:
            s3.put(probe, b"")
        except Refusal as refusal:
            cause = str(refusal).removeprefix(f"{probe}: ")
            raise FeedlineError(f"Cannot write in {folder}: {cause}") from None
        try:
            s3.remove(probe)
        except Refusal as refusal:
            warn(f"Objects in {folder} can be written but not deleted. {refusal}")

    def try_lock(self, path: str) -> Lock | None:
        return Lock()  # S3 has no lock that ends with its process

    def remove(self, path: str) -> None:
        s3.remove(path)

    def remove_folder(self, folder: str) -> None:
        listed = list(s3_blob.list_prefix(_as_prefix(folder)))
        paths = [entry.path for entry in listed if isinstance(entry, Blob)]
        for path in sorted(paths):
            s3.remove(path)


def _as_prefix(folder: str) -> str:
    return folder.rstrip("/") + "/"


def _is_absent(path: str, refusal: Refusal) -> bool:
    """Whoever may not list a bucket gets 403, not 404, for a missing object."""
    if refusal.status == 403:
        try:
            next(s3_blob.list_prefix(path, page_keys=1), None)
        except Refusal as listing:
            return listing.code == refusal.code == "AccessDenied"
    return isinstance(refusal, MissingObject)


def _listing(prefix: str, recursive: bool) -> Listing:
    """The files and folders whose paths begin with `prefix`. Markers are left out."""
    entries = list(s3_blob.list_prefix(prefix, recursive))
    blobs = [entry for entry in entries if isinstance(entry, Blob)]
    folders = {entry for entry in entries if isinstance(entry, str)}
    for blob in blobs:
        folder = blob.path.rpartition("/")[0]
        while folder and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    files = [
        blob
        for blob in blobs
        if blob.size or not (blob.path in folders or blob.path.endswith("_$folder$"))
    ]
    return Listing(files, prefix, frozenset(folders))


def _is_kept(relative_path: str, keep: NameFilter) -> bool:
    """Ask about each folder on the way and then the file, as a walk of a local folder does."""
    folder = ""
    for name in relative_path.split("/")[:-1]:
        folder += name + "/"
        if not keep(folder):
            return False
    return keep(relative_path)
