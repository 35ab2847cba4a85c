"""Writing a dataset from all ranks at once, each range of documents at its own offsets."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import offsets_of
from feedline.preparing.job import Job
from feedline.preparing.journal import Receipt
from feedline.preparing.publishing import publish
from feedline.preparing.spool import as_bytes
from feedline.preparing.team import spans_of
from feedline.storage import local
from feedline.storage.blobs import file_error
from feedline.tokens.documents import Documents, Position, RangeHasher
from feedline.tokens.files import open_dataset_files
from feedline.tokens.layout import new_layout
from feedline.tokens.meta import CHECKSUMS, MANIFEST, ORIGINS, Manifest
from feedline.tokens.writer import dataset_moves

TASK_BYTES = 32 << 20


@dataclass(frozen=True)
class Content:
    """A dataset to be, as ranges of documents. Each range gets one checksum."""

    dtype: np.dtype[Any]
    total: Position
    ends: NDArray[np.int64]  # of the ranges, in documents
    weights: NDArray[np.int64]
    task_weight: int
    start: Callable[[int], Position]  # of a range
    read: Callable[[range], Iterable[Documents]]


class _Written(Receipt, frozen=True):
    start: int
    stop: int


class Assembly:
    def __init__(self, job: Job, content: Content) -> None:
        self._job, self._content = job, content
        self._layout = new_layout(content.dtype, content.total.sequences, content.total.documents)
        self._prefix = os.path.join(job.folder, "dataset")
        self.meta_folder = self._prefix + ".meta"
        self._sizes = {
            self._prefix + ".bin": content.total.tokens * content.dtype.itemsize,
            self._prefix + ".idx": self._layout.boundaries.end,
            os.path.join(self.meta_folder, ORIGINS.name): ORIGINS.at(content.total.documents),
            os.path.join(self.meta_folder, CHECKSUMS.name): CHECKSUMS.at(len(content.ends)),
        }

    def write(self) -> None:
        job, weights = self._job, self._content.weights
        job.create("write", self._sizes)
        phase = job.phase("write", _Written)
        done = (range(written.start, written.stop) for written in phase.done)
        tasks = job.team.mine(spans_of(weights, self._content.task_weight, done))
        phase.run("Writing", int(weights.sum()), self._write, tasks, lambda _: self._sizes)

    def publish(self, manifest: Manifest, add_files: Callable[[], object]) -> Manifest:
        """`add_files` puts the rest into `meta_folder`, on rank 0."""

        def complete() -> Manifest:
            headers = b"", self._layout.header, ORIGINS.header, CHECKSUMS.header
            for path, header in zip(self._sizes, headers, strict=True):
                with local.writing(path) as descriptor:
                    local.write_at(descriptor, 0, header)
            add_files()
            whole = msgspec.structs.replace(
                manifest,
                fingerprint=open_dataset_files(self._prefix).fingerprint,
                dtype=self._content.dtype.name,
                checksums=len(self._content.ends),
                **self._content.total._asdict(),
            )
            text = msgspec.json.format(msgspec.json.encode(whole)) + b"\n"
            storage.write_bytes(os.path.join(self.meta_folder, MANIFEST), text)
            for blob in storage.list_blobs(self.meta_folder):
                if blob.path.endswith(".tmp"):  # of an attempt that was killed here
                    os.unlink(blob.path)
            return whole

        whole = self._job.team.on_first(complete)
        publish(self._job, dataset_moves(self._prefix, self._job.output))
        return whole

    def _write(self, ranges: range) -> Iterator[_Written | None]:
        content, part = self._content, slice(ranges.start, ranges.stop)
        position = content.start(ranges.start)
        summer = RangeHasher(position.documents, content.ends[part])
        with contextlib.ExitStack() as stack:
            *files, sums = (stack.enter_context(_writer(path)) for path in self._sizes)
            for documents in content.read(ranges):
                summer.feed(documents)
                position = self._put(documents, position, *files)
                yield None
            end = content.start(ranges.stop) if ranges.stop < len(content.ends) else content.total
            if position != end:
                raise RuntimeError(f"Ranges {ranges} were to end at {end}, not at {position}.")
            sums(CHECKSUMS.at(ranges.start), summer.records)
        yield _Written(int(content.weights[part].sum()), ranges.start, ranges.stop)

    def _put(
        self, documents: Documents, at: Position, tokens: "_Put", index: "_Put", origins: "_Put"
    ) -> Position:
        layout, width = self._layout, self._content.dtype.itemsize
        starts = (at.tokens + offsets_of(documents.lengths)) * width
        bounds = at.sequences + offsets_of(documents.counts)
        tokens(at.tokens * width, documents.tokens)
        index(layout.lengths.at(at.sequences), documents.lengths)
        index(layout.starts.at(at.sequences), starts[:-1])
        index(layout.boundaries.at(at.documents + 1), bounds[1:])
        origins(ORIGINS.at(at.documents), documents.origins)
        return Position(at.documents + len(documents), int(bounds[-1]), int(starts[-1]) // width)


_Put = Callable[[int, NDArray[Any]], object]


@contextlib.contextmanager
def _writer(path: str) -> Iterator[_Put]:
    def put(offset: int, array: NDArray[Any]) -> None:
        try:
            local.write_at(descriptor, offset, as_bytes(array))
        except OSError as error:  # named here, or the innermost open file would get the blame
            raise file_error(path, error) from None

    with local.writing(path) as descriptor:
        yield put


def task_bytes(job: Job, total_bytes: int) -> int:
    return min(TASK_BYTES, total_bytes // (4 * job.team.all_workers))
