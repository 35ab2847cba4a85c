"""Stored JSON that carries a `version`: a newer one is refused before its shape is judged."""

import codecs
from typing import Any, TypeVar

import msgspec

from feedline import storage
from feedline.errors import FeedlineError

MAX_JSON_BYTES = 1 << 30

T = TypeVar("T")


def check_version(found: object, newest: int, place: str) -> None:
    if type(found) is not int or found < 1:
        raise FeedlineError(f"{place} has no valid version: it is damaged, or not feedline's.")
    if found > newest:
        raise FeedlineError(
            f"{place} has version {found}, and this feedline reads up to version {newest}. "
            "Upgrade feedline."
        )


def convert_versioned(value: object, schema: type[T], newest: int, place: str) -> T:
    check_version(value.get("version") if isinstance(value, dict) else None, newest, place)
    try:
        return msgspec.convert(value, schema)
    except (msgspec.ValidationError, RecursionError) as error:
        raise FeedlineError(f"{place} is damaged: {error}") from None


def read_json(path: str) -> Any:
    """Other people's files may have `MAX_JSON_BYTES`. What we saved, we load at any size."""
    blob, start = storage.open_start(path, 1 << 20)
    limit = blob.size if start.startswith(b'{"version":') else MAX_JSON_BYTES
    return decode_json(storage.read_rest(blob, start, limit), path)


def decode_json(content: bytes, path: str) -> Any:
    try:
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        raise FeedlineError(f"{path} is not valid JSON: {error}") from None


def read_versioned(path: str, schema: type[T], newest: int) -> T:
    return convert_versioned(read_json(path), schema, newest, path)


def write_json(path: str, value: object) -> None:
    storage.write_bytes(path, msgspec.json.encode(value) + b"\n")
