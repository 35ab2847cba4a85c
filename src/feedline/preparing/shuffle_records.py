"""What `shuffle` must know of its files beyond their lines: headers, and records that span lines.

Moving lines would put a table's header among its rows, and tear apart a record of several lines.
Parsing every line would cost more than the shuffle, so this looks only for the telltale signs.
"""

import json
import os
import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from feedline.corpus.blocks import Corpus, FileRange
from feedline.corpus.compression import without_archive_suffix
from feedline.corpus.finding import JSON_SUFFIXES
from feedline.corpus.input_warnings import list_paths
from feedline.corpus.lines import offsets_where, split_lines
from feedline.corpus.streams import HEAD_BYTES
from feedline.errors import InputError, warn
from feedline.threads import map_all

_Syntax = Literal["json", "csv", "tsv", "text"]

_SYNTAX_BY_SUFFIX: dict[str, _Syntax] = {
    **dict.fromkeys(JSON_SUFFIXES, "json"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
}
_SAMPLE_BYTES = 1 << 20
_QUOTED_CELL = rb'"(?:[^"]|"")*+'
_CELL_LEFT_OPEN = rb'(?:(?:%(cell)b"|(?!")[^%(separators)b]*+)[%(separators)b])*+%(cell)b'
_CSV_CELL_LEFT_OPEN = re.compile(_CELL_LEFT_OPEN % {b"cell": _QUOTED_CELL, b"separators": b",;\t"})
_BAR_CELL_LEFT_OPEN = re.compile(_CELL_LEFT_OPEN % {b"cell": _QUOTED_CELL, b"separators": b"|"})
_QUOTE_AT_A_TAB = re.compile(rb'(^|\t)"|"(\t|\r?\n)')
_JSON_CAUSE = (
    "a JSON value spans several lines, and shuffle moves single lines. Convert the file to one "
    "record on each line, with jq -c '.[]' for an array, or else jq -c ."
)
_CELL_CAUSE = (
    "a quoted cell spans several lines, and shuffle moves single lines. Convert the table to "
    "JSONL. If its quotes are only text, give it a name that ends in .txt."
)


@dataclass(frozen=True)
class _File:
    syntax: _Syntax
    first_line: bytes  # that is not blank, if there is one


@dataclass(frozen=True)
class LineRecords:
    header: bytes  # to put on top of each output; empty without --header
    _files: list[_File]

    def describe_header(self) -> str:
        return f"Header: {_shown(self.header)}"

    @property
    def header_lines(self) -> int:
        """Of each input."""
        return 1 if self.header else 0

    def find_unfinished(
        self,
        file: int,
        text: bytes | memoryview,
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
    ) -> tuple[int, str] | None:
        """The first of some lines in `text` that is only a part of a record, and the cause."""
        about = self._files[file]
        if about.syntax == "text":
            return None
        if about.syntax == "json":
            for number in np.flatnonzero(ends - starts <= len(b"{\r\n")).tolist():
                if bytes(text[starts[number] : ends[number]]).strip() in (b"{", b"["):
                    return number, _JSON_CAUSE
            return None
        quotes = offsets_where(np.frombuffer(text, np.uint8), lambda part: part == ord('"'))
        quotes_by_line = quotes.searchsorted(ends) - quotes.searchsorted(starts)
        for number in np.flatnonzero(quotes_by_line % 2).tolist():
            if _is_part_of_a_row(about, bytes(text[starts[number] : ends[number]])):
                return number, _CELL_CAUSE
        return None


def inspect_inputs(corpus: Corpus, with_header: bool) -> LineRecords:
    """Look at the start of each file."""
    numbers = range(len(corpus.inputs))
    files = map_all(lambda file: _inspect(corpus, file, with_header), numbers, threads=16)
    by_path = [(entry.path, about) for entry, about in zip(corpus.inputs, files, strict=True)]
    if with_header:
        return LineRecords(_common_header(by_path), files)
    if tables := [path for path, about in by_path if about.syntax in ("csv", "tsv")]:
        warn(
            f"The first line of {list_paths(tables)} is shuffled like any other. If it names the "
            "columns, add --header."
        )
    return LineRecords(b"", files)


def _inspect(corpus: Corpus, file: int, with_header: bool) -> _File:
    path = corpus.inputs[file].path
    # Of a long line, only a header is needed whole.
    start = _read_start(corpus, file, corpus.max_record_bytes if with_header else _SAMPLE_BYTES)
    if _begins_with_json_of_several_lines(start):
        raise InputError(f"{path}, line 1: {_JSON_CAUSE}")
    lines = split_lines(start)
    first_line = start[lines.starts[0] : lines.ends[0]] if len(lines.ends) else b""
    _, suffix = os.path.splitext(without_archive_suffix(path).lower())
    if suffix in _SYNTAX_BY_SUFFIX:
        return _File(_SYNTAX_BY_SUFFIX[suffix], first_line)
    if with_header:
        return _File("tsv" if b"\t" in first_line else "csv", first_line)
    return _File("text", first_line)


def _read_start(corpus: Corpus, file: int, limit_bytes: int) -> bytes:
    """Some whole lines, from the first small block that has one that is not blank."""
    entry = corpus.inputs[file]
    size = entry.blob.size
    sample = replace(corpus, block_bytes=HEAD_BYTES, max_record_bytes=limit_bytes)
    step = HEAD_BYTES if entry.kind == "plain" else size
    for start in range(0, size, step):
        stop = min(start + step, size)
        for block in sample.blocks(FileRange(file, start, stop, stop - start)):
            if (text := bytes(block.text)).strip():
                return text
    return b""


def _begins_with_json_of_several_lines(start: bytes) -> bool:
    text = start[:_SAMPLE_BYTES].decode(errors="replace").strip()
    if not text.startswith(("[", "{")) or "\n" not in text:
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.pos >= len(text)  # it is sound as far as it was read
    except (ValueError, RecursionError):
        return False
    return "\n" in text[:end]


def _common_header(files: list[tuple[str, _File]]) -> bytes:
    headers = [(path, about.first_line) for path, about in files if about.first_line]
    if not headers:
        return b""
    first_path, header = headers[0]
    if re.fullmatch(rb"sep=.\s*", header):
        raise InputError(
            f"--header: {first_path} begins with {_shown(header)}, which is a note for Excel and "
            "not the names of the columns. Remove that line."
        )
    for path, other in headers:
        if other.rstrip(b"\r\n") != header.rstrip(b"\r\n"):
            raise InputError(
                f"--header: {first_path} begins with {_shown(header)}, but {path} with "
                f"{_shown(other)}. The files of one shuffle need the same columns."
            )
    return header


def _shown(line: bytes) -> str:
    return '"' + line[:100].decode(errors="replace").strip() + '"'


def _is_part_of_a_row(about: _File, line: bytes) -> bool:
    """For a line with an odd number of quotes."""
    if about.syntax == "csv":
        first_separator = re.search(rb"[,;\t|]", about.first_line)
        has_bars = first_separator is not None and first_separator[0] == b"|"
        if has_bars and _BAR_CELL_LEFT_OPEN.fullmatch(line):
            return True
        return bool(_CSV_CELL_LEFT_OPEN.fullmatch(line))
    # Many TSV files know no quoting, and their cells may begin or end with a quote. Only a line
    # that lacks some of the columns is not a whole row.
    lacks_columns = line.count(b"\t") != about.first_line.count(b"\t")
    return lacks_columns and bool(_QUOTE_AT_A_TAB.search(line))
