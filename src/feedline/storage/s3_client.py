"""The one retry loop that all requests to S3 go through, and the messages for its errors."""

import http.client
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import botocore.exceptions as boto_errors
import botocore.parsers
import urllib3

from feedline.errors import FeedlineError, MissingFileError, printable, seconds_setting
from feedline.storage.s3_bucket import Bucket
from feedline.storage.transport import BadReply
from feedline.threads import pause

T = TypeVar("T")

# A change to one of these makes a new connection to the bucket.
_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_PROFILE",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_NO_SIGN_REQUEST",
    "AWS_CA_BUNDLE",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "FEEDLINE_S3_TIMEOUT",
    "FEEDLINE_S3_REQUESTER_PAYS",
)
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_TRANSIENT_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
}
_NETWORK_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    OSError,
)
_CAUSES: dict[str | int, str] = {
    "NoSuchBucket": "there is no such bucket",
    "InvalidAccessKeyId": "the server does not know this access key; check the endpoint too",
    "SignatureDoesNotMatch": "the secret key does not fit the access key",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
    "InvalidObjectState": "the object is archived; restore it first",
    **dict.fromkeys(_EXPIRED_CODES, "the credentials have expired; renew them"),
    403: (
        "access denied; check the credentials and the bucket's policy, and for a requester-pays "
        "bucket set FEEDLINE_S3_REQUESTER_PAYS=1"
    ),
    404: "there is no such object",
    412: "another writer changed it",
}
_STALE_SECONDS = 60  # after this, a refusal may be due to credentials that have been rotated

_log = logging.getLogger("feedline")
_jitter = random.SystemRandom()  # the global generator is the user's, and may be seeded


class Refusal(FeedlineError):
    """An S3 error that a retry will not cure."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class MissingObject(Refusal, MissingFileError):
    """S3 says that there is no such object."""


class _Buckets:
    """This process's open buckets. A forked child must not use its parent's sockets."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[tuple[str | None, ...], Bucket] = {}
        self._inherited: list[Bucket] = []
        self.warned_at = -float("inf")
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        # Freeing them would take locks that a thread of the parent may have held at the fork.
        self._inherited += self._open.values()
        self._open = {}
        self._lock = threading.Lock()

    def get(self, name: str) -> Bucket:
        key = name, *map(os.environ.get, _SETTINGS)
        if bucket := self._open.get(key):
            return bucket
        with self._lock:
            if key not in self._open:
                _patience_seconds()  # a bad value must not wait for the run's first fault
                self._open[key] = Bucket(name)
            return self._open[key]

    def drop(self, bucket: Bucket | None) -> None:
        """The next request looks for credentials afresh."""
        with self._lock:
            self._open = {key: kept for key, kept in self._open.items() if kept is not bucket}


_buckets = _Buckets()


def _patience_seconds() -> float:
    return seconds_setting("FEEDLINE_S3_PATIENCE", 180)


def split_path(path: str) -> tuple[str, str]:
    """The bucket's name and the key."""
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return bucket, key


def call(path: str, method: str, *, retry: bool = True, **arguments: Any) -> Any:
    """A method of boto3's client, on the object at `path`."""

    def action(bucket: Bucket, key: str) -> Any:
        return getattr(bucket.client, method)(Bucket=bucket.name, Key=key, **arguments)

    return request(path, action, retry=retry)


def request(
    path: str, action: Callable[[Bucket, str], T], *, seen_before: bool = False, retry: bool = True
) -> T:
    """`action(bucket, key)`, tried again with backoff for as long as the fault may pass.

    An object that was `seen_before` gets the benefit of the doubt: a few tries after a 403 or 404,
    and all the patience for credentials that have expired or cannot be fetched.
    """
    name, key = split_path(path)
    failures = _Failures(path, seen_before)
    while True:
        bucket = None
        try:
            bucket = _buckets.get(name)
            return action(bucket, key)
        except boto_errors.ClientError as error:
            cause = failures.judge_answer(error, bucket)
        except (BadReply, boto_errors.BotoCoreError, ValueError, *_NETWORK_ERRORS) as error:
            cause = failures.judge_error(error, bucket)
        except botocore.parsers.ResponseParserError:  # its message quotes the reply, keys and all
            cause = "the reply could not be parsed"
        except RuntimeError as error:
            if "still expired" not in str(error):  # botocore has no class for this
                raise
            cause = "the credentials had expired when they arrived; check this machine's clock"
        if not retry:
            raise FeedlineError(f"{path}: {cause}.")
        failures.wait(cause)


