"""The ranks and workers of one command, and how they run a phase together."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.preparing.journal import R
from feedline.preparing.workers import reuse_freed_memory, run_tasks
from feedline.ranks import Group, join_ranks, usable_cores
from feedline.reporting import Reporter

T = TypeVar("T")

_STOP = 1 << 50  # added to a rank's progress, it reaches all ranks with the next sum
_GRACE_SECONDS = 3  # for running tasks after a stop: one of them may hold an earlier fault
_WORKER_BYTES = 96 << 20  # the least that a worker gets, unless --workers is given


@dataclass(frozen=True)
class Resources:
    """Whatever may differ between two runs that give the same bytes."""

    workers: int | None = None
    memory_bytes: int = 4 << 30
    scratch: str | None = None
    overwrite: bool = False


class Team:
    def __init__(self, group: Group, resources: Resources, report: Reporter) -> None:
        self.group, self.resources = group, resources
        self.leads = group.rank == 0
        self.report = report if self.leads else Reporter()
        affordable = max(resources.memory_bytes // _WORKER_BYTES, 1)
        self.workers = resources.workers or min(usable_cores(), affordable)
        # Ranks share out tasks by arithmetic, so they must agree even if their machines differ.
        shares = group.gather((self.workers, resources.memory_bytes // self.workers))
        self.all_workers = sum(workers for workers, _ in shares)
        self.worker_bytes = min(memory for _, memory in shares)

    def on_first(self, function: Callable[[], T]) -> T:
        """Call it on rank 0, and give all ranks the result."""
        return self.group.gather(function() if self.leads else None)[0]  # type: ignore[return-value]

    def overwriting(self) -> "Team":
        team = copy.copy(self)
        team.resources = replace(self.resources, overwrite=True)
        return team

    def mine(self, tasks: list[T]) -> list[T]:
        return tasks[self.group.rank :: self.group.size]

    def run(
        self,
        title: str,
        total_bytes: int,
        function: Callable[[T], Iterable[R | None]],
        tasks: Iterable[T | None],
        resumed_bytes: int = 0,
        on_receipt: Callable[[R], bool | None] = lambda receipt: False,
        workers: int | None = None,
        flush: Callable[[], None] = lambda: None,
    ) -> list[R]:
        """Run this rank's tasks. Once `on_receipt` returns True, no rank starts another.

        `flush` is called after the last, so that the phase's time includes its wait for the disk.
        """
        receipts: list[R] = []
        workers = workers or self.workers
        progress, stopped_at, finished = 0, 0.0, False

        def until_stopped() -> Iterator[T | None]:
            for task in tasks:
                if stopped_at:
                    return
                yield task

        self.report.begin(title, total_bytes, resumed_bytes)
        try:
            with contextlib.closing(run_tasks(function, until_stopped(), workers)) as results:
                for receipt in results:
                    if receipt is not None:
                        receipts.append(receipt)
                        progress = progress + receipt.weight | _STOP * bool(on_receipt(receipt))
                    summed = self.group.tick(progress)
                    self.report.advance(resumed_bytes + summed % _STOP)
                    if max(summed, progress) >= _STOP:
                        stopped_at = stopped_at or time.monotonic()
                        if workers == 1 or time.monotonic() > stopped_at + _GRACE_SECONDS:
                            break
            flush()
            for summed in self.group.wait(progress):
                self.report.advance(resumed_bytes + summed % _STOP)
                finished = summed < _STOP
        finally:
            self.report.end(finished)
        return receipts

    def joined(self, values: list[T]) -> list[T]:
        return [value for part in self.group.gather(values) for value in part]


@contextlib.contextmanager
def join_team(resources: Resources, report: Reporter) -> Iterator[Team]:
    reuse_freed_memory()
    with join_ranks() as group:
        yield Team(group, resources, report)


def spans_of(weights: NDArray[Any], target: int, done: Iterable[range] = ()) -> list[range]:
    """Runs of the units that are not done, each of one unit or of `target` weight at most."""
    sums, spans, start = np.append(0, np.cumsum(weights)), [], 0
    for gap in [*sorted(done, key=lambda span: span.start), range(len(weights), len(weights))]:
        while start < gap.start:
            stop = int(sums.searchsorted(sums[start] + target, "right")) - 1
            spans.append(range(start, min(max(stop, start + 1), gap.start)))
            start = spans[-1].stop
        start = max(start, gap.stop)
    return spans
