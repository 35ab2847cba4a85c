"""Writing a dataset from all ranks at once, each range of documents at its own offsets."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import offsets_of
from feedline.errors import file_error
from feedline.jobs.executor import Executor
from feedline.jobs.job import Job
from feedline.jobs.phases import run_spans
from feedline.jobs.publishing import publish
from feedline.jobs.spool import as_bytes
from feedline.preparing.marks_writer import MarksWriter, WrittenMarks, complete_marks
from feedline.storage import local
from feedline.tokens.checksums import RangeHasher
from feedline.tokens.documents import Documents, Position
from feedline.tokens.files import open_dataset_files
from feedline.tokens.layout import MARKED_MODE, new_layout
from feedline.tokens.marks import MARKS, marks_file_bytes, open_marks
from feedline.tokens.meta import (
    CHECKSUMS,
    MANIFEST,
    MARKED_VERSION,
    ORIGINS,
    Manifest,
    MarksInfo,
    MetaTable,
    PackingInfo,
    fingerprint_of,
)
from feedline.tokens.writer import dataset_moves

_MAX_SPAN_BYTES = 32 << 20

_Write = Callable[[str, int, NDArray[Any]], None]  # an array, to a file at an offset


@dataclass(frozen=True, kw_only=True)
class _Ranges:
    """A dataset that is yet to be written, as numbered ranges of documents.

    Any worker can read any span of ranges, and knows where it belongs. A range gets one checksum.
    """

    dtype: np.dtype[Any]
    total: Position
    ends: NDArray[np.int64]  # of the ranges, in documents
    range_bytes: NDArray[np.int64]  # roughly
    span_bytes: int  # what one task should take
    start_of: Callable[[int], Position]  # a range
    # The ranges whose tokens are in the .bin already, with their checksums. `read` omits them.
    in_place: Mapping[int, int] = field(default_factory=dict)
    marked: bool = False  # whether the documents come with marks
    masked: bool = False  # whether those hold a loss mask, and not only the documents' bounds


@dataclass(frozen=True, kw_only=True)
class DocumentRanges(_Ranges):
    read: Callable[[range], Iterable[Documents]]  # a span of ranges
    read_lengths: Callable[[range], Iterable[NDArray[np.int64]]]  # only each document's, quickly


class TableEntries(NamedTuple):
    table: MetaTable
    first: int  # the number of the first entry
    entries: NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class PackedRanges(_Ranges):
    """Its documents are rows. What is known of the true documents comes as entries of tables."""

    read: Callable[[range], Iterable[Documents | TableEntries]]
    tables: Mapping[MetaTable, int]  # with their numbers of entries
    info: PackingInfo


class Assembly:
    def __init__(self, job: Job, ranges: DocumentRanges | PackedRanges) -> None:
        self._job = job
        self._ranges = ranges
        total = ranges.total
        self._layout = new_layout(ranges.dtype, total.sequences, total.documents, ranges.marked)
        self._prefix = staged_prefix(job)
        self._meta_folder = self._prefix + ".meta"
        self._bin = self._prefix + ".bin"
        self._idx = self._prefix + ".idx"
        self._tables = {ORIGINS: total.documents, CHECKSUMS: len(ranges.ends)}
        if isinstance(ranges, PackedRanges):
            self._tables.update(ranges.tables)
        self._marks = os.path.join(self._meta_folder, MARKS)
        self._written_marks: list[WrittenMarks] = []
        self._sizes = {
            self._bin: total.tokens * ranges.dtype.itemsize,
            self._idx: (self._layout.modes or self._layout.boundaries).end,
        }
        for table, entries in self._tables.items():
            self._sizes[self._path_of(table)] = table.at(entries)
        if ranges.marked:
            self._sizes[self._marks] = marks_file_bytes(total.tokens)

    def write(self) -> None:
        self._job.create_files("write", self._sizes)
        self._written_marks = run_spans(
            self._job,
            "write",
            "Writing",
            self._write_span,
            unit_bytes=self._ranges.range_bytes,
            span_cost=self._ranges.span_bytes,
            result_type=WrittenMarks,
            files=lambda span, results: self._sizes,
        )

    def publish(self, manifest: Manifest, add_files: Callable[[str], None]) -> Manifest:
        """Returns the manifest with the dataset's counts and fingerprint filled in.

        `add_files` is called on rank 0, to put any other files into the folder `P.meta/`.
        """
        manifest = self._job.executor.on_rank_zero(lambda: self._complete(manifest, add_files))
        publish(self._job, dataset_moves(self._prefix, self._job.output))
        return manifest

    def _complete(self, manifest: Manifest, add_files: Callable[[str], None]) -> Manifest:
        headers = {self._path_of(table): table.header for table in self._tables}
        headers[self._idx] = self._layout.header
        for path, header in headers.items():
            with local.writing(path) as descriptor:
                local.write_at(descriptor, 0, header)
        add_files(self._meta_folder)
        marks = None
        if self._ranges.marked:
            loss_tokens = complete_marks(self._marks, self._written_marks)
            marks = open_marks(self._meta_folder, self._ranges.total.tokens)
            info = MarksInfo(masked=self._ranges.masked, loss_tokens=loss_tokens)
            manifest = msgspec.structs.replace(manifest, version=MARKED_VERSION, marks=info)
        if isinstance(self._ranges, PackedRanges):
            manifest = msgspec.structs.replace(manifest, packing=self._ranges.info)
        manifest = msgspec.structs.replace(
            manifest,
            fingerprint=fingerprint_of(open_dataset_files(self._prefix), marks),
            dtype=self._ranges.dtype.name,
            checksums=len(self._ranges.ends),
            documents=self._tables[ORIGINS],
            sequences=self._ranges.total.sequences,
            tokens=self._ranges.total.tokens,
        )
        text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
        storage.write_bytes(os.path.join(self._meta_folder, MANIFEST), text)
        for blob in storage.list_blobs(self._meta_folder):
            if blob.path.endswith(".tmp"):  # of an attempt that was killed here
                os.unlink(blob.path)
        return manifest

    def _write_span(self, span: range) -> Iterator[WrittenMarks | None]:
        ranges = self._ranges
        position = ranges.start_of(span.start)
        hasher = RangeHasher(position.documents, ranges.ends[span.start : span.stop])
        with _writing(self._sizes) as write:
            marks_writer = MarksWriter(partial(write, self._marks), position.tokens)
            for documents in ranges.read(span):
                if isinstance(documents, TableEntries):
                    self._write_entries(write, documents)
                    continue
                hasher.feed(documents)
                self._write_documents(write, documents, position)
                if ranges.marked:
                    assert documents.marks is not None
                    marks_writer.add(documents.marks)
                position = position.plus(documents.size)
                yield None
            end = ranges.start_of(span.stop) if span.stop < len(ranges.ends) else ranges.total
            if position != end:
                raise RuntimeError(f"Ranges {span} were to end at {end}, not at {position}.")
            for number in span:
                if number in ranges.in_place:
                    hasher.checksums["tokens"][number - span.start] = ranges.in_place[number]
            self._write_entries(write, TableEntries(CHECKSUMS, span.start, hasher.checksums))
            if ranges.marked:
                yield marks_writer.finish()

    def _path_of(self, table: MetaTable) -> str:
        return os.path.join(self._meta_folder, table.name)

    def _write_entries(self, write: _Write, part: TableEntries) -> None:
        write(self._path_of(part.table), part.table.at(part.first), part.entries)

    def _write_documents(self, write: _Write, documents: Documents, at: Position) -> None:
        layout = self._layout
        token_bytes = self._ranges.dtype.itemsize
        starts = (at.tokens + offsets_of(documents.lengths)[:-1]) * token_bytes
        boundaries = at.sequences + offsets_of(documents.counts)[1:]
        write(self._bin, at.tokens * token_bytes, documents.tokens)
        write(self._idx, layout.lengths.at(at.sequences), documents.lengths)
        write(self._idx, layout.starts.at(at.sequences), starts)
        write(self._idx, layout.boundaries.at(at.documents + 1), boundaries)
        self._write_entries(write, TableEntries(ORIGINS, at.documents, documents.origins))
        if layout.modes:
            modes = np.full(len(documents.lengths), MARKED_MODE, np.int8)
            write(self._idx, layout.modes.at(at.sequences), modes)


def staged_prefix(job: Job) -> str:
    """Where the job builds its dataset."""
    return os.path.join(job.folder, "dataset")


def dataset_bytes(size: Position, dtype: np.dtype[Any]) -> int:
    """What documents of this size take in the `.bin`, the `.idx` and the origins."""
    index_bytes = size.sequences * (4 + 8) + size.documents * 8
    return size.tokens * dtype.itemsize + index_bytes + size.documents * ORIGINS.dtype.itemsize


def span_bytes(executor: Executor, total_bytes: int) -> int:
    """A size of task that gives each worker several, so that none finishes long after the rest."""
    return min(_MAX_SPAN_BYTES, total_bytes // (4 * executor.all_workers))


@contextlib.contextmanager
def _writing(paths: Iterable[str]) -> Iterator[_Write]:
    def write(path: str, offset: int, array: NDArray[Any]) -> None:
        try:
            local.write_at(descriptors[path], offset, as_bytes(array))
        except OSError as error:  # named here, or the file that was opened last would get the blame
            raise file_error(path, error) from None

    with contextlib.ExitStack() as stack:
        descriptors = {path: stack.enter_context(local.writing(path)) for path in paths}
        yield write
