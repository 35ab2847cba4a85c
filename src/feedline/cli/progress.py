"""A job's progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Any

from feedline.errors import printable
from feedline.reporting import Reporter
from feedline.storage.sizes import format_bytes

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.1


class Progress(Reporter):
    def __init__(self) -> None:
        self._bar: Any = None

    def say(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def begin(self, title: str, total_bytes: int, resumed_bytes: int = 0) -> None:
        self._title, self._total = title, total_bytes
        self._done = self._resumed = resumed_bytes
        self._began = self._shown = time.monotonic()
        if sys.stderr.isatty():
            self._bar = _new_bar(title, total_bytes)

    def advance(self, done_bytes: int) -> None:
        self._done, now = done_bytes, time.monotonic()
        if now - self._shown < (_BAR_SECONDS if self._bar else _LINE_SECONDS):
            return
        self._shown, rate = now, self._rate()
        left = (
            timedelta(seconds=round((self._total - done_bytes) / rate)) if rate else "unknown time"
        )
        share = f"{done_bytes / max(self._total, 1):.0%} of {format_bytes(self._total)}"
        status = f"{share}, {format_bytes(rate)}/s, {left} left"
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], completed=done_bytes, status=status, refresh=True
            )
        else:
            self.say(f"{self._title}: {status}")

    def end(self, finished: bool) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
        if finished:
            earlier = f"; {format_bytes(self._resumed)} were done before" if self._resumed else ""
            self.say(
                f"{self._title}: {format_bytes(self._done - self._resumed)} in "
                f"{time.monotonic() - self._began:.1f} s ({format_bytes(self._rate())}/s){earlier}"
            )

    def _rate(self) -> float:
        return (self._done - self._resumed) / max(time.monotonic() - self._began, 1e-6)


def _new_bar(title: str, total: int) -> Any:
    from rich import console, progress

    # It has no thread of its own, because workers are forked while it shows.
    bar = progress.Progress(
        "{task.description}", progress.BarColumn(), "{task.fields[status]}",
        console=console.Console(stderr=True), auto_refresh=False, transient=True,
        redirect_stdout=False, redirect_stderr=False,
    )  # fmt: skip
    bar.add_task(title, total=total, status="")
    bar.start()
    return bar
