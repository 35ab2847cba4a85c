"""Reading objects from S3. Every reply is checked for its place, its length and its version."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import xxhash

from feedline.errors import FeedlineError, changed_error
from feedline.storage.blobs import Blob
from feedline.storage.cache import Cache
from feedline.storage.mapping import MappedFile
from feedline.storage.s3_bucket import Bucket, is_directory_bucket
from feedline.storage.s3_checksums import download_checked
from feedline.storage.s3_client import MissingObject, Refusal, call, request, split_path
from feedline.storage.transport import BadReply, Response

_WRONG_RANGE = "the server did not send the Range that was asked for"


@dataclass(frozen=True)
class S3Blob(Blob):
    """Its `version` is the object's ETag."""

    high_latency = True

    def download(self, descriptor: int) -> None:
        download_checked(self, descriptor)

    def open_local(self, cache: Cache) -> BinaryIO:
        key = f"{self.path}\0{self.version}\0{self.size}"
        return cache.get(key, self.path, self.size, self.download)

    def map_local(self, cache: Cache) -> MappedFile:
        # An entry of the cache is never written again, so its size is all that there is to check.
        return MappedFile(self.path, self.open_local(cache), self.size)

    def stamp(self) -> bytes:
        return xxhash.xxh3_128_digest(os.fsencode(f"{self.path} {self.size} {self.version}"))

    @property
    def portable_version(self) -> str:
        return self.version

    def _read(self, offset: int, length: int) -> bytes:
        wanted = f"{offset}-{offset + length - 1}"
        had_other_etag = False

        def get(bucket: Bucket, key: str) -> bytes:
            nonlocal had_other_etag
            response = bucket.get(key, f"bytes={wanted}", self.version)
            _refuse_transcoded(self.path, response)
            if response.headers.get("etag", self.version).strip('"') != self.version.strip('"'):
                response.close()
                if had_other_etag:
                    raise self._changed_error()
                # A server that ignores If-Match answers so, but so does a stray reply.
                had_other_etag = True
                raise BadReply("the reply had another ETag")
            is_whole = response.status == 200 and length == self.size
            content_range = response.headers.get("content-range")
            if not is_whole and content_range != f"bytes {wanted}/{self.size}":
                response.close()
                raise BadReply(_WRONG_RANGE)
            return response.read_exactly(length)

        try:
            return request(self.path, get, seen_before=True)
        except Refusal as refusal:
            if refusal.status in (412, 416):
                raise self._changed_error() from None
            raise

    def _changed_error(self) -> FeedlineError:
        return changed_error(self.path, " (its ETag differs)")


def open_start(path: str, length: int) -> tuple[Blob, bytes]:
    """The object and its first `length` bytes at most, in one request."""

    def get(bucket: Bucket, key: str) -> tuple[Blob, bytes]:
        response = bucket.get(key, f"bytes=0-{length - 1}", None)
        _refuse_transcoded(path, response)
        span = re.fullmatch(r"bytes 0-\d+/(\d+)", response.headers.get("content-range", ""))
        size = int(span[1]) if span else response.stated_length
        is_whole = response.status == 200 and size is not None and size <= length
        if size is None or not (span or is_whole):
            response.close()
            raise BadReply(_WRONG_RANGE)
        if "etag" not in response.headers:
            response.close()
            raise BadReply("the reply had no ETag, which every S3 server sends")
        blob = S3Blob(path, size, response.headers["etag"])
        return blob, response.read_exactly(min(size, length))

    if not split_path(path)[1].strip("/"):
        raise MissingObject(f"{path} is a bucket, where a file is needed.", 404)
    try:
        return request(path, get)
    except Refusal as refusal:
        if refusal.status != 416:  # an empty object has no first byte
            raise
    head = call(path, "head_object")
    blob = S3Blob(path, head["ContentLength"], head["ETag"])
    return blob, blob.read(0, min(blob.size, length))


def _refuse_transcoded(path: str, response: Response) -> None:
    """Google unpacks such an object on the way and then ignores Range, however often we ask."""
    is_stored_packed = response.headers.get("x-goog-stored-content-encoding") == "gzip"
    if is_stored_packed and response.status == 200 and "content-encoding" not in response.headers:
        response.close()
        raise FeedlineError(
            f"{path} is stored with Content-Encoding: gzip, so Google Cloud Storage serves no "
            "ranges of it. Give it Cache-Control: no-transform if it is text, or else upload it "
            "without compression."
        )


def list_prefix(prefix: str, recursive: bool = True, page_keys: int = 1000) -> Iterator[Blob | str]:
    """The objects whose paths begin with `prefix`, in no particular order.

    Unless `recursive`, what lies in a further folder is not listed, but that folder's path is.
    """
    bucket_name, key_prefix = split_path(prefix)
    root = f"s3://{bucket_name}/"
    page: dict[str, Any] = {"Prefix": key_prefix, "MaxKeys": page_keys}
    if is_directory_bucket(bucket_name):  # it lists whole folders only
        page["Prefix"] = key_prefix[: key_prefix.rfind("/") + 1]
    if not recursive:
        page["Delimiter"] = "/"

    def list_page(bucket: Bucket, _: str) -> Any:
        answer = bucket.client.list_objects_v2(Bucket=bucket.name, **page)
        if "IsTruncated" not in answer:  # it would pass for an empty folder
            raise BadReply("the reply was not a listing")
        last_token = page.get("ContinuationToken")
        if answer["IsTruncated"] and answer.get("NextContinuationToken") in (None, "", last_token):
            raise BadReply("the listing did not say where it goes on")
        return answer

    while True:
        answer = request(prefix, list_page)
        for entry in answer.get("Contents", ()):
            if entry["Key"].startswith(key_prefix) and not entry["Key"].endswith("/"):
                yield S3Blob(root + entry["Key"], entry["Size"], entry["ETag"])
        for entry in answer.get("CommonPrefixes", ()):
            yield root + entry["Prefix"].removesuffix("/")
        if not answer["IsTruncated"]:
            return
        page["ContinuationToken"] = answer["NextContinuationToken"]
