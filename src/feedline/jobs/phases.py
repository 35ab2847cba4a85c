"""A phase is one pass of a job over its data. After a kill it goes on from its receipts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.jobs.job import Job
from feedline.jobs.journal import Journal, R, Receipt, begin_attempt

T = TypeVar("T")


@dataclass(frozen=True)
class Phase(Generic[R]):
    job: Job
    attempt: str
    done: list[R]  # the receipts of earlier attempts

    def run(
        self,
        title: str,
        total_bytes: int,
        work: Callable[[T], Iterable[R | None]],
        tasks: Iterable[T | None],
        *,
        files: Callable[[R], Iterable[str]] = lambda receipt: (),
        should_stop: Callable[[R], bool] = lambda receipt: False,
        finish: Callable[[], Iterable[R]] | None = None,
    ) -> list[R]:
        """Run this rank's tasks, and return the receipts of all ranks and attempts.

        `files` names those that hold a receipt's work: they are synced before it is recorded. See
        `Executor.run` for the rest.
        """
        executor = self.job.executor
        journal = Journal(self.job.scratch, self.attempt, executor.group.rank)

        def record(receipt: R) -> None:
            journal.add(receipt, files(receipt))
            if should_stop(receipt):
                executor.group.request_stop()

        with contextlib.closing(journal):
            receipts = executor.run(
                title,
                total_bytes,
                work,
                tasks,
                resumed_bytes=sum(receipt.work_bytes for receipt in self.done),
                on_receipt=record,
                finish=finish,
                flush=journal.close,
            )
        return self.done + executor.gather_lists(receipts)


def open_phase(job: Job, name: str, receipt_type: type[R]) -> Phase[R]:
    attempt, done = job.executor.on_rank_zero(
        lambda: begin_attempt(job.scratch, name, receipt_type)
    )
    return Phase(job, attempt, done)


class SpanReceipt(Receipt, Generic[T], frozen=True):
    start: int
    stop: int
    results: list[T]


def run_spans(
    job: Job,
    name: str,
    title: str,
    work: Callable[[range], Iterable[T | None]],
    *,
    unit_bytes: NDArray[np.int64],
    span_cost: int,
    unit_costs: NDArray[np.int64] | None = None,
    result_type: Any = None,
    files: Callable[[range, list[T]], Iterable[str]] = lambda span, results: (),
) -> list[T]:
    """Run a phase whose work is a row of numbered units, and return its results in their order.

    The units that no earlier attempt finished are cut into spans, and each span is one task. A span
    costs `span_cost` at most, where a unit costs its bytes unless `unit_costs` says otherwise.
    `work` yields values of `result_type`, if it has any, and None as a heartbeat.
    """

    def work_on(span: range) -> Iterator[SpanReceipt[T] | None]:
        results = []
        for result in work(span):
            if result is not None:
                results.append(result)
            yield None
        work_bytes = int(unit_bytes[span.start : span.stop].sum())
        yield SpanReceipt(work_bytes, span.start, span.stop, results)

    phase = open_phase(job, name, SpanReceipt[result_type])
    done = [range(receipt.start, receipt.stop) for receipt in phase.done]
    spans = cut_spans(unit_bytes if unit_costs is None else unit_costs, span_cost, done)
    receipts = phase.run(
        title,
        int(unit_bytes.sum()),
        work_on,
        job.executor.my_share(spans),
        files=lambda receipt: files(range(receipt.start, receipt.stop), receipt.results),
    )
    receipts.sort(key=lambda receipt: receipt.start)
    return [result for receipt in receipts for result in receipt.results]


def cut_spans(costs: NDArray[Any], span_cost: int, done: Iterable[range] = ()) -> list[range]:
    """Spans of the units that are not done. Each costs `span_cost` at most, or is a single unit."""
    sums = offsets_of(costs)
    end = range(len(costs), len(costs))
    spans = []
    start = 0
    for skipped in [*sorted(done, key=lambda span: span.start), end]:
        while start < skipped.start:
            fitting = int(sums.searchsorted(sums[start] + span_cost, "right")) - 1
            stop = min(max(fitting, start + 1), skipped.start)
            spans.append(range(start, stop))
            start = stop
        start = max(start, skipped.stop)
    return spans
