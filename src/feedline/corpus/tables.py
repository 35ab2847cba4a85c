"""Parquet files, and Arrow files as Hugging Face datasets saves them, as rows of Python values."""

import contextlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.corpus.fields import list_names
from feedline.corpus.inputs import Input
from feedline.corpus.records import BadRecord, key_advice
from feedline.errors import InputError
from feedline.storage.blobs import Blob

_MAX_BLOCK_ROWS = 16_384
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def cut(blob: Blob, block_bytes: int) -> list[tuple[int, int, int]]:
    """Runs of row groups of a block's size or more, each with its share of the file's bytes."""
    with _reading(blob):
        metadata = pq.read_metadata(blob.stream(1 << 16))
    sizes = [metadata.row_group(n).total_byte_size + 1 for n in range(metadata.num_row_groups)]
    runs, start, held, passed, total = [], 0, 0, 0, sum(sizes)
    for stop, size in enumerate(sizes, 1):
        held += size
        if held >= block_bytes or stop == len(sizes):
            weight = (passed + held) * blob.size // total - passed * blob.size // total
            runs.append((start, stop, weight))
            start, held, passed = stop, 0, passed + held
    return runs


def read(
    entry: Input, groups: range, key: str | None, block_bytes: int
) -> Iterator[tuple[list[Any], float]]:
    """Blocks of rows, and how far each reaches. A row that cannot be read is a `BadRecord`."""
    with _reading(entry.blob):
        if entry.kind == "parquet":
            batches = _parquet_batches(entry.blob, groups, key)
        else:
            batches = _arrow_batches(entry.blob, key)
        rows: list[Any] = []
        held = 0
        for batch, share in batches:
            step = max(batch.num_rows * block_bytes // (batch.nbytes + 1), 1)
            for start in range(0, batch.num_rows, step):
                part = batch.slice(start, step)
                rows, held = rows + to_rows(part), held + part.nbytes
                if held >= block_bytes // 2 or len(rows) >= _MAX_BLOCK_ROWS:
                    yield rows, share
                    rows, held = [], 0
        if rows:
            yield rows, 1.0


def batches(entry: Input) -> Iterator[Any]:
    """All rows of the file, as Arrow record batches."""
    with _reading(entry.blob):
        if entry.kind == "parquet":
            groups = range(_footer(entry.blob).num_row_groups)
            yield from (batch for batch, _ in _parquet_batches(entry.blob, groups, None))
        else:
            yield from (batch for batch, _ in _arrow_batches(entry.blob, None))


@contextlib.contextmanager
def _reading(blob: Blob) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{blob.path} is cut off or damaged: {cause}") from None


@lru_cache(maxsize=1)
def _footer(blob: Blob) -> Any:
    """Kept, because a file may have thousands of pieces."""
    return pq.read_metadata(blob.stream(1 << 16))


def _parquet_batches(blob: Blob, groups: range, key: str | None) -> Iterator[tuple[Any, float]]:
    file = pq.ParquetFile(
        blob.stream(1 << 16),
        metadata=_footer(blob),
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    names = file.schema_arrow.names
    columns = None if key is None else [key, *_columns(blob, names, key)]
    if key and any(f"{column.path}.".startswith(f"{key}.") for column in file.schema):
        columns = [key]
    total, done = sum(file.metadata.row_group(number).num_rows for number in groups), 0
    for batch in file.iter_batches(256, list(groups), columns, use_threads=False):
        done += batch.num_rows
        yield batch, done / total


def _arrow_batches(blob: Blob, key: str | None) -> Iterator[tuple[Any, float]]:
    file = blob.stream()
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif blob.read(max(blob.size - 8, 0), min(blob.size, 8)) != _END_OF_STREAM:
        raise InputError(f"{blob.path} is cut off: the Arrow stream has no end mark.")
    else:
        batches = reader = pa.ipc.open_stream(file, options=options)
    names = reader.schema.names
    columns = names if key is None else _columns(blob, names, key)
    for batch in batches:
        chosen = batch.select(columns)
        if key and key not in names:
            column = _narrowed(chosen.column(0), key.split(".")[1:])
            chosen = pa.record_batch([column], columns[:1])
        yield chosen, file.tell() / blob.size


def _narrowed(column: Any, path: list[str]) -> Any:
    """A struct without its fields that are off the path, which must not decide a row's fate."""
    if not (path and pa.types.is_struct(column.type) and column.type.get_field_index(path[0]) >= 0):
        return column
    inner = _narrowed(column.field(path[0]), path[1:])
    return pa.StructArray.from_arrays([inner], path[:1], mask=column.is_null())


def _columns(blob: Blob, names: list[str], key: str) -> list[str]:
    if found := [name for name in names if name in (key, key.split(".")[0])]:
        return found
    raise InputError(
        f'{blob.path}: no field "{key}" (this file has: {list_names(names)}). '
        + key_advice(key, names)
    )


def to_rows(batch: Any) -> list[Any]:
    try:
        return batch.to_pylist()  # type: ignore[no-any-return]
    except (ValueError, OverflowError) as error:
        if batch.num_rows > 1:
            return [to_rows(batch.slice(number, 1))[0] for number in range(batch.num_rows)]
        if isinstance(error, UnicodeDecodeError):
            return [BadRecord("the text is not valid UTF-8.")]
        return [BadRecord(f"a value cannot be read: {error}.")]
