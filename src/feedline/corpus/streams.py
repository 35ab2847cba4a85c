"""A file's text as UTF-8 with line feeds, however it was compressed and saved."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from functools import partial

from feedline.corpus.compression import DamagedStream, compression_of, decompress
from feedline.errors import InputError

HEAD_BYTES = 1 << 16  # of a file, by which its format is told

_CHUNK_BYTES = 1 << 20
_NOT_TEXT = {
    "a zip archive": rb"PK\x03\x04",
    "a tar archive": rb"(?s).{257}ustar(\x00|  \x00)",
    "an LZ4 file": rb"\x04\x22\x4d\x18",
    "a 7z archive": rb"7z\xbc\xaf",
    "a compressed Parquet file": rb"PAR1\x15",
    "a compressed Arrow file": rb"ARROW1\0\0|\xff\xff\xff\xff",
    "compressed twice": rb"\x1f\x8b|\x28\xb5\x2f\xfd",
}


def is_plain(head: bytes) -> bool:
    """Whether a file that begins like this is UTF-8 with line feeds as it is."""
    if compression_of(head) or _other_format(head) or _ends_lines_in_cr(head):
        return False
    return _encoding_of(head).startswith("utf-8")


def text_chunks(file: io.BufferedReader, path: str) -> Iterator[bytes]:
    """The text in chunks of any size, without a leading byte-order mark."""
    if compression := compression_of(file.peek(16)):
        chunks = decompress(file, compression, path)
    else:
        chunks = iter(partial(file.read1, _CHUNK_BYTES), b"")
    head, chunks = _peek(chunks)
    if other := _other_format(head):
        raise InputError(f"{path} is {other}. Unpack it first.")
    encoding = _encoding_of(head)
    if not encoding.startswith("utf-8"):
        head, chunks = _peek(_as_utf8(chunks, encoding, path))
    ends_lines_in_cr = _ends_lines_in_cr(head)
    first = next(chunks).removeprefix(codecs.BOM_UTF8)
    for chunk in itertools.chain([first], chunks):
        yield chunk.replace(b"\r", b"\n") if ends_lines_in_cr else chunk


def _encoding_of(head: bytes) -> str:
    encoding = json.detect_encoding(head)
    # Without a byte-order mark it goes by a single zero byte, which no JSON has. But `shuffle`
    # takes any lines, such as "1\0name", and must leave those as they are.
    unmarked = encoding.endswith(("-le", "-be"))
    if unmarked and not re.match("[\x01-\xff]{2}", head[:8].decode(encoding, "replace")):
        return "utf-8"
    return encoding


def _other_format(head: bytes) -> str | None:
    return next((name for name, magic in _NOT_TEXT.items() if re.match(magic, head)), None)


def _ends_lines_in_cr(head: bytes) -> bool:
    if b"\n" in head:
        return False
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        return b"}\r{" in head  # inside a JSON record, a carriage return is only white space
    return b"\r" in head.rstrip()


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The head of the text, and all of the text again, whose first chunk holds that head."""
    start = bytearray()
    try:
        for chunk in chunks:
            start += chunk
            if len(start) >= HEAD_BYTES:
                break
    except DamagedStream as error:
        raise error.after_lines(start.count(b"\n")) from None
    return bytes(start[:HEAD_BYTES]), itertools.chain([bytes(start)], chunks)


def _as_utf8(chunks: Iterator[bytes], encoding: str, path: str) -> Iterator[bytes]:
    """A lone surrogate passes, so that it is reported with its record."""
    try:
        for text in codecs.iterdecode(chunks, encoding, "surrogatepass"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise DamagedStream(path, f"not valid {encoding.upper()} ({error.reason})") from None
