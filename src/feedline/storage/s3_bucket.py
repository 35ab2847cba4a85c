"""Access to one bucket: its credentials, region, endpoint and connections.

boto3 finds all of these, and makes every request but the GET of an object. Its 2 ms of CPU a call
would cap a loader at 500 samples a second. So we let it build one GET, which shows the host, the
headers and the way to sign, and then send all others like it ourselves.
"""

import functools
import logging
import os
import re
import threading
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

import boto3
import botocore.awsrequest
import botocore.config
import botocore.exceptions
import botocore.loaders
import botocore.session

from feedline.errors import seconds_setting
from feedline.storage.transport import Response, Transport

_SIGNATURE_SECONDS = 60  # S3 accepts one for 15 minutes; credentials are renewed 10 before they end
_SESSION_SIGNATURE_SECONDS = 5  # a directory bucket's session is renewed 10 s before it ends
_MAX_CONNECTIONS = 128
_KEPT_SIGNATURES = 20_000
_MAX_ERROR_BYTES = 1 << 20
_MAX_LISTING_BYTES = 64 << 20
_REDIRECTS = (301, 302, 307)

# At DEBUG, botocore logs session tokens and the replies of STS. It must be asked for by name.
if not logging.getLogger("botocore").level:
    logging.getLogger("botocore").setLevel(logging.WARNING)


def is_directory_bucket(name: str) -> bool:
    """AWS reserves this ending for the buckets of S3 Express One Zone, and their access points."""
    return name.endswith(("--x-s3", "--xa-s3"))


