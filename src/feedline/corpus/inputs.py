"""An input file, whose format is told by its content and not by its name."""

import codecs
import re
from dataclasses import dataclass
from typing import Literal

from feedline.corpus.compression import ARCHIVE_SUFFIXES, compression_of
from feedline.corpus.streams import HEAD_BYTES, is_plain
from feedline.errors import FeedlineError
from feedline.storage.blobs import Blob

# Arrow's file, its stream, Feather 1, and the stream of before 0.15, which has no magic number:
# it begins with the length of its schema and an offset into that.
_ARROW = re.compile(rb"ARROW1\0\0|\xff{4}|FEA1\0{4}|..\0\0[\x0c\x10\x14]\0\0\0", re.DOTALL)
_BINARY = re.compile("[\0-\x08\ufffd]")


@dataclass(frozen=True)
class Input:
    """A "plain" file is text that can be read by range; a "stream" only from its start."""

    blob: Blob
    kind: Literal["plain", "stream", "parquet", "arrow"]

    @property
    def path(self) -> str:
        return self.blob.path

    @property
    def is_table(self) -> bool:
        return self.kind in ("parquet", "arrow")

    @property
    def unit(self) -> str:
        """The word for a record's place in this file."""
        return "row" if self.is_table else "line"


def open_input(blob: Blob) -> Input:
    head = blob.read(0, min(blob.size, HEAD_BYTES))
    if head.startswith(b"PAR1") and (b"\0" in head or blob.path.endswith(".parquet")):
        return Input(blob, "parquet")
    if _ARROW.match(head):
        return Input(blob, "arrow")
    if head.startswith(b"version https://git-lfs"):
        raise FeedlineError(f"{blob.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if blob.path.endswith((*ARCHIVE_SUFFIXES, ".parquet", ".arrow")) and not compression_of(head):
        _check_is_text(blob.path, head)
    return Input(blob, "plain" if is_plain(head) else "stream")


def _check_is_text(path: str, head: bytes) -> None:
    """A browser may unpack a download and keep its name. Other content means a damaged start."""
    if not head:
        raise FeedlineError(f"{path} is cut short: it has no bytes at all.")
    has_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not has_mark and _BINARY.search(head[:100].decode(errors="replace")[:24]):
        raise FeedlineError(
            f"{path} is damaged, or is not what its name says: it begins with {head[:8]!r}. "
            "Copy or download the file again."
        )
