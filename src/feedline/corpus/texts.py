"""The texts of a block's records. A clean block takes one call; any other goes line by line."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.corpus.blocks import Block, Corpus, too_long_cause
from feedline.corpus.lines import Lines, offsets_where, split_lines
from feedline.corpus.records import (
    MAX_NESTING,
    BadRecord,
    as_braces,
    check_nesting,
    check_not_array,
    parse_line,
    texts_of,
)


class Texts(NamedTuple):
    """Record r of a block owns the next `counts[r]` texts. A bad record owns none."""

    texts: list[Any]  # strings; from a `ChatReader`, conversations
    counts: NDArray[np.int64]
    lines: NDArray[np.int64]  # each record's, from 1 in the block
    total_lines: int
    bad: dict[int, str]  # causes, by record


class TextReader:
    """Reads one field of every record."""

    def __init__(self, corpus: Corpus, key: str) -> None:
        self._corpus = corpus
        self._key = key
        self._decoder = _decoder_for(key)
        self._value = attrgetter(".".join("field" for _ in key.split(".")))

    def read(self, block: Block) -> Texts:
        if block.rows is not None:
            values, bad = _read_each(partial(self._of_row, row) for row in block.rows)
            return _texts(values, np.arange(1, len(values) + 1), len(values), bad)
        if block.file_range.start == 0 and block.number == 0:
            check_not_array(self._corpus.inputs[block.file_range.file].path, block.text)
        lines = split_lines(block.text)
        refused = self._past_limits(block, lines)
        if not refused and (clean := self._all_at_once(block, lines)) is not None:
            return _texts(clean, lines.numbers, lines.total, {})
        bounds = enumerate(zip(lines.starts.tolist(), lines.ends.tolist(), strict=True))
        values, bad = _read_each(
            partial(self._of_line, block.text[start:end], refused.get(record))
            for record, (start, end) in bounds
        )
        return _texts(values, lines.numbers, lines.total, bad)

    def _past_limits(self, block: Block, lines: Lines) -> dict[int, str]:
        """The records that are too long or nested too deep, with the cause.

        The parser has a limit on nesting too, but that one moves with the depth of the call stack.
        """
        limit = self._corpus.max_record_bytes
        refused = dict.fromkeys(block.too_long(lines, limit), too_long_cause(limit))
        long = np.flatnonzero(lines.ends - lines.starts > MAX_NESTING)
        if len(long):
            codes = np.frombuffer(block.text, np.uint8)
            opens = offsets_where(codes, lambda part: as_braces(part) == ord("{"))
            counts = opens.searchsorted(lines.ends[long]) - opens.searchsorted(lines.starts[long])
            for record in set(long[counts > MAX_NESTING].tolist()) - set(refused):
                try:
                    check_nesting(bytes(block.text[lines.starts[record] : lines.ends[record]]))
                except BadRecord as error:
                    refused[record] = str(error)
        return refused

    def _all_at_once(self, block: Block, lines: Lines) -> list[Any] | None:
        """Each record's value, or None if any line is in doubt.

        The parser ignores where lines end. But no value can go on from a line that ends in `}` to
        one that begins with `{`, so with as many records as lines each has a line of its own.
        """
        if self._decoder is None:
            return None
        codes = np.frombuffer(block.text, np.uint8)
        lasts = lines.ends - 2
        lasts -= codes[lasts] == ord("\r")
        if (codes[lines.starts] != ord("{")).any() or (codes[lasts] != ord("}")).any():
            return None
        try:
            records = self._decoder.decode_lines(block.text)
        except ValueError:
            return None
        return list(map(self._value, records)) if len(records) == len(lasts) else None

    def _of_line(self, line: bytes | memoryview, refusal: str | None) -> Any:
        if refusal:
            raise BadRecord(refusal)
        if self._decoder:
            with contextlib.suppress(ValueError):
                return self._value(self._decoder.decode(line))
        return texts_of(parse_line(bytes(line)), self._key, self._corpus.advice, bytes(line))

    def _of_row(self, row: Any) -> Any:
        if isinstance(row, BadRecord):
            raise row
        texts = texts_of(row, self._key, self._corpus.advice)
        limit = self._corpus.max_record_bytes
        # A character has four bytes at most, so most texts need not be encoded to tell.
        if sum(map(len, texts)) > limit // 4 and sum(len(t.encode()) for t in texts) > limit:
            raise BadRecord(too_long_cause(limit))
        return texts


def _decoder_for(key: str) -> "msgspec.json.Decoder[Any] | None":
    """One that reads only this field. There is none for a name that JSON has to escape."""
    kind: Any = str | list[str]
    try:
        for name in reversed(key.split(".")):
            kind = msgspec.defstruct("Record", [("field", kind)], rename={"field": name}, gc=False)
    except ValueError:
        return None
    return msgspec.json.Decoder(kind)


def _read_each(readers: Iterable[Callable[[], Any]]) -> tuple[list[Any], dict[int, str]]:
    """Each record's value, and the causes of those that are bad."""
    values = []
    bad = {}
    for record, read in enumerate(readers):
        try:
            values.append(read())
        except BadRecord as error:
            values.append([])
            bad[record] = str(error)
    return values, bad


def _texts(values: list[Any], lines: NDArray[np.int64], total: int, bad: dict[int, str]) -> Texts:
    if list not in set(map(type, values)):
        return Texts(values, np.ones(len(values), np.int64), lines, total, bad)
    lists = [value if isinstance(value, list) else [value] for value in values]
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    return Texts([text for texts in lists for text in texts], counts, lines, total, bad)
