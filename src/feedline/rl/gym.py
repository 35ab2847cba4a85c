"""A client of a NeMo Gym resources server, for tasks of a single turn.

Each completion has a session of its own. A retry starts a new session, since the server may have
closed or changed the old one before its reply was lost.
"""

import itertools
import time
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec
import urllib3

from feedline.rl.rewards import RewardFailure
from feedline.threads import pause

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0
_MAX_REPLY_BYTES = 64 << 20


class _TransientFailure(RewardFailure):
    """A failure that a retry may cure."""


class GymClient:
    """Safe to call from `connections` threads at once."""

    def __init__(
        self, url: str, model: str, *, timeout_seconds: float, retries: int, connections: int
    ) -> None:
        self._url = url.rstrip("/").removesuffix("/verify")
        self._model = model
        self._retries = retries
        self._connections = urllib3.PoolManager(
            maxsize=connections, retries=False, timeout=urllib3.Timeout(total=timeout_seconds)
        )

    def __call__(self, completion: str, row: Mapping[str, Any]) -> Any:
        pause_seconds = _FIRST_PAUSE_SECONDS
        for attempt in itertools.count():
            try:
                return self._verify(completion, row)
            except _TransientFailure:
                if attempt == self._retries:
                    raise
            pause(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        self._connections.clear()

    def _verify(self, completion: str, row: Mapping[str, Any]) -> Any:
        _, cookies = self._post("/seed_session", row, "")
        content, _ = self._post("/verify", {**row, "response": self._response(completion)}, cookies)
        try:
            reply = msgspec.json.decode(content, type=dict)
        except (ValueError, RecursionError):
            raise RewardFailure(f"{self._url}/verify replied {content[:200]!r}") from None
        if failure := reply.get("_ng_failure_class"):
            raise RewardFailure(f"the judge at {self._url} failed: {failure}")
        return reply.get("reward")

    def _post(self, route: str, body: Mapping[str, Any], cookies: str) -> tuple[bytes, str]:
        """The reply's content, and the cookies that it sets in the form that sends them back."""
        url = self._url + route
        headers = {"Content-Type": "application/json"}
        if cookies:
            headers["Cookie"] = cookies
        try:
            with self._connections.request(
                "POST", url, body=msgspec.json.encode(body), headers=headers, preload_content=False
            ) as reply:
                content = reply.read(_MAX_REPLY_BYTES)
        except urllib3.exceptions.HTTPError as error:
            raise _TransientFailure(f"{url}: {error}") from None
        if reply.status != 200:
            message = f"{url} replied {reply.status}: {content[:300].decode(errors='replace')}"
            if reply.status >= 500 or reply.status in (408, 429):
                raise _TransientFailure(message)
            raise RewardFailure(message)
        new_cookies = [header.partition(";")[0] for header in reply.headers.getlist("Set-Cookie")]
        return content, "; ".join(new_cookies)

    def _response(self, completion: str) -> dict[str, Any]:
        """The completion in the shape of OpenAI's Responses API."""
        message = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": completion, "annotations": []}],
        }
        return {
            "id": f"resp_{uuid.uuid4().hex}",
            "created_at": int(time.time()),
            "model": self._model,
            "object": "response",
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "output": [message],
        }
