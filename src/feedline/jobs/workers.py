"""Forked workers that end with their parent, and whose death is an error and never a hang.

The standard pools do neither, and cannot hand back a long task's results as they come.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from feedline.errors import FeedlineError

Task = TypeVar("Task")
Result = TypeVar("Result")

_BEAT_SECONDS = 0.2
# From the C headers of prctl and mallopt.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def reuse_freed_memory() -> None:
    """Keep glibc from returning each block's buffers to the system.

    Faulting them in again costs more than filling them. Workers inherit this setting.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def run_tasks(
    function: Callable[[Task], Iterable[Result | None]],
    tasks: Iterable[Task | None],
    workers: int,
    finish: Callable[[], Iterable[Result]] | None = None,
) -> Generator[Result | None, None, None]:
    """Yield all results, in any order.

    None is a heartbeat, whether it is a task, a result or comes from waiting here. It gives the
    caller a turn, in which to poll the other ranks or to stop. When all tasks are done, each
    worker calls `finish`, which may give further results.
    """

    def work(task: Task | None) -> Iterable[Result | None]:
        """A worker gets None as its last task."""
        if task is not None:
            return function(task)
        return finish() if finish else ()

    if workers == 1:
        for task in tasks:
            yield from [None] if task is None else work(task)
        yield from work(None)
        return
    pool = _WorkerPool(work, workers)
    try:
        for task in tasks:
            while task is not None and not pool.give(task):
                yield from pool.collect(_BEAT_SECONDS)
            if task is None:
                yield from pool.collect(0)
        yield from pool.wait()
        if finish:
            pool.give_to_all(None)
            yield from pool.wait()
    finally:
        pool.close()


def run_in_child(function: Callable[[], Iterable[Result]]) -> Generator[Result, None, None]:
    """Yield the results of one call in a worker, so that a crash there is an error here."""
    pool = _WorkerPool(lambda _: function(), size=1)
    try:
        pool.give(None)
        yield from (result for result in pool.wait() if result is not None)
    finally:
        pool.close()


class _WorkerPool:
    def __init__(self, function: Callable[[Any], Iterable[Any]], size: int) -> None:
        self._function = function
        self._size = size
        self._processes: dict[Any, Any] = {}  # by connection
        self._busy: set[Any] = set()

    def give(self, task: object) -> bool:
        """Hand the task to an idle or a new worker. False if all are busy."""
        if len(self._busy) == self._size:
            return False
        connection = next(iter(self._processes.keys() - self._busy), None) or self._start()
        self._send(connection, task)
        return True

    def give_to_all(self, task: object) -> None:
        for connection in self._processes:
            self._send(connection, task)

    def wait(self) -> Iterator[Any]:
        """Collect until all workers are idle."""
        while self._busy:
            yield from self.collect(_BEAT_SECONDS)

    def collect(self, seconds: float) -> Iterator[Any]:
        """The results that come within that time, and then a heartbeat."""
        for connection in wait(list(self._busy), seconds):
            assert isinstance(connection, Connection)
            try:
                kind, value = connection.recv()
            except (EOFError, OSError):
                raise self._death(connection) from None
            if kind == "error":
                raise value
            if kind == "done":
                self._busy.remove(connection)
            else:
                yield value
        yield None

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for connection, process in self._processes.items():
            process.join()
            connection.close()

    def _send(self, connection: Any, task: object) -> None:
        self._busy.add(connection)
        with contextlib.suppress(ConnectionError):  # `collect` reports a dead worker
            connection.send(task)

    def _start(self) -> Any:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        inherited = [ours, *self._processes]
        arguments = (self._function, theirs, inherited, os.getpid())
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        self._processes[ours] = process
        theirs.close()
        return ours

    def _death(self, connection: Any) -> FeedlineError:
        process = self._processes[connection]
        process.join()
        how = f"signal {-process.exitcode}" if process.exitcode < 0 else "an error"
        return FeedlineError(
            f"A worker was ended by {how}. If memory ran out, lower --workers or --memory. "
            "The same command resumes the job."
        )


def _serve(
    function: Callable[[Any], Iterable[Any]], connection: Any, inherited: list[Any], parent: int
) -> None:
    """A worker's life. The `inherited` ends of pipes would keep those open for ever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    for other in inherited:
        other.close()
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            task = connection.recv()
            try:
                for result in function(task):
                    if result is not None:
                        connection.send(("result", result))
                connection.send(("done", None))
            except (FeedlineError, OSError, MemoryError) as error:
                connection.send(("error", error))
            except BaseException:
                connection.send(("error", RuntimeError(traceback.format_exc())))
