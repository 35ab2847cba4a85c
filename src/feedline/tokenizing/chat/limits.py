"""Limits on the time and the memory of a chat template, which is a program from a stranger.

Jinja's sandbox keeps it from files and from Python, but not from looping or growing for ever. Both
limits are kept by the operating system, so they cost a good template nothing. Passing one stops the
job even with --on-error skip, because no output may depend on the speed of a machine.
"""

import contextlib
import resource
import signal
import threading
from collections.abc import Iterator

from feedline.errors import InputError

MAX_SECONDS = 10  # of CPU time, for one conversation
MAX_BYTES = 1 << 30  # for a block's conversations, beyond what their own size explains

_TICK_SECONDS = 0.5


class _OutOfTime(BaseException):
    """No `Exception`, of which Jinja swallows some."""


class Progress:
    """The caller counts each conversation here, which restarts the clock."""

    def __init__(self) -> None:
        self.conversations = 0
        self._seen = 0
        self._seconds = 0.0

    def on_tick(self, *_: object) -> None:
        self._seconds = self._seconds + _TICK_SECONDS if self.conversations == self._seen else 0
        self._seen = self.conversations
        if self._seconds >= MAX_SECONDS:
            raise _OutOfTime


@contextlib.contextmanager
def within_limits(template_name: str, extra_bytes: int = 0) -> Iterator[Progress]:
    progress = Progress()
    way_out = "Mend it, or give another with --chat-template."
    try:
        with _memory_limit(MAX_BYTES + extra_bytes), _ticking(progress):
            yield progress
    except _OutOfTime:
        raise InputError(
            f"The chat template of {template_name} ran for more than {MAX_SECONDS} seconds on one "
            f"conversation. {way_out}"
        ) from None
    except MemoryError:
        raise InputError(
            f"The chat template of {template_name} needs more than {MAX_BYTES >> 20:,} MiB of "
            f"memory. {way_out}"
        ) from None


@contextlib.contextmanager
def _ticking(progress: Progress) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it gets signals
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, progress.on_tick)
    signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


@contextlib.contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:  # macOS has no such limit
        limit = int(file.read().split()[0]) * resource.getpagesize() + more_bytes
        if before[0] == resource.RLIM_INFINITY or limit < before[0]:
            resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
