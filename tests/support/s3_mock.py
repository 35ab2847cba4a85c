"""Object stores in memory, each with the ways in which its documents say that it differs from S3.

Give one to a `Proxy` as its `fault`: it answers every request itself.
"""

import datetime
import gzip
import hashlib
import re
import secrets
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from support.proxy import Answer


def _xml(root, fields, more=""):
    inside = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{root}>{inside}{more}</{root}>"


def _ok(root, fields, more=""):
    return Answer(200, body=_xml(root, fields, more).encode())


class MockS3:
    """Unlike MinIO it lets a key be both a file and a folder, as AWS does."""

    bucket = "bucket"

    def __init__(self):
        self.objects = {}  # key: (content, ETag)
        self.object_headers = {}
        self._uploads = {}
        self._first_part_bytes = {}

    @property
    def url(self):
        return f"s3://{self.bucket}"

    def put(self, key, content):
        self.objects[key] = content, self.etag(content)
        return f"{self.url}/{key}"

    def etag(self, content):
        return f'"{hashlib.md5(content).hexdigest()}"'

    def special_answer(self, request, key, query):
        return None

    def __call__(self, request):
        key = request.path.removeprefix(f"/{self.bucket}").removeprefix("/")
        query = dict(parse_qsl(request.target.partition("?")[2], keep_blank_values=True))
        if answer := self.special_answer(request, key, query):
            return answer
        if "list-type" in query:
            return self._list(query.get("prefix", ""), query.get("delimiter"))
        if "uploads" in query or "uploadId" in query:
            return self._multipart(request, key, query)
        if request.method == "PUT":
            if "if-none-match" in request.headers and key in self.objects:
                return Answer(412, "PreconditionFailed")
            self.put(key, request.body)
            return Answer(200, headers={"etag": self.objects[key][1]}, body=b"")
        if request.method == "DELETE":
            self.objects.pop(key, None)
            return Answer(204, body=b"")
        return self._get(request, key, query)

    def _get(self, request, key, query):
        if key not in self.objects:
            return Answer(404, "NoSuchKey")
        content, etag = self.objects[key]
        headers = {"etag": etag, **self.object_headers}
        if request.method == "HEAD":
            length = self._first_part_bytes[key] if "partNumber" in query else len(content)
            return Answer(200, headers=headers | {"content-length": length}, body=b"")
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        if not (body := content[first : last + 1]):
            return Answer(416, "InvalidRange")
        headers["content-range"] = f"bytes {first}-{first + len(body) - 1}/{len(content)}"
        return Answer(206, headers=headers, body=body)

    def _list(self, prefix, delimiter):
        entries = {}
        for key, (content, etag) in sorted(self.objects.items(), reverse=True):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and delimiter:
                entries[name + "/"] = _xml("CommonPrefixes", {"Prefix": f"{prefix}{name}/"})
            elif key.startswith(prefix):
                entries[key] = _xml("Contents", {"Key": key, "Size": len(content), "ETag": etag})
        return _ok("ListBucketResult", {"IsTruncated": "false"}, "".join(entries.values()))

    def _multipart(self, request, key, query):
        if "uploads" in query:
            self._uploads[key] = {}
            return _ok("InitiateMultipartUploadResult", {"UploadId": "upload"})
        if key not in self._uploads:
            return Answer(404, "NoSuchUpload")
        if request.method == "PUT":
            self._uploads[key][int(query["partNumber"])] = request.body
            return Answer(200, headers={"etag": self.etag(request.body)}, body=b"")
        if request.method == "POST":
            parts = [part for _, part in sorted(self._uploads.pop(key).items())]
            digests = b"".join(hashlib.md5(part).digest() for part in parts)
            self.objects[key] = b"".join(parts), f'{self.etag(digests)[:-1]}-{len(parts)}"'
            self._first_part_bytes[key] = len(parts[0])
        return _ok("Result", {"Key": key})


class GoogleStorage(MockS3):
    """Its XML API. If-None-Match is documented for reads only."""

    def special_answer(self, request, key, query):
        request.headers.pop("if-none-match", None)
        if any(name.startswith("x-amz-checksum-crc") for name in request.headers):
            return Answer(403, "SignatureDoesNotMatch")
        if request.method == "DELETE" and key not in self.objects:
            return Answer(404, "NoSuchKey")
        stored_encoding = self.object_headers.get("x-goog-stored-content-encoding")
        if request.method == "GET" and key in self.objects and stored_encoding == "gzip":
            content = gzip.decompress(self.objects[key][0])  # whole, whatever the Range
            return Answer(200, headers=dict(self.object_headers), body=content)


class BackblazeB2(MockS3):
    def special_answer(self, request, key, query):
        if request.method == "PUT" and "if-none-match" in request.headers:
            return Answer(501, "NotImplemented")
        if any(name.startswith("x-amz-checksum-") for name in request.headers):
            return Answer(400, "InvalidArgument", body=b"" if request.method == "HEAD" else None)


class RequesterPays(MockS3):
    def special_answer(self, request, key, query):
        is_signed = "x-amz-request-payer" in request.headers["authorization"]
        if request.headers.get("x-amz-request-payer") != "requester" or not is_signed:
            return Answer(403, "AccessDenied")


class DirectoryBucket(MockS3):
    """S3 Express One Zone: sessions, ETags that are no MD5, and listings of whole folders only."""

    bucket = "bucket--use1-az4--x-s3"

    def etag(self, content):
        return f'"{secrets.token_hex(16)}"'

    def special_answer(self, request, key, query):
        credential = re.search(r"Credential=(.+?)/\d+/.+?/(\w+)/", request.headers["authorization"])
        if credential[2] != "s3express":
            return Answer(400, "AuthorizationHeaderMalformed")
        if "session" in query:
            end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
            keys = {"AccessKeyId": "SESSION", "SecretAccessKey": "secret", "SessionToken": "token"}
            credentials = _xml("Credentials", keys | {"Expiration": end.isoformat()})
            return _ok("CreateSessionResult", {}, credentials)
        if (credential[1], request.headers.get("x-amz-s3session-token")) != ("SESSION", "token"):
            return Answer(403, "AccessDenied")
        if "content-md5" in request.headers:
            return Answer(501, "NotImplemented")
        if query.get("prefix") and not query["prefix"].endswith("/"):
            return Answer(400, "InvalidRequest")
