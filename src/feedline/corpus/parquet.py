"""Parquet files as Arrow record batches, of a bounded size whatever the size of their rows."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.corpus.table_faults import refuse_joined_files, translate_arrow_errors
from feedline.storage.blobs import Blob

_BATCH_ROWS = 256
_BATCH_BYTES = 8 << 20
_TAIL_BYTES = 8  # after the footer: its length, and "PAR1"


def cut(blob: Blob, block_bytes: int) -> list[tuple[int, int, int]]:
    """Ranges of row groups of a block or more: start, stop, and share of the file's bytes."""
    with translate_arrow_errors(blob):
        footer = _read_footer(blob)
    _check_single_file(blob, footer)
    sizes = [footer.row_group(n).total_byte_size + 1 for n in range(footer.num_row_groups)]
    total = sum(sizes)
    ranges = []
    start = 0
    before = 0  # the size of the groups before `start`
    reached = 0  # and before `stop`
    for stop, size in enumerate(sizes, 1):
        reached += size
        if reached - before >= block_bytes or stop == len(sizes):
            share = reached * blob.size // total - before * blob.size // total
            ranges.append((start, stop, share))
            start = stop
            before = reached
    return ranges


class ParquetReader:
    """Some row groups of a file, or all."""

    def __init__(self, blob: Blob, groups: range | None) -> None:
        footer = _kept_footer(blob)
        if groups is None:
            _check_single_file(blob, footer)
            groups = range(footer.num_row_groups)
        self._groups = groups
        self._file = pq.ParquetFile(
            blob.stream(1 << 16),
            metadata=footer,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.names: list[str] = self._file.schema_arrow.names

    def has_path(self, key: str) -> bool:
        """Whether a dotted key leads to a column or a group of columns."""
        return any(_is_within(column.path, key) for column in self._file.schema)

    def batches(self, columns: list[str] | None) -> Iterator[tuple[Any, float]]:
        """Each batch, and the share of the rows that has been read with it."""
        total = sum(self._file.metadata.row_group(number).num_rows for number in self._groups)
        done = 0
        try:
            for batch in self._sized_batches(columns):
                done += batch.num_rows
                yield batch, done / total
        except (pa.ArrowNotImplementedError, pa.ArrowCapacityError):
            # A nested column of a batch cannot pass 2 GB, which sudden long rows can make it do.
            for number, batch in enumerate(self._iter_batches(columns), 1):
                if number > done:
                    yield batch, number / total

    def _sized_batches(self, columns: list[str] | None) -> Iterator[Any]:
        """The footer's sizes are those of the encoded values, and a dictionary can make long rows
        look short there. So the first batch is one row, and each one's size decides the next's."""
        stated_row_bytes = self._stated_row_bytes(columns)
        done = 0
        for batch in self._iter_batches(columns):
            done += batch.num_rows
            row_bytes = max(stated_row_bytes, batch.nbytes // max(batch.num_rows, 1), 1)
            fitting = max(_BATCH_BYTES // row_bytes, 1)
            self._file.reader.set_batch_size(min(fitting, _BATCH_ROWS - done % _BATCH_ROWS))
            yield batch

    def _iter_batches(self, columns: list[str] | None) -> Iterator[Any]:
        """One row each, until the reader is told otherwise."""
        batches: Iterator[Any] = self._file.iter_batches(
            batch_size=1, row_groups=list(self._groups), columns=columns, use_threads=False
        )
        return batches

    def _stated_row_bytes(self, columns: list[str] | None) -> int:
        """The mean size of a row, in the row group where that is largest."""
        wanted = [
            number
            for number, column in enumerate(self._file.schema)
            if columns is None or any(_is_within(column.path, name) for name in columns)
        ]
        largest = 0
        for group in map(self._file.metadata.row_group, self._groups):
            size = sum(group.column(number).total_uncompressed_size for number in wanted)
            largest = max(largest, size // max(group.num_rows, 1))
        return largest


def _is_within(path: str, key: str) -> bool:
    return f"{path}.".startswith(f"{key}.")


def _read_footer(blob: Blob) -> Any:
    return pq.read_metadata(blob.stream(1 << 16))


_kept_footer = lru_cache(maxsize=1)(_read_footer)  # a file may have thousands of ranges


def _check_single_file(blob: Blob, footer: Any) -> None:
    data_end = len(b"PAR1")
    if footer.num_row_groups:
        group = footer.row_group(footer.num_row_groups - 1)
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            data_end = max(data_end, start + chunk.total_compressed_size)
    footer_start = blob.size - _TAIL_BYTES - footer.serialized_size
    refuse_joined_files(blob, range(data_end, footer_start), seam=b"PAR1PAR1\x15")