class _Failures:
    """One request's failures. A `judge` method raises a lasting one, and describes any other."""

    def __init__(self, path: str, seen_before: bool) -> None:
        self._path = path
        self._seen_before = seen_before
        self._failing_since: float | None = None
        self._pause = 0.05
        self._refusals = 0

    def judge_answer(self, error: boto_errors.ClientError, bucket: Bucket | None) -> str:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code") or ""
        answer = printable(f"HTTP {status} {code if code != str(status) else ''}".strip())
        if (status >= 500 and status != 501) or status in (408, 429) or code in _TRANSIENT_CODES:
            return answer
        if self._may_relent(status, code, bucket):
            return answer
        cause = _CAUSES.get(code) or _CAUSES.get(status, "the server refused")
        if error.operation_name.startswith("AssumeRole"):
            cause = "the profile's role could not be assumed"
        elif status == 403 and bucket and bucket.credentials is None:
            cause = (
                "access denied to an unsigned request; set AWS_PROFILE or AWS_ACCESS_KEY_ID, "
                "and not AWS_NO_SIGN_REQUEST"
            )
        kind = MissingObject if status == 404 and code != "NoSuchBucket" else Refusal
        raise kind(f"{self._path}: {cause} ({answer}).", status, code) from None

    def _may_relent(self, status: int, code: str, bucket: Bucket | None) -> bool:
        """Whether a refusal deserves another try, perhaps with credentials that are read anew."""
        self._refusals += 1
        expired = code in _EXPIRED_CODES
        if expired or status == 403:
            stale = bucket is not None and time.monotonic() - bucket.made_at > _STALE_SECONDS
            if stale or (self._seen_before and self._refusals >= 3):
                _buckets.drop(bucket)
            if stale and self._refusals == 1:
                return True
        return self._seen_before and (expired or (status in (403, 404) and self._refusals < 5))

    def judge_error(self, error: BaseException, bucket: Bucket | None) -> str:
        is_transient = isinstance(error, (BadReply, *_NETWORK_ERRORS)) or (
            self._seen_before and isinstance(error, boto_errors.CredentialRetrievalError)
        )
        # urllib3 wraps the error that says what happened in ones that name its own objects.
        while isinstance(error, urllib3.exceptions.HTTPError) and error.__cause__:
            error = error.__cause__
        cause = printable(" ".join(str(error).split()))[:500] or type(error).__name__
        if "Invalid header value" in cause:  # the rest of this message is the secret
            cause = "the credentials hold a line break. Remove it."
        elif "CERTIFICATE_VERIFY_FAILED" in cause:
            cause = f"{cause}. If the server has its own authority, name it in AWS_CA_BUNDLE."
        elif is_transient and not getattr(error, "filename", None):  # that is a file of the user's
            return f"{cause} ({bucket.client.meta.endpoint_url})" if bucket else cause
        raise FeedlineError(f"{self._path}: {cause}") from None

    def wait(self, cause: str) -> None:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        patience = _patience_seconds()
        if now - self._failing_since > patience:
            raise FeedlineError(
                f"{self._path}: gave up after {patience:g} s of failures; the last was: {cause}. "
                "Check the endpoint, or raise FEEDLINE_S3_PATIENCE."
            )
        if now - self._failing_since > 3 and now - _buckets.warned_at > 30:
            _buckets.warned_at = now
            # Logged, because `-W error` would turn a warning into the end of the run.
            path = printable(self._path)
            _log.warning("%s: %s. Trying again for up to %g s.", path, cause, patience)
        pause(self._pause * _jitter.uniform(0.5, 1))
        self._pause = min(self._pause * 2, 4)
