"""The records of a file with all their fields: one after another, or by number.

Both ways read JSONL (also compressed), Parquet and Arrow, local or on S3.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, SupportsIndex

from feedline import storage
from feedline.corpus.blocks import MAX_RECORD_BYTES, Block, open_corpus
from feedline.corpus.inputs import open_input
from feedline.corpus.jsonl_dataset import JsonlDataset
from feedline.corpus.lines import split_lines
from feedline.corpus.records import BadRecord, check_not_array, parse_whole
from feedline.errors import InputError
from feedline.storage.blobs import Blob


class Rows(Protocol):
    """The records of one file, by number. Pickles as its path."""

    path: str
    blob: Blob  # the file as it is stored

    def __len__(self) -> int: ...

    def __getitem__(self, index: SupportsIndex) -> Any: ...

    def line(self, index: SupportsIndex) -> int:
        """A record's line or, in a table, its row. Both count from 1."""


def open_rows(
    path: str, *, keys: Sequence[str] | None = None, cache_dir: storage.PathLike | None = None
) -> Rows:
    """`keys` names the fields that will be used, so that a table's others need not be held."""
    entry = open_input(storage.open_blob(path))
    if entry.is_table:
        from feedline.corpus.table_rows import TableRows  # imports pyarrow

        return TableRows(entry, keys)
    return JsonlDataset(path, cache_dir=cache_dir)


def read_rows(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record with its line or, in a table, its row. Both count from 1."""
    corpus = open_corpus([open_input(storage.open_blob(path))])
    lines_before = 0
    for block in corpus.all_blocks():
        if not lines_before:
            check_not_array(path, block.text)
        entries, total = _entries(block)
        for line, entry in entries:
            try:
                yield lines_before + line, _row(entry)
            except BadRecord as error:
                raise InputError(f"{path}, line {lines_before + line:,}: {error}") from None
        lines_before += total


def _entries(block: Block) -> tuple[list[tuple[int, Any]], int]:
    """Each record, not yet parsed, with its line in the block; and the block's number of lines."""
    if block.rows is not None:
        return list(enumerate(block.rows, 1)), len(block.rows)
    lines = split_lines(block.text)
    entries: list[Any] = [
        bytes(block.text[start:end]) for start, end in zip(lines.starts, lines.ends, strict=True)
    ]
    for record in block.too_long(lines, MAX_RECORD_BYTES):
        entries[record] = BadRecord(f"the record is longer than {MAX_RECORD_BYTES:,} bytes.")
    return list(zip(lines.numbers.tolist(), entries, strict=True)), lines.total


def _row(entry: Any) -> dict[str, Any]:
    if isinstance(entry, BadRecord):
        raise entry
    row = parse_whole(entry) if isinstance(entry, bytes) else entry
    if not isinstance(row, dict):
        raise BadRecord("the line is not a JSON object.")
    return row
