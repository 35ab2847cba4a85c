"""Checking a whole downloaded object against the checksum that its store keeps."""

import base64
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline.errors import FeedlineError, warn
from feedline.storage import local
from feedline.storage.blobs import Blob
from feedline.storage.s3_bucket import is_directory_bucket
from feedline.storage.s3_client import Refusal, call, split_path

_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class _Checksum:
    name: str
    expected: str
    compute: Callable[[int], str]  # from the descriptor of a file


def download_checked(blob: Blob, descriptor: int) -> None:
    """Write the object to a file that is open for reading too. A bad copy is fetched once more."""
    checksum = _checksum_of(blob)
    found = []
    for _ in range(2):
        local.download(blob, descriptor)
        if checksum is None:
            return
        found.append(checksum.compute(descriptor))
        if found[-1] == checksum.expected:
            return
    assert checksum is not None
    if checksum.name == "ETag" and found[0] == found[1]:
        warn(
            f"{blob.path} came the same twice, but its ETag is not the MD5 of that. Either this "
            "store has other ETags, or the object is damaged in the store."
        )
        return
    raise FeedlineError(
        f"{blob.path} was fetched twice, and neither copy has the {checksum.name} that the store "
        "gives for it. The object is damaged in the store, or on the way from there."
    )


def _checksum_of(blob: Blob) -> _Checksum | None:
    try:
        head = _head_of(blob)
    except Refusal:  # the download will say so, if it matters
        return None
    for name in ("SHA256", "SHA1", "CRC32"):
        stated = head.get(f"Checksum{name}", "")
        # A checksum of the parts' checksums ends with their number.
        if stated and "-" not in stated and head.get("ChecksumType") != "COMPOSITE":
            return _Checksum(name, stated, partial(_base64_digest, name))
    headers = head["ResponseMetadata"]["HTTPHeaders"]
    if googles := re.search(r"md5=([\w+/=]+)", headers.get("x-goog-hash", "")):
        return _Checksum("MD5", googles[1], partial(_base64_digest, "MD5"))
    has_own_key = head.get("ServerSideEncryption", "AES256") != "AES256"
    if has_own_key or is_directory_bucket(split_path(blob.path)[0]) or "x-goog-hash" in headers:
        return None  # there the ETag is no checksum
    return _etag_checksum(blob)


def _head_of(blob: Blob) -> Any:
    try:
        return call(blob.path, "head_object", ChecksumMode="ENABLED", IfMatch=blob.version)
    except Refusal as refusal:
        if refusal.status not in (400, 501):
            raise
    # B2 has refused to be asked for checksums. Its ETags are still of use.
    return call(blob.path, "head_object", IfMatch=blob.version)


def _etag_checksum(blob: Blob) -> _Checksum | None:
    """An ETag is the MD5 of the content, or the MD5 of the parts' MD5s and their number."""
    etag = blob.version.strip('"')
    if re.fullmatch(r"[0-9a-f]{32}", etag):
        return _Checksum("ETag", etag, lambda descriptor: _digest("MD5", descriptor).hex())
    if not (in_parts := re.fullmatch(r"[0-9a-f]{32}-(\d{1,5})", etag)):
        return None
    try:
        part_bytes = call(blob.path, "head_object", PartNumber=1)["ContentLength"]
    except Refusal:
        return None
    if not part_bytes or len(range(0, blob.size, part_bytes)) != int(in_parts[1]):
        return None  # the parts differ in size, or the store does not tell
    return _Checksum("ETag", etag, partial(_multipart_etag, part_bytes))


def etag_of_parts(digests: list[bytes]) -> str:
    """S3's rule for the ETag of an object that was uploaded in parts with these MD5s."""
    return f"{hashlib.md5(b''.join(digests), usedforsecurity=False).hexdigest()}-{len(digests)}"


def _multipart_etag(part_bytes: int, descriptor: int) -> str:
    offsets = range(0, os.fstat(descriptor).st_size, part_bytes)
    return etag_of_parts(
        [_digest("MD5", descriptor, start, start + part_bytes) for start in offsets]
    )


def _base64_digest(name: str, descriptor: int) -> str:
    return base64.b64encode(_digest(name, descriptor)).decode()


def _digest(name: str, descriptor: int, start: int = 0, stop: int = 1 << 62) -> bytes:
    if name == "CRC32":
        crc = 0
        for chunk in _chunks(descriptor, start, stop):
            crc = zlib.crc32(chunk, crc)
        return crc.to_bytes(4, "big")
    digest = hashlib.new(name.lower(), usedforsecurity=False)
    for chunk in _chunks(descriptor, start, stop):
        digest.update(chunk)
    return digest.digest()


def _chunks(descriptor: int, start: int, stop: int) -> Iterator[bytes]:
    while chunk := os.pread(descriptor, min(_CHUNK_BYTES, stop - start), start):
        start += len(chunk)
        yield chunk
