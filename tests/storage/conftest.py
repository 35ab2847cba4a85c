import time

import pytest

from feedline.storage import s3_client


class Clock:
    """Stands in for the retry loop's `time`: sleeping moves it on at once."""

    def __init__(self):
        self.pauses = []

    def sleep(self, seconds):
        self.pauses.append(seconds)

    def monotonic(self):
        return time.monotonic() + sum(self.pauses)


@pytest.fixture
def clock(monkeypatch):
    """Also brings back the default patience, which now costs no time."""
    monkeypatch.delenv("FEEDLINE_S3_PATIENCE")
    monkeypatch.setattr(s3_client, "time", Clock())
    monkeypatch.setattr(s3_client._buckets, "warned_at", -float("inf"))
    monkeypatch.setattr(s3_client, "pause", s3_client.time.sleep)
    return s3_client.time
