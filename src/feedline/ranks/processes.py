"""Starting a run's ranks on this machine, and ending them all when one fails.

Ranks are forked from a server process that has imported torch once and done nothing else. That is
several times quicker than importing it in each, and safe for CUDA and threads, unlike a fork of
the caller.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

from feedline.errors import FeedlineError
from feedline.ranks.failures import LostRankError, failure_message
from feedline.ranks.launch import Launch
from feedline.ranks.signals import on_sigterm

T = TypeVar("T")

_CAUSE_WAIT_SECONDS = 1.0  # a rank's death may show a moment after the connection that it broke


@dataclass(frozen=True)
class _Report:
    """What a rank sends back when its work has ended."""

    result: Any = None
    failure: str | None = None
    lost_a_rank: bool = False


def run_ranks(size: int, work: Callable[[Launch], T], preload: Sequence[str]) -> list[T]:
    """What `work`, which must pickle, returns on each rank. SIGTERM is passed on to the ranks.

    `preload` names the modules that the server imports for them.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        try:
            for rank in range(size):
                launch = Launch(
                    rank=rank,
                    world_size=size,
                    local_rank=rank,
                    local_size=size,
                    meeting_file=os.path.join(folder, "meeting"),
                )
                our_end, their_end = context.Pipe()
                arguments = (work, launch, dict(os.environ), their_end)
                process = context.Process(target=_work_and_report, args=arguments)
                with their_end, _ctrl_c_blocked():
                    process.start()
                processes.append(process)
                pipes.append(our_end)
            with on_sigterm(lambda: _terminate(processes)):
                return _collect_results(pipes, processes)
        finally:
            for started in processes:
                started.kill()
            for started, pipe in zip(processes, pipes, strict=True):
                started.join()
                pipe.close()


@contextlib.contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A terminal signals every process, and the server would print a traceback from its imports.

    Blocked, the signal stays blocked in children, and reaches this process afterwards.
    """
    resource_tracker.ensure_running()  # it would unblock the signal as it starts
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _terminate(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()


def _collect_results(pipes: list[Connection], processes: list[BaseProcess]) -> list[Any]:
    """Raises the first failure. A lost connection counts only if no cause for it turns up."""
    reports: dict[int, _Report] = {}
    lost_connection = None
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in reports]:
        ready = wait(waiting, _CAUSE_WAIT_SECONDS if lost_connection else None)
        if not ready:
            break
        for pipe in cast(list[Connection], ready):
            rank = pipes.index(pipe)
            try:
                report = pipe.recv()
            except (EOFError, ConnectionError):
                raise _death_error(rank, processes[rank]) from None
            reports[rank] = report
            if report.lost_a_rank:
                lost_connection = report.failure
            elif report.failure is not None:
                raise FeedlineError(report.failure)
    if lost_connection:
        raise FeedlineError(lost_connection)
    return [reports[rank].result for rank in range(len(pipes))]


def _death_error(rank: int, process: BaseProcess) -> FeedlineError:
    process.join()
    code = process.exitcode or 0
    cause = f"was ended by signal {-code}" if code < 0 else f"ended with status {code}"
    if code == -signal.SIGKILL:
        cause += ", which often means that memory ran out"
    return FeedlineError(f"Rank {rank} {cause}. Run the same command again to resume.")


def _work_and_report(
    work: Callable[[Launch], Any], launch: Launch, environment: dict[str, str], pipe: Connection
) -> None:
    """A rank's whole life. After its report it waits to be ended.

    If it left, the others would fail with lost connections, and bury its message.
    """
    os.environ.clear()
    os.environ.update(environment)  # the server's dates from the first launch
    watcher = threading.Thread(target=_exit_with_parent, args=(pipe,), daemon=True)
    watcher.start()
    try:
        report = _Report(result=work(launch))
    except Exception as error:
        message = failure_message(launch.rank, error)
        report = _Report(failure=message, lost_a_rank=isinstance(error, LostRankError))
    sys.stdout.flush()
    with contextlib.suppress(OSError):
        pipe.send(report)
    watcher.join()


def _exit_with_parent(pipe: Connection) -> None:
    """Ranks that outlived a killed launcher would write into the run that replaces them."""
    wait([pipe])
    os._exit(1)
