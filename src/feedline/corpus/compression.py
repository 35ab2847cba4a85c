"""Decompressing gzip, zstd, bzip2 and xz: an archive gives all of its bytes, or an error.

An archive is any number of streams, one after another. The file objects of `bz2` and `lzma` take a
damaged later stream for the end of the file, so we use the libraries' decompressors instead.
"""

import bz2
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from feedline.errors import InputError, warn

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READ_BYTES = 128 << 10
_CHUNK_BYTES = 1 << 20
_MAX_NOTE_BYTES = 4 << 10
# For `zstd --long=31`.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


class Compression(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: bytes  # a regular expression for the start of a file
    new_decompressor: Callable[[], Any]  # for one stream
    padding: bytes  # the bytes that may stand after a stream
    may_end_in_note: bool = False  # as Python's own reader of the format allows


COMPRESSIONS = (
    Compression("gzip", (".gz",), rb"\x1f\x8b", lambda: zlib.decompressobj(wbits=31), b"\0"),
    Compression(
        "zstd",
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda: zstd.ZstdDecompressor(options=_ZSTD_OPTIONS),
        b"",
    ),
    Compression(
        "bzip2",
        (".bz2",),
        rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
        bz2.BZ2Decompressor,
        b"\0\r\n",
        may_end_in_note=True,
    ),
    Compression(
        "xz",
        (".xz",),
        rb"\xfd7zXZ\x00",
        lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
        b"\0\r\n",
        may_end_in_note=True,
    ),
)
ARCHIVE_SUFFIXES = tuple(suffix for entry in COMPRESSIONS for suffix in entry.suffixes)


class DamagedStream(InputError):
    """Raised where the line is not known. Whoever counts lines raises it again, `after_lines`."""

    def __init__(self, path: str, cause: str, line: int = 1) -> None:
        super().__init__(path, cause, line)
        self.path = path
        self.cause = cause
        self.line = line

    def after_lines(self, count: int) -> "DamagedStream":
        return DamagedStream(self.path, self.cause, self.line + count)

    def __str__(self) -> str:
        return f"{self.path}, line {self.line:,}: {self.cause}. Copy or download the file again."


def compression_of(head: bytes) -> Compression | None:
    """By the first bytes of a file."""
    return next((entry for entry in COMPRESSIONS if re.match(entry.magic, head)), None)


def without_archive_suffix(path: str) -> str:
    """`web.jsonl` for `web.jsonl.gz`."""
    stem, suffix = os.path.splitext(path)
    return stem if suffix in ARCHIVE_SUFFIXES else path


def decompress(file: BinaryIO, compression: Compression, path: str) -> Iterator[bytes]:
    """The content in chunks of a megabyte at most."""
    compressed = file.read(_READ_BYTES)
    while compressed:
        decompressor = compression.new_decompressor()
        while not decompressor.eof:
            try:
                chunk = decompressor.decompress(compressed, _CHUNK_BYTES)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                cause = f"the {compression.name} archive is damaged ({error})"
                raise DamagedStream(path, cause) from None
            # zlib hands back the input that it had no room for. The others keep theirs.
            compressed = getattr(decompressor, "unconsumed_tail", b"")
            if chunk:
                yield chunk
            elif not decompressor.eof and not (compressed := file.read(_READ_BYTES)):
                raise DamagedStream(path, f"the {compression.name} archive is cut off")
        compressed = decompressor.unused_data.lstrip(compression.padding)
        while not compressed and (more := file.read(_READ_BYTES)):
            compressed = more.lstrip(compression.padding)
        if compressed and compression.may_end_in_note:
            if len(compressed) <= _MAX_NOTE_BYTES:
                compressed += file.read(_MAX_NOTE_BYTES)
            if _is_note(compressed):
                warn(
                    f"{path}: {len(compressed):,} bytes of text after the {compression.name} "
                    f"archive are left out. They begin with {compressed[:60].decode()!r}."
                )
                return


def _is_note(rest: bytes) -> bool:
    """Whether the rest of a file is a little text, such as a log line or a signature.

    No damage turns a stream into that. Only bzip2's header is text, and it may be all that a cut
    has left. JSON is no note either: those are records that were appended uncompressed.
    """
    if len(rest) > _MAX_NOTE_BYTES or not re.fullmatch(rb"[ -~\t\r\n]+", rest):
        return False
    return not (b"BZh".startswith(rest[:3]) or rest.lstrip().startswith(b"{"))
