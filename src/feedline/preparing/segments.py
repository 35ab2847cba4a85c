"""A segment is the documents of one block of the corpus, as they wait in the scratch folder.

A worker knows neither how many lines nor how many records come before its block. So a segment
counts both from its own start, and `number_segments` adds what lies before it.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.corpus.blocks import FileRange
from feedline.jobs.journal import Receipt
from feedline.jobs.spool import Address, Spool
from feedline.tokens.documents import Documents, Position, columns_of

_RECORD_NUMBER = np.dtype("<i4")


class Skipped(NamedTuple):
    """A bad record. Both of its numbers count from the start of its block."""

    record: int
    line: int
    cause: str


class Segment(Receipt, frozen=True):
    file_range: FileRange
    block: int  # its number in that range
    is_last: bool  # of that range
    records: int  # that were read, whether or not they became documents
    lines: int
    size: Position
    address: Address  # of the documents
    skipped: int  # bad records
    skipped_list: tuple[Address, int] | None  # where they are listed, and in how many bytes
    fault: Skipped | None  # the first bad record, if they are not skipped; the documents end there


class NumberedSegment(NamedTuple):
    """A segment, with what comes before it in its file."""

    segment: Segment
    records_before: int
    lines_before: int


def number_segments(segments: Iterable[Segment]) -> list[NumberedSegment]:
    """The segments are in input order."""
    numbered = []
    file = None
    for segment in segments:
        if segment.file_range.file != file:
            file = segment.file_range.file
            records = 0
            lines = 0
        numbered.append(NumberedSegment(segment, records, lines))
        records += segment.records
        lines += segment.lines
    return numbered


class SegmentStore:
    """Keeps each of a segment's columns, and then the number of each document's record."""

    def __init__(self, folder: str, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._documents = Spool(folder, "documents")
        self._skipped = Spool(folder, "skipped")

    def write(self, documents: Documents, records: NDArray[np.int64]) -> Address:
        columns = columns_of(self.dtype)
        arrays = [documents.array(column).astype(column.dtype, copy=False) for column in columns]
        return self._documents.append([*arrays, records.astype(_RECORD_NUMBER)])

    def read(self, segment: Segment, lines_before: int = 0) -> tuple[Documents, NDArray[np.int64]]:
        """The documents, and the number of each one's record in the block."""
        arrays = {}
        address = segment.address
        for column in columns_of(self.dtype):
            array = self._documents.read(address, column.dtype, column.entries(segment.size))
            arrays[column.name] = array
            address = address.plus(array.nbytes)
        documents = Documents(**arrays)
        documents.origins["line"] += np.uint64(lines_before)
        records = self._documents.read(address, _RECORD_NUMBER, len(documents))
        return documents, records.astype(np.int64)

    def write_skipped(self, skipped: list[Skipped]) -> tuple[Address, int] | None:
        if not skipped:
            return None
        content = np.frombuffer(msgspec.json.encode(skipped), np.uint8)
        return self._skipped.append([content]), len(content)

    def read_skipped(self, segment: Segment) -> list[Skipped]:
        if segment.skipped_list is None:
            return []
        address, size = segment.skipped_list
        content = self._skipped.read(address, np.uint8, size)
        return msgspec.json.decode(content.data, type=list[Skipped])[: segment.skipped]

    def shortened(self, segment: Segment, count: int) -> Segment:
        """The segment with its first `count` documents. Later records count as never read."""
        documents, records = self.read(segment)
        kept, _ = documents.split(count)
        last_record = int(records[count - 1])
        return msgspec.structs.replace(
            segment,
            records=last_record + 1,
            size=kept.size,
            address=self.write(kept, records[:count]),
            skipped=sum(bad.record < last_record for bad in self.read_skipped(segment)),
        )

    def files_of(self, segment: Segment) -> Iterator[str]:
        yield self._documents.path(segment.address)
        if segment.skipped_list:
            yield self._skipped.path(segment.skipped_list[0])

    def remove_documents(self) -> None:
        self._documents.remove()
