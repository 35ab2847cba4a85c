"""A run's numbers as the bytes of a TensorBoard event file.

TensorBoard's own writers write from a thread, where a full disk ends in a traceback that no caller
can catch. So the library only encodes the events here, and `MetricsLog` writes them.
"""

import importlib.util
import io
import time
from collections.abc import Mapping
from typing import Any


def is_installed() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


def new_file_name() -> str:
    """Within the run's folder. TensorBoard reads files in the order of their names."""
    return f"tensorboard/events.out.tfevents.{time.time():.6f}"


def opening_events(first_step: int) -> bytes:
    """The format's version, and a mark that hides what earlier files say from `first_step` on."""
    version = _encode_event(step=first_step, file_version="brain.Event:2")
    restart = _encode_event(step=first_step, session_log={"status": "START"})
    return version + restart


def scalars_event(step: int, numbers: Mapping[str, float]) -> bytes:
    values = [{"tag": name, "simple_value": number} for name, number in numbers.items()]
    return _encode_event(step=step, summary={"value": values})


def _encode_event(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    encoded = io.BytesIO()
    RecordWriter(encoded).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return encoded.getvalue()
