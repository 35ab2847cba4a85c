"""Objects in S3. Every read is checked for its place, its length and the object's version."""

import base64
import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import xxhash

from feedline.errors import FeedlineError
from feedline.storage.blobs import Blob, changed_error
from feedline.storage.cache import Cache
from feedline.storage.connections import BadReply
from feedline.storage.mapping import MappedFile
from feedline.storage.s3_bucket import Bucket
from feedline.storage.s3_client import MissingObject, Refusal, request, split
from feedline.threads import map_all

MAX_PARTS = 10_000
MIN_PART_BYTES = 16 << 20

_WRONG_RANGE = "the server did not send the Range that was asked for"


@dataclass(frozen=True)
class S3Blob(Blob):
    """Its `version` is the object's ETag."""

    high_latency = True

    def open_local(self, cache: Cache) -> BinaryIO:
        return cache.fetch(self)

    def map_local(self, cache: Cache) -> MappedFile:
        # An entry of the cache is never written again, so its size is all that there is to check.
        return MappedFile(self.path, cache.fetch(self), self.size)

    def stamp(self) -> bytes:
        return xxhash.xxh3_128_digest(os.fsencode(f"{self.path} {self.size} {self.version}"))

    @property
    def portable_version(self) -> str:
        return self.version

    def _read(self, offset: int, length: int) -> bytes:
        wanted = f"{offset}-{offset + length - 1}"

        def get(bucket: Bucket, key: str) -> bytes:
            reply = bucket.get(key, f"bytes={wanted}", self.version)
            if reply.headers.get("etag", self.version).strip('"') != self.version.strip('"'):
                reply.close()
                raise self._changed()
            whole = reply.status == 200 and length == self.size
            if not whole and reply.headers.get("content-range") != f"bytes {wanted}/{self.size}":
                reply.close()
                raise BadReply(_WRONG_RANGE)
            return _body(reply.read(), length)

        try:
            return request(self.path, get, seen_before=True)
        except Refusal as refusal:
            if refusal.status in (412, 416):
                raise self._changed() from None
            raise

    def _changed(self) -> FeedlineError:
        return changed_error(self.path, " (its ETag differs)")


def _body(content: bytes, length: int) -> bytes:
    if len(content) != length:
        raise BadReply(f"the reply had {len(content):,} of {length:,} bytes")
    return content


def open_start(path: str, length: int) -> tuple[Blob, bytes]:
    """The object and its first `length` bytes at most, in one request."""

    def get(bucket: Bucket, key: str) -> tuple[Blob, bytes]:
        reply = bucket.get(key, f"bytes=0-{length - 1}", None)
        span = re.fullmatch(r"bytes 0-\d+/(\d+)", reply.headers.get("content-range", ""))
        size = int(span[1] if span else reply.headers.get("content-length", length + 1))
        if not span and (reply.status != 200 or size > length):
            reply.close()
            raise BadReply(_WRONG_RANGE)
        if "etag" not in reply.headers:
            reply.close()
            raise BadReply("the reply had no ETag, which every S3 server sends")
        return S3Blob(path, size, reply.headers["etag"]), _body(reply.read(), min(size, length))

    if not split(path)[1].strip("/"):
        raise MissingObject(f"{path} is a bucket, where a file is needed.", 404)
    try:
        return request(path, get)
    except Refusal as refusal:
        if refusal.status != 416:  # an empty object has no first byte
            raise
    head = _call(path, "head_object")
    blob = S3Blob(path, head["ContentLength"], head["ETag"])
    return blob, blob.read(0, min(blob.size, length))


def _call(path: str, method: str, **arguments: Any) -> Any:
    return request(
        path,
        lambda bucket, key: getattr(bucket.client, method)(
            Bucket=bucket.name, Key=key, **arguments
        ),
    )


def open_blob(path: str) -> Blob:
    """By a GET, not a HEAD, whose refusals carry no cause."""
    return open_start(path, 1)[0]


def is_absent(path: str, refusal: Refusal) -> bool:
    """Whoever may not list a bucket gets 403, not 404, for a missing object."""
    if refusal.status == 403:
        try:
            next(list_prefix(path, page_keys=1), None)
        except Refusal as listing:
            return listing.code == refusal.code == "AccessDenied"
    return refusal.status == 404 and refusal.code != "NoSuchBucket"


