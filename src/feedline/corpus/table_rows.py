"""Random access to the rows of a Parquet or Arrow file.

One row of a Parquet file cannot be read without decoding its neighbours, so the columns that are
needed are held in memory, as the text of a compressed JSONL file is.
"""

import bisect
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from feedline.corpus import tables
from feedline.corpus.inputs import Input
from feedline.corpus.jsonl_dataset import MAX_DECODED_BYTES
from feedline.corpus.records import BadRecord
from feedline.errors import FeedlineError, InputError, OutOfRangeError


class TableRows:
    """The `Rows` of a table."""

    def __init__(self, entry: Input, keys: Sequence[str] | None) -> None:
        self.path = entry.path
        self.blob = entry.blob
        self._entry = Input(entry.blob.tolerating_touch(), entry.kind)
        self._keys = keys
        self._batches: list[Any] = []
        self._starts = [0]  # the first row of each batch, and then the number of rows
        held_bytes = 0
        for batch, _ in tables.read_batches(entry):
            batch = _only_columns_of(batch, keys)
            held_bytes += batch.nbytes
            if held_bytes > MAX_DECODED_BYTES:
                raise FeedlineError(
                    f"{self.path} holds more than {MAX_DECODED_BYTES:,} bytes of values. At that "
                    "size, random access needs the file as uncompressed JSONL."
                )
            self._batches.append(batch)
            self._starts.append(self._starts[-1] + batch.num_rows)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Any:
        number = self.line(index) - 1
        batch = bisect.bisect_right(self._starts, number) - 1
        [row] = tables.to_rows(self._batches[batch].slice(number - self._starts[batch], 1))
        if isinstance(row, BadRecord):
            raise InputError(f"{self.path}, row {number + 1:,}: {row}")
        return row

    def line(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise OutOfRangeError(f"{self.path} has {len(self):,} rows, so no {number:,}.")
        return number % len(self) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return TableRows, (self._entry, self._keys)


def _only_columns_of(batch: Any, keys: Sequence[str] | None) -> Any:
    """All columns stay if a key names none of them, so that the error can list what there is."""
    if keys is None:
        return batch
    names = batch.schema.names
    columns = [[name for name in names if name in (key, key.split(".")[0])] for key in keys]
    if not all(columns):
        return batch
    return batch.select(sorted({name for of_key in columns for name in of_key}))