class Bucket:
    """Never pickled, and never part of a blob: it holds the credentials."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.made_at = time.monotonic()
        self._core = botocore.session.get_session()
        self._core.register_component("data_loader", _service_models())
        # No time in a reply is used, and parsing them is half the cost of a listing.
        self._core.get_component("response_parser_factory").set_parser_defaults(
            timestamp_parser=str
        )
        region = os.environ.get("AWS_REGION") or None  # the command line reads it; boto3 does not
        self._session = boto3.Session(botocore_session=self._core, region_name=region)
        unsigned = _is_set("AWS_NO_SIGN_REQUEST")
        self.credentials = None if unsigned else self._session.get_credentials()
        self._moving = threading.Lock()
        self._connect(region=None)

    def get(self, key: str, byte_range: str, etag: str | None) -> Response:
        """One GET, its body unread. A refusal is raised as boto3 would raise it."""
        getter = self._getter
        try:
            return getter.get(key, byte_range, etag)
        except botocore.exceptions.ClientError as error:
            region = self._region_in(error.response)
            if region is None or region == getter.region:
                raise
        with self._moving:
            if region != self._getter.region:
                self._connect(region)
        return self._getter.get(key, byte_range, etag)

    def _connect(self, region: str | None) -> None:
        timeout_seconds = seconds_setting("FEEDLINE_S3_TIMEOUT", 20)
        config = botocore.config.Config(
            signature_version=None if self.credentials else botocore.UNSIGNED,
            retries={"total_max_attempts": 1},
            connect_timeout=timeout_seconds,
            read_timeout=timeout_seconds,
            max_pool_connections=_MAX_CONNECTIONS,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        client = self._session.client("s3", region_name=region, config=config)
        if _is_set("FEEDLINE_S3_REQUESTER_PAYS"):
            client.meta.events.register("before-parameter-build.s3", _agree_to_pay)
        bundle = self._core.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        self._getter = _Getter(client, self.name, bundle)
        self.client = client

    def _region_in(self, answer: dict[str, Any]) -> str | None:
        """The bucket's region, if this refusal says that it may be another than we thought."""
        status = answer["ResponseMetadata"]["HTTPStatusCode"]
        if status not in (*_REDIRECTS, 400, 403):
            return None
        headers = answer["ResponseMetadata"].get("HTTPHeaders", {})
        region: str | None = headers.get("x-amz-bucket-region") or answer["Error"].get("Region")
        is_elsewhere = answer["Error"].get("Code") == "IllegalLocationConstraintException"
        if region or not (is_elsewhere or status in _REDIRECTS):
            return region
        try:
            head = self.client.head_bucket(Bucket=self.name)
        except botocore.exceptions.ClientError as error:  # a refusal names the region too
            head = error.response
        region = head["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        return region


@dataclass
class _Template(Exception):
    """A GET as boto3 built it, not yet signed. It is raised, to keep it from being sent."""

    url: str
    headers: dict[str, str]
    context: dict[str, Any]
    signer: Any


def _template_of(client: Any, bucket: str, key: str) -> _Template:
    def capture(params: Any, context: Any, request_signer: Any, **_: Any) -> None:
        raise _Template(params["url"], params["headers"], context, request_signer)

    client.meta.events.register("before-call.s3.GetObject", capture)
    try:
        client.get_object(Bucket=bucket, Key=key)
    except _Template as template:
        return template.with_traceback(None)
    raise AssertionError("boto3 did not announce its call")


class _Getter:
    """Sends the GETs of one client. It also carries its listings, so that they keep to time."""

    def __init__(self, client: Any, bucket: str, ca_bundle: str | None) -> None:
        self.region = client.meta.region_name
        self._template = _template_of(client, bucket, key="k")
        url = urlsplit(self._template.url)
        self._origin = f"{url.scheme}://{url.netloc}"
        self._root = url.path.removesuffix("k")
        self._transport = Transport(self._origin, client.meta.config.read_timeout, ca_bundle)
        self._signatures: dict[str, tuple[float, str, dict[str, str]]] = {}
        self._signature_seconds = _SIGNATURE_SECONDS
        if is_directory_bucket(bucket):
            self._signature_seconds = _SESSION_SIGNATURE_SECONDS
        client.meta.events.register("before-send.s3.ListObjectsV2", self._send_listing)

    def get(self, key: str, byte_range: str, etag: str | None) -> Response:
        target, signed_headers = self._signed(key)
        headers = {**signed_headers, "Range": byte_range}
        if etag:
            headers["If-Match"] = etag
        response = self._transport.get(target, headers)
        if response.status in (200, 206):
            return response
        self._signatures.pop(key, None)  # its credentials may be the cause
        raise _client_error(response)

    def _signed(self, key: str) -> tuple[str, dict[str, str]]:
        """Range is left unsigned, so that one signature serves all reads of an object."""
        if kept := self._signatures.get(key):
            signed_at, target, headers = kept
            if abs(time.time() - signed_at) < self._signature_seconds:
                return target, headers
        target = self._root + quote(key, safe="/~")
        request = botocore.awsrequest.AWSRequest(
            "GET", self._origin + target, self._template.headers
        )
        request.context.update(self._template.context)
        self._template.signer.sign("GetObject", request)
        headers = dict(request.headers)
        if len(self._signatures) > _KEPT_SIGNATURES:
            self._signatures.clear()
        self._signatures[key] = (time.time(), target, headers)
        return target, headers

    def _send_listing(self, request: Any, **_: Any) -> Any:
        if not request.url.startswith(self._origin + "/"):
            return None  # boto3 has followed the bucket to another region, and sends it itself
        response = self._transport.get(request.url.removeprefix(self._origin), request.headers)
        body = _Body(response.read_up_to(_MAX_LISTING_BYTES))
        return botocore.awsrequest.AWSResponse(request.url, response.status, response.headers, body)


@dataclass(frozen=True)
class _Body:
    """A body that has been read, in the form that botocore reads from."""

    content: bytes

    def stream(self) -> list[bytes]:
        return [self.content]


def _client_error(response: Response) -> Exception:
    body = response.read_up_to(_MAX_ERROR_BYTES).decode("latin-1")
    answer = {
        "Error": dict(re.findall(r"<(Code|Region)>([\w.-]+)</", body)),
        "ResponseMetadata": {"HTTPStatusCode": response.status, "HTTPHeaders": response.headers},
    }
    error: Exception = botocore.exceptions.ClientError(answer, "GetObject")
    return error


def _agree_to_pay(params: dict[str, Any], model: Any, **_: Any) -> None:
    if "RequestPayer" in model.input_shape.members:
        params["RequestPayer"] = "requester"


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


@functools.cache
def _service_models() -> Any:
    """Parsing S3's description takes 0.1 s, so all sessions share it."""
    return botocore.loaders.create_loader(os.environ.get("AWS_DATA_PATH"))
