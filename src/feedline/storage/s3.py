"""Writing objects to S3: whole, or in parts that several processes may send."""

import base64
import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.errors import FeedlineError
from feedline.storage.blobs import Blob
from feedline.storage.s3_blob import open_start
from feedline.storage.s3_bucket import is_directory_bucket
from feedline.storage.s3_checksums import etag_of_parts
from feedline.storage.s3_client import MissingObject, Refusal, call, split_path
from feedline.threads import map_all

MAX_PARTS = 10_000
MIN_PART_BYTES = 16 << 20

_UPLOAD_THREADS = 4


def put(path: str, content: bytes) -> None:
    call(path, "put_object", **_body_arguments(path, content))


def put_if_absent(path: str, content: bytes) -> None:
    """Write the object unless there is one. Read it afterwards to learn whose it is.

    Google Cloud Storage and B2 have no such condition for a PUT. There it writes in any case, so
    look beforehand, and know that two writers that come within a moment may both write.
    """
    try:
        call(path, "put_object", IfNoneMatch="*", **_body_arguments(path, content))
    except Refusal as refusal:
        if refusal.status in (400, 501):
            put(path, content)
        elif refusal.status != 412:
            raise


def remove(path: str) -> None:
    with contextlib.suppress(MissingObject):  # Google Cloud Storage says so, where AWS does not
        call(path, "delete_object")


def upload(source: Blob, path: str) -> None:
    if source.size <= MIN_PART_BYTES:
        put(path, source.read(0, source.size))
        return
    multipart = Upload.begin(path, source.size)
    try:
        etags = map_all(
            lambda part: multipart.send(part, source), multipart.parts, _UPLOAD_THREADS, writes=True
        )
        multipart.finish(etags)
    except BaseException:
        multipart.abort()
        raise


@dataclass(frozen=True)
class Upload:
    """A multipart upload. Any process may send parts, and nothing shows until `finish`."""

    path: str
    size: int
    id: str

    @classmethod
    def begin(cls, path: str, size: int) -> "Upload":
        return cls(path, size, call(path, "create_multipart_upload")["UploadId"])

    @property
    def parts(self) -> range:
        return range(max(-(-self.size // self._part_bytes), 1))

    def span(self, part: int) -> tuple[int, int]:
        """The offset and the length of a part."""
        offset = part * self._part_bytes
        return offset, min(self._part_bytes, self.size - offset)

    def send(self, part: int, source: Blob) -> str:
        """Upload one part of `source`, and return its ETag."""
        body = _body_arguments(self.path, source.read(*self.span(part)))
        answer = call(self.path, "upload_part", UploadId=self.id, PartNumber=part + 1, **body)
        return str(answer["ETag"])

    def is_open(self) -> bool:
        try:
            call(self.path, "list_parts", UploadId=self.id, MaxParts=1)
        except Refusal as refusal:
            return refusal.status != 404
        return True

    def finish(self, etags: Sequence[str]) -> None:
        parts = {"Parts": [{"PartNumber": n + 1, "ETag": etag} for n, etag in enumerate(etags)]}
        try:
            call(self.path, "complete_multipart_upload", UploadId=self.id, MultipartUpload=parts)
        except Refusal as refusal:
            # An earlier try, whose reply was lost, may have gone through.
            if refusal.status != 404 or not self.is_finished(etags):
                raise

    def is_finished(self, etags: Sequence[str]) -> bool:
        """Whether the object now there is made of these parts, as far as its ETag tells."""
        try:
            digests = [bytes.fromhex(etag.strip('"')) for etag in etags]
            blob, _ = open_start(self.path, 1)
        except (ValueError, Refusal):
            return False
        return blob.version.strip('"') == etag_of_parts(digests)

    def abort(self) -> None:
        """One try only, as it may follow Ctrl-C. A bucket's lifecycle rule frees what stays."""
        with contextlib.suppress(FeedlineError):
            call(self.path, "abort_multipart_upload", retry=False, UploadId=self.id)

    @property
    def _part_bytes(self) -> int:
        return max(MIN_PART_BYTES, -(-self.size // MAX_PARTS))


def _body_arguments(path: str, content: bytes) -> dict[str, Any]:
    """The content, with a checksum for the server to verify."""
    if is_directory_bucket(split_path(path)[0]):  # it takes no MD5; the signature has a SHA-256
        return {"Body": content}
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}
