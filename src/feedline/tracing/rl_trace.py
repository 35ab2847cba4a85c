from typing import Any  # SHIM (the whole file)

from feedline.reporting import Reporter
from feedline.tracing import trace
from feedline.tracing.opening import open_for_tracing


def trace_step(source: str, step: int) -> dict[str, Any]:
    return trace.trace_step(open_for_tracing(source, None, Reporter()), step, Reporter())


def steps_with(source: str, file: str, line: int) -> list[int]:
    run = open_for_tracing(source, None, Reporter())
    return trace.steps_with(run, file, line, None, Reporter())