def list_prefix(prefix: str, recursive: bool = True, page_keys: int = 1000) -> Iterator[Blob]:
    page: dict[str, Any] = {"MaxKeys": page_keys} | ({} if recursive else {"Delimiter": "/"})

    def list_page(bucket: Bucket, key: str) -> Any:
        answer = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix=key, **page)
        if "IsTruncated" not in answer:  # it would pass for an empty folder
            raise BadReply("the reply was not a listing")
        return answer

    while True:
        answer = request(prefix, list_page)
        for entry in answer.get("Contents", ()):
            if not entry["Key"].endswith("/"):
                path = f"s3://{split(prefix)[0]}/{entry['Key']}"
                yield S3Blob(path, entry["Size"], entry["ETag"])
        if not answer["IsTruncated"]:
            return
        page["ContinuationToken"] = answer["NextContinuationToken"]


def _checked(content: bytes) -> dict[str, Any]:
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


def put(path: str, content: bytes) -> None:
    _call(path, "put_object", **_checked(content))


def put_if_absent(path: str, content: bytes) -> bool:
    """False if there is an object, which may be from an earlier try whose reply was lost."""
    try:
        _call(path, "put_object", IfNoneMatch="*", **_checked(content))
    except Refusal as refusal:
        if refusal.status != 412:
            raise
        return False
    return True


def remove(path: str) -> None:
    _call(path, "delete_object")


def part_bytes(size: int) -> int:
    return max(MIN_PART_BYTES, -(-size // MAX_PARTS))


@dataclass(frozen=True)
class Upload:
    """A multipart upload. Any process may send parts, and nothing shows until `finish`."""

    path: str
    size: int
    id: str

    @classmethod
    def begin(cls, path: str, size: int) -> "Upload":
        return cls(path, size, _call(path, "create_multipart_upload")["UploadId"])

    @property
    def parts(self) -> range:
        return range(max(-(-self.size // part_bytes(self.size)), 1))

    def span(self, part: int) -> tuple[int, int]:
        """The offset and the length of a part."""
        offset = part * part_bytes(self.size)
        return offset, min(part_bytes(self.size), self.size - offset)

    def send(self, part: int, source: Blob) -> str:
        content = _checked(source.read(*self.span(part)))
        answer = _call(self.path, "upload_part", UploadId=self.id, PartNumber=part + 1, **content)
        return str(answer["ETag"])

    def is_open(self) -> bool:
        try:
            _call(self.path, "list_parts", UploadId=self.id, MaxParts=1)
        except Refusal as refusal:
            return refusal.status != 404
        return True

    def finish(self, etags: Sequence[str]) -> None:
        parts = [{"PartNumber": part + 1, "ETag": etag} for part, etag in enumerate(etags)]
        try:
            _call(
                self.path, "complete_multipart_upload",
                UploadId=self.id, MultipartUpload={"Parts": parts},
            )  # fmt: skip
        except Refusal as refusal:
            # An earlier try, whose reply was lost, may have gone through.
            if refusal.status != 404 or not self.is_finished(etags):
                raise

    def is_finished(self, etags: Sequence[str]) -> bool:
        """Whether the object now there is made of these parts, by S3's rule for its ETag."""
        try:
            digests = b"".join(bytes.fromhex(etag.strip('"')) for etag in etags)
            found = open_blob(self.path).version.strip('"')
        except (ValueError, Refusal):
            return False
        return found == f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(etags)}"

    def abort(self) -> None:
        # Only storage is at stake, and a bucket's lifecycle rule frees that.
        with contextlib.suppress(FeedlineError):
            _call(self.path, "abort_multipart_upload", UploadId=self.id)


def upload(source: Blob, path: str) -> None:
    if source.size <= MIN_PART_BYTES:
        put(path, source.read(0, source.size))
        return
    multipart = Upload.begin(path, source.size)
    try:
        etags = map_all(lambda part: multipart.send(part, source), multipart.parts, 4, writes=True)
        multipart.finish(etags)
    except BaseException:
        multipart.abort()
        raise
