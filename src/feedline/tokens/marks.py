"""Marks: two bits for each token, which say whether it has loss and whether it starts a piece.

A piece is a document, or in a packed dataset the part of one that lies in one row. In memory a
token's marks take one byte. In `P.meta/marks.bin` four tokens share a byte, the first in the lowest
bits, so the marks of any range of tokens are one read at a known offset.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import offsets_of
from feedline.errors import FeedlineError
from feedline.storage.blobs import Blob
from feedline.storage.versioned import check_version

Marks = NDArray[np.uint8]

HAS_LOSS = 1
STARTS_PIECE = 2
MARKS = "marks.bin"
TOKENS_PER_BYTE = 4

_MAGIC = b"FEEDMARK"
_VERSION = 1
_HEADER = struct.Struct("<8sQQ")  # magic, version, the tokens with loss
_PROBE_BYTES = 4096

HEADER_BYTES = _HEADER.size

# Times this, the low bits of an integer's four bytes land side by side in its highest byte.
_GATHER_BITS = np.uint32(1 << 24 | 1 << 18 | 1 << 12 | 1 << 6)


def new_marks(lengths: NDArray[Any], loss: NDArray[np.bool_] | None = None) -> Marks:
    """The marks of documents of these lengths. Without `loss`, every token has loss."""
    offsets = offsets_of(lengths)
    marks = np.full(offsets[-1], HAS_LOSS, np.uint8) if loss is None else loss.astype(np.uint8)
    if len(marks) != offsets[-1]:
        raise RuntimeError(f"A mask of {len(marks):,} entries came with {offsets[-1]:,} tokens.")
    marks[offsets[:-1][lengths > 0]] |= STARTS_PIECE
    return marks


def is_learnt(marks: Marks) -> NDArray[np.bool_]:
    """Which tokens count in the loss. The first of a piece has nothing to be predicted from."""
    learnt: NDArray[np.bool_] = marks == HAS_LOSS
    return learnt


def encode_marks(marks: Marks) -> NDArray[np.uint8]:
    """The stored bytes of contiguous marks, whose number is a multiple of four."""
    gathered: NDArray[np.uint32] = marks.view("<u4") * _GATHER_BITS
    gathered >>= 24
    return gathered.astype(np.uint8)


def decode_marks(stored: NDArray[np.uint8]) -> Marks:
    """Four marks for each stored byte, along the last axis."""
    # In an integer of four bytes, move the upper half of the byte away, and then every second mark.
    spread = stored.astype("<u4")
    spread *= 1 | 1 << 12
    spread &= 0x000F000F
    spread *= 1 | 1 << 6
    spread &= 0x03030303
    return spread.view(np.uint8)


def marks_header(loss_tokens: int) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, loss_tokens)


def marks_file_bytes(tokens: int) -> int:
    return HEADER_BYTES + -(-tokens // TOKENS_PER_BYTE)


@dataclass(frozen=True)
class MarksFile:
    blob: Blob
    probe: bytes  # a digest of the header, and of the marks at the start, the middle and the end

    def read(self, start: int, stop: int) -> Marks:
        """The marks of the tokens from `start` up to `stop`."""
        first_byte, skipped = divmod(start, TOKENS_PER_BYTE)
        offset = HEADER_BYTES + first_byte
        content = self.blob.read(offset, marks_file_bytes(stop) - offset)
        return decode_marks(np.frombuffer(content, np.uint8))[skipped : skipped + stop - start]

    def fingerprint_with(self, of_tokens: str) -> str:
        """The fingerprint of a dataset whose `.bin` and `.idx` have the one given."""
        return hashlib.blake2b(of_tokens.encode() + self.probe, digest_size=16).hexdigest()


def open_marks(folder: str, tokens: int) -> MarksFile:
    blob, head = storage.open_start(storage.join(folder, MARKS), _PROBE_BYTES)
    version = None
    if len(head) >= HEADER_BYTES and head.startswith(_MAGIC):
        _, version, _ = _HEADER.unpack_from(head)
    check_version(version, _VERSION, blob.path)
    if blob.size != marks_file_bytes(tokens):
        raise FeedlineError(
            f"{blob.path} is damaged, or belongs to other data: it has {blob.size:,} bytes, and "
            f"the marks of {tokens:,} tokens take {marks_file_bytes(tokens):,}."
        )
    digest = hashlib.blake2b(head, digest_size=16)
    if rest := blob.size - len(head):
        for offset in (rest // 2, rest):
            digest.update(blob.read(offset, len(head)))
    return MarksFile(blob.tolerating_touch(), digest.digest())
