"""Documents that are already tokens, put into the order of their keys."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.corpus.blocks import block_bytes_for
from feedline.jobs.items import Items
from feedline.jobs.job import Job
from feedline.jobs.phases import run_spans
from feedline.jobs.scattered import Scattered, open_sorter
from feedline.jobs.spool import Address, as_bytes
from feedline.preparing.assembly import DocumentRanges
from feedline.tokens.documents import Documents, Position, columns_of


class KeyedDocuments(NamedTuple):
    documents: Documents
    keys: NDArray[np.uint64]
    file: int  # decides between equal keys


ReadKeyed = Callable[[range], Iterable[KeyedDocuments]]


def sort_documents(
    job: Job, ranges: DocumentRanges, read_keyed: ReadKeyed, count: int | None = None
) -> DocumentRanges:
    """The first `count` documents by key. `read_keyed` reads a span of the `ranges`.

    The sort's buckets are the ranges of the result.
    """
    form = _ItemForm(ranges.dtype, ranges.marked)
    scattered = _scatter(job, ranges, read_keyed, form)
    first_documents = offsets_of(scattered.counts)  # of each bucket
    bytes_before = np.stack([offsets_of(column) for column in scattered.sizes[:, 1:].T], axis=1)
    kept = min(count or ranges.total.documents, ranges.total.documents)
    [kept_bytes] = scattered.bytes_before([kept])
    buckets = int(first_documents.searchsorted(kept))
    costs = scattered.costs[:buckets]

    def read(span: range) -> Iterator[Documents]:
        wanted = kept - int(first_documents[span.start])
        for items in scattered.in_order(span):
            documents = form.to_documents(items)
            if len(documents) > wanted:
                documents, _ = documents.split(wanted)
            wanted -= len(documents)
            yield documents

    def read_lengths(span: range) -> Iterator[NDArray[np.int64]]:
        wanted = kept - int(first_documents[span.start])
        for items in replace(scattered.sorter, rows_only=True).in_order(scattered.spills, span):
            lengths = form.document_lengths(items)[:wanted]
            wanted -= len(lengths)
            yield lengths

    return DocumentRanges(
        dtype=ranges.dtype,
        total=form.position(kept, kept_bytes),
        ends=np.minimum(first_documents[1 : buckets + 1], kept),
        range_bytes=costs,
        span_bytes=scattered.span_cost(int(costs.sum())),
        start_of=lambda bucket: form.position(int(first_documents[bucket]), bytes_before[bucket]),
        read=read,
        read_lengths=read_lengths,
        marked=ranges.marked,
        masked=ranges.masked,
    )


class _ItemForm:
    """Documents as the sorter's items.

    A column with one entry for each document is a field of the row, and any other is a column of
    the items. `counts` is not stored, because it follows from the size of `lengths`.
    """

    def __init__(self, token_dtype: np.dtype[Any], marked: bool) -> None:
        columns = [column for column in columns_of(token_dtype, marked) if column.name != "counts"]
        self._fields = [column for column in columns if column.unit == "documents"]
        self._columns = [column for column in columns if column.unit != "documents"]
        fields = [(column.name, column.dtype) for column in self._fields]
        sizes = ("sizes", "<i8", (len(self._columns),))
        self.row_dtype = np.dtype([("key", "<u8"), ("file", "<u4"), *fields, sizes])

    def size_bytes(self, size: Position) -> int:
        column_bytes = sum(column.entries(size) * column.dtype.itemsize for column in self._columns)
        return size.documents * self.row_dtype.itemsize + column_bytes

    def position(self, documents: int, column_bytes: NDArray[np.int64]) -> Position:
        """The size of that many documents, from their bytes in each of the items' columns."""
        entries = {
            column.unit: int(size) // column.dtype.itemsize
            for column, size in zip(self._columns, column_bytes, strict=True)
        }
        return Position(documents, entries["sequences"], entries["tokens"])

    def to_items(self, keyed: KeyedDocuments) -> Items:
        documents = keyed.documents
        rows = np.empty(len(documents), self.row_dtype)
        rows["key"] = keyed.keys
        rows["file"] = keyed.file
        for column in self._fields:
            rows[column.name] = documents.array(column)
        first_sequences = offsets_of(documents.counts)
        starts = {
            "sequences": first_sequences,
            "tokens": offsets_of(documents.lengths)[first_sequences],
        }
        for number, column in enumerate(self._columns):
            rows["sizes"][:, number] = np.diff(starts[column.unit]) * column.dtype.itemsize
        return Items(rows, [as_bytes(documents.array(column)) for column in self._columns])

    def document_lengths(self, items: Items) -> NDArray[np.int64]:
        """From the rows alone."""
        number = [column.name for column in self._columns].index("tokens")
        token_bytes: NDArray[np.int64] = items.rows["sizes"][:, number]
        return token_bytes // self._columns[number].dtype.itemsize

    def to_documents(self, items: Items) -> Documents:
        arrays = {column.name: items.rows[column.name] for column in self._fields}
        for number, column in enumerate(self._columns):
            arrays[column.name] = items.columns[number].view(column.dtype)
            if column.name == "lengths":
                counts = items.rows["sizes"][:, number] // column.dtype.itemsize
                arrays["counts"] = counts.astype(np.int32)
        return Documents(**arrays)


def _scatter(job: Job, ranges: DocumentRanges, read_keyed: ReadKeyed, form: _ItemForm) -> Scattered:
    total_bytes = form.size_bytes(ranges.total)
    sorter = open_sorter(job, form.row_dtype, total_bytes, block_bytes_for(total_bytes))
    job.check_more_scratch(lambda: total_bytes - sorter.spool.size())

    def scatter(span: range) -> Iterator[Address | None]:
        for spilled in sorter.scatter((None, form.to_items(keyed)) for keyed in read_keyed(span)):
            yield spilled.address if spilled else None

    one_spill_bytes = sorter.budget_bytes * 7 // 8
    fair_share_bytes = int(ranges.range_bytes.sum()) // job.executor.all_workers + 1
    spills = run_spans(
        job,
        "scatter",
        "Scattering",
        scatter,
        unit_bytes=ranges.range_bytes,
        span_cost=min(one_spill_bytes, fair_share_bytes),
        result_type=Address,
        files=lambda span, spills: map(sorter.spool.path, spills),
    )
    return Scattered.of(job.executor, sorter, spills)
