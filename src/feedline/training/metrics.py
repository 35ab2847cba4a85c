"""A run's metrics.jsonl, a line a step, and the same numbers for TensorBoard.

Both are written to local files. For a run on S3 those are temporary, and are copied there whenever
the run saves, once a minute, and at the end.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.runs.files import METRICS_FILE

_BOARD_FOLDER = "tensorboard"
_UPLOAD_SECONDS = 60
_MAX_BYTES = 16 << 30


def read_metrics(path: str) -> Iterator[dict[str, Any]]:
    """The lines of a metrics file. An unfinished last line, as a killed run leaves, is ignored."""
    content = storage.read_bytes(path, limit=_MAX_BYTES)
    for number, line in enumerate(content.splitlines(keepends=True), 1):
        try:
            values = json.loads(line)  # unlike msgspec, takes NaN and a byte-order mark
        except (ValueError, RecursionError):
            if not line.endswith((b"\n", b"\r")) or not line.strip():
                continue
            values = None
        step = values.get("step") if isinstance(values, dict) else None
        if type(step) is not int or not 0 <= step < 1 << 63:
            raise FeedlineError(
                f'{path}, line {number:,}: not a JSON object with a whole "step". Remove the line.'
            )
        yield values


class MetricsLog:
    """Opening it drops the lines from `first_step` on, which a resumed run will write again."""

    def __init__(self, folder: str, first_step: int) -> None:
        self._folder = folder
        self._spool = tempfile.TemporaryDirectory() if storage.is_remote(folder) else None
        self._local = self._spool.name if self._spool else folder
        earlier, path = storage.join(folder, METRICS_FILE), storage.join(self._local, METRICS_FILE)
        lines = read_metrics(earlier) if storage.exists(earlier) else iter(())
        storage.write_bytes(path, b"".join(_line(v) for v in lines if v["step"] < first_step))
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 (closed by __exit__)
        self._board = _open_board(os.path.join(self._local, _BOARD_FOLDER), first_step)
        self._published_at = time.monotonic()

    def write(self, values: Mapping[str, Any]) -> None:
        """`values` has a "step". A number that is not finite is stored as null."""
        self._file.write(_line(values))
        self._chart(values, values["step"])
        if time.monotonic() - self._published_at > _UPLOAD_SECONDS:
            self.publish()

    def amend(self, last: Mapping[str, Any], more: Mapping[str, Any]) -> None:
        """Add to the values that were written last."""
        self._file.truncate(self._file.tell() - len(_line(last)))
        self._file.write(_line({**last, **more}))
        self._chart(more, last["step"])

    def publish(self) -> None:
        """Make what was written durable."""
        if self._board:
            self._board.flush()
        if self._spool:
            storage.copy_folder(self._local, self._folder)
        else:
            os.fsync(self._file.fileno())
        self._published_at = time.monotonic()

    def _chart(self, values: Mapping[str, Any], step: int) -> None:
        for key, value in values.items():
            if self._board and key != "step" and isinstance(value, int | float):
                self._board.add_scalar(key, value, step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.publish()
        self._file.close()
        if self._board:
            self._board.close()
        if self._spool:
            self._spool.cleanup()


def _line(values: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode(values) + b"\n"


def _open_board(folder: str, first_step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:  # the extra "rl" does not bring TensorBoard
        return None
    return SummaryWriter(folder, purge_step=first_step)
