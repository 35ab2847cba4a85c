"""Random access to the records of a JSONL file."""

import codecs
import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

from feedline import storage
from feedline.corpus.blocks import BLOCK_BYTES, MAX_RECORD_BYTES
from feedline.corpus.inputs import Input, open_input
from feedline.corpus.line_index import Entries, LineIndex, join_entries
from feedline.corpus.lines import split_lines
from feedline.corpus.records import BadRecord, check_not_array, parse_whole
from feedline.corpus.streams import HEAD_BYTES, text_chunks
from feedline.corpus.text_blocks import TextBlock, cut_stream
from feedline.errors import FeedlineError, InputError, OutOfRangeError, changed_error
from feedline.storage.blobs import Blob
from feedline.storage.cache import Cache

MAX_DECODED_BYTES = 1 << 30


class JsonlDataset:
    """The parsed records of a JSONL file, local or on S3, by number. Blank lines do not count.

    The line index is found or built on opening. A compressed or UTF-16 file cannot be read by
    offset, so its text is held in memory. A dataset pickles as its path.
    """

    def __init__(self, path: storage.PathLike, *, cache_dir: storage.PathLike | None = None):
        self._cache_dir = storage.absolute(storage.as_path(cache_dir)) if cache_dir else None
        entry = open_input(storage.open_blob(storage.as_path(path)))
        self.path = entry.path
        self.blob = entry.blob
        if entry.is_table:
            raise FeedlineError(f"{self.path} is a table ({entry.kind}), not JSONL.")
        self._opened = entry.blob.tolerating_touch()
        self._text: Blob | _HeldText
        if entry.kind == "plain":
            self._text = self._opened
            self._check_start()
            index = LineIndex.of(entry, Cache(self._cache_dir))
            self._entries = index.find() or index.build(storage.allows_side_files(self.path))
        else:
            self._text, self._entries = _decode(entry)
            self._check_start()
        self._offsets = self._entries.array["offset"]
        self._lines = self._entries.array["line"]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: SupportsIndex) -> Any:
        number = self._number(index)
        self._entries.check()
        start = int(self._offsets[number])
        stop = int(self._offsets[number + 1]) if number + 1 < len(self) else self._text.size
        try:
            if stop - start > MAX_RECORD_BYTES + 1 and stop <= self._text.size:
                raise BadRecord(f"the record is longer than {MAX_RECORD_BYTES:,} bytes.")
            return parse_whole(self._text.read(start, stop - start).rstrip())
        except BadRecord as error:
            raise InputError(f"{self.path}, line {self.line(number):,}: {error}") from None

    def line(self, index: SupportsIndex) -> int:
        """The line of a record, counted from 1."""
        self._entries.check()
        return int(self._lines[self._number(index)])

    def __repr__(self) -> str:
        return f"JsonlDataset({self.path!r})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self.path, self._cache_dir, self.blob.version, self._opened

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        path, cache_dir, version = state[:3]
        JsonlDataset.__init__(self, path, cache_dir=cache_dir)
        if self.blob.version == version:
            return
        opened = state[3] if len(state) > 3 else None  # feedline 0.1 did not save it
        if opened is None or opened.size != self.blob.size:
            raise changed_error(path)
        opened.read(0, min(opened.size, 1))  # raises unless the file was only touched

    def _check_start(self) -> None:
        head = self._text.read(0, min(self._text.size, HEAD_BYTES))
        check_not_array(self.path, head.removeprefix(codecs.BOM_UTF8))

    def _number(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise OutOfRangeError(f"{self.path} has {len(self):,} records, so no {number:,}.")
        return number % len(self)


class _HeldText:
    """Text in memory, which is read like a blob."""

    def __init__(self, content: bytearray) -> None:
        self._content = memoryview(content)
        self.size = len(content)

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._content[offset : offset + length])


def _decode(entry: Input) -> tuple[_HeldText, Entries]:
    """The text of a file that is compressed or not UTF-8, and the index of that text."""
    content = bytearray()

    def blocks() -> Iterator[TextBlock]:
        chunks = text_chunks(entry.blob.stream(), entry.path)
        for block in cut_stream(chunks, BLOCK_BYTES, limit_bytes=MAX_DECODED_BYTES):
            if block.last_line_cut or len(content) + len(block.text) > MAX_DECODED_BYTES:
                raise FeedlineError(
                    f"{entry.path} holds more than {MAX_DECODED_BYTES:,} bytes of text. At that "
                    "size, random access needs the file as uncompressed UTF-8."
                )
            yield block._replace(offset=len(content))
            content.extend(block.text)

    entries = join_entries((block.offset, split_lines(block.text)) for block in blocks())
    return _HeldText(content), Entries(entries)
