"""One record: parsing its line, and finding its text. Here is the last word on what is bad."""

import codecs
import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from feedline.corpus.fields import ABSENT, get_field, names_near, no_such_field, type_name
from feedline.errors import InputError, printable

MAX_NESTING = 500

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_decode = msgspec.json.Decoder().decode


class BadRecord(Exception):
    """Its message is the cause, without the place."""


def parse_line(line: bytes) -> Any:
    """Any JSON value. NaN passes, as does a mark left by joining files; bad text is marked."""
    check_nesting(line)
    try:
        return _decode(line)
    except ValueError:
        pass
    try:
        return json.loads(line.removeprefix(codecs.BOM_UTF8).decode("utf-8", "surrogateescape"))
    except json.JSONDecodeError as error:
        raise BadRecord(_broken(line, error)) from None
    except ValueError:
        raise BadRecord("a number has too many digits.") from None


def parse_whole(line: bytes) -> Any:
    """For readers that hand on every field, so that all text has to be sound."""
    check_nesting(line)
    try:
        return _decode(line)
    except ValueError:
        record = parse_line(line)
    check_text(json.dumps(record, ensure_ascii=False), line)
    return record


def check_nesting(line: bytes) -> None:
    if len(line) > MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING:
        codes = np.frombuffer(_STRING.sub(b"", line), np.uint8)
        depth = 0
        for start in range(0, len(codes), 1 << 20):
            folded = codes[start : start + (1 << 20)] | 32  # "[" becomes "{", and "]" becomes "}"
            depths = depth + np.cumsum((folded == 123).astype(np.int8) - (folded == 125))
            if depths.max() > MAX_NESTING:
                raise BadRecord(f"its values are nested more than {MAX_NESTING} deep.")
            depth = depths[-1]


def check_not_array(path: str, text: bytes | memoryview) -> None:
    """`text` is a file's start. Skipping bad lines would make nonsense of a whole-file array."""
    first, _, rest = bytes(text[: 1 << 16]).lstrip().partition(b"\n")
    if re.match(rb'\[\s*(\{|"|$)', first) and not (first.rstrip().endswith(b"]") and rest.strip()):
        raise InputError(
            f"{path}, line 1: the file is one JSON array, and JSONL has one object on each line. "
            "Convert it with: jq -c '.[]'"
        )


def texts_of(record: Any, key: str, line: bytes = b"") -> list[str]:
    if not isinstance(record, dict):
        raise BadRecord(f"the line holds {type_name(record)}, not a JSON object.")
    value = get_field(record, key, ABSENT, path_first=True)
    if value is ABSENT:
        advice = key_advice(key, names_near(record, key))
        raise BadRecord(f"{no_such_field(record, key)}. {advice}")
    values = value if isinstance(value, list) else [value]
    try:
        texts = [text.decode() if isinstance(text, bytes) else text for text in values]
    except UnicodeDecodeError:
        raise BadRecord("the text is not valid UTF-8.") from None
    for text in texts:
        if not isinstance(text, str):
            verb = "is" if text is value else "has an item that is"
            raise BadRecord(f'the field "{key}" {verb} {type_name(text)}, not text.')
        check_text(text, line)
    return texts


def check_text(text: str, line: bytes) -> None:
    if text.isascii() or not (found := _SURROGATE.search(text)):
        return
    try:
        line.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise BadRecord(
            f"the text is not valid UTF-8 (byte 0x{line[error.start]:02x} at column "
            f"{error.start + 1:,}). Save the file as UTF-8."
        ) from None
    raise BadRecord(
        f"the text has a lone surrogate (\\u{ord(found[0]):04x}), which is half of a character."
    )


def key_advice(key: str, names: Iterable[str]) -> str:
    """The way out when `--key` names no field: one of `names` that is likely to be the text."""
    likely = [name for name in names if name.lower() in (key.lower(), "content", "text", "body")]
    return f"Use --key {printable(likely[0]) if likely else 'to name another'}."


def _broken(line: bytes, error: json.JSONDecodeError) -> str:
    if line.strip() == b"{":
        return "a record spans several lines. JSONL has one on each; convert it with: jq -c ."
    if error.msg == "Extra data":
        return f"not valid JSON: more follows the record, at column {error.pos + 1:,}."
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return "not valid JSON: the line ends before the record does."
    return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1:,}."
