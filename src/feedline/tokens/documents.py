"""A run of documents in memory, its checksums, and reading one with every check that applies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline.errors import InputError
from feedline.tokens.files import DatasetFiles
from feedline.tokens.meta import CHECKSUMS, NO_INPUT, ORIGINS, Meta

_RUN_DOCUMENTS = 1 << 16
_RUN_BYTES = 2 << 20


class Position(NamedTuple):
    """What lies before a place in a dataset."""

    documents: int
    sequences: int
    tokens: int


@dataclass(frozen=True)
class Documents:
    tokens: NDArray[Any]
    lengths: NDArray[np.int32]  # of the sequences
    counts: NDArray[np.int32]  # of sequences, for each document
    origins: NDArray[Any]

    def __len__(self) -> int:
        return len(self.counts)

    def split(self, count: int) -> tuple["Documents", "Documents"]:
        """The first `count` documents, and the rest."""
        sequences = int(self.counts[:count].sum())
        tokens = int(self.lengths[:sequences].sum())
        head, tail = (
            Documents(
                self.tokens[ids], self.lengths[lengths], self.counts[rows], self.origins[rows]
            )
            for ids, lengths, rows in (
                (slice(tokens), slice(sequences), slice(count)),
                (slice(tokens, None), slice(sequences, None), slice(count, None)),
            )
        )
        return head, tail


class RangeHasher:
    """The checksums of consecutive ranges of documents, however these are fed in."""

    def __init__(self, start: int, ends: NDArray[Any]) -> None:
        self.records = np.zeros(len(ends), CHECKSUMS.dtype)
        self.closed = 0
        self._document, self._ends = start, ends.tolist()
        self._hashes = [xxhash.xxh3_64() for _ in range(4)]
        self._close_ranges()

    def feed(self, documents: Documents) -> None:
        while len(documents):
            head, documents = documents.split(self._ends[self.closed] - self._document)
            # Input numbers are left out, because a merge changes them.
            columns = head.tokens, head.lengths, head.counts, head.origins["line"]
            for digest, column in zip(self._hashes, columns, strict=True):
                digest.update(np.ascontiguousarray(column).data)
            self._document += len(head)
            self._close_ranges()

    def _close_ranges(self) -> None:
        while self.closed < len(self._ends) and self._ends[self.closed] == self._document:
            tokens, *rest = self._hashes
            index = xxhash.xxh3_64_intdigest(b"".join(digest.digest() for digest in rest))
            self.records[self.closed] = self._document, tokens.intdigest(), index
            self.closed += 1
            for digest in self._hashes:
                digest.reset()


def position_of(pair: DatasetFiles, document: int) -> Position:
    sequence = int(pair.read(pair.layout.boundaries, document, document + 1)[0])
    if not 0 <= sequence <= pair.sequences or (sequence and not document):
        raise pair.damaged(f"document {document:,} begins at sequence {sequence:,}")
    return Position(document, sequence, pair.token_offset(sequence))


def read_documents(
    pair: DatasetFiles, meta: Meta | None, start: int, stop: int
) -> Iterator[Documents]:
    """Runs of a few megabytes. The index must describe them without a gap or an overlap."""
    width = pair.dtype.itemsize
    for first in range(start, stop, _RUN_DOCUMENTS):
        last = min(first + _RUN_DOCUMENTS, stop)
        bounds, offsets = _read_index(pair, first, last)
        origins = meta.origins(first, last) if meta else _no_origins(last - first)
        lengths, counts = np.diff(offsets).astype(np.int32), np.diff(bounds).astype(np.int32)
        places, low = offsets[bounds] * width, 0
        while low < len(counts):
            high = max(int(places.searchsorted(places[low] + _RUN_BYTES, "right")) - 1, low + 1)
            content = pair.bin.read(int(places[low]), int(places[high] - places[low]))
            sequences = lengths[bounds[low] : bounds[high]]
            tokens = np.frombuffer(content, pair.dtype)
            yield Documents(tokens, sequences, counts[low:high], origins[low:high])
            low = high


def read_checked(
    pair: DatasetFiles, meta: Meta, start: int, stored: NDArray[Any]
) -> Iterator[Documents]:
    """The documents from `start` on that the `stored` checksums cover, and they must match."""
    summer, checked = RangeHasher(start, stored["end"]), 0
    for documents in read_documents(pair, meta, start, int(stored["end"][-1])):
        summer.feed(documents)
        for number in range(checked, summer.closed):
            if summer.records[number] != stored[number]:
                first = int(stored["end"][number - 1]) if number else start
                raise _mismatch(pair, first, stored[number], summer.records[number])
        checked = summer.closed
        yield documents


def _mismatch(pair: DatasetFiles, first: int, stored: Any, found: Any) -> InputError:
    end, width = int(stored["end"]), pair.dtype.itemsize
    documents = f"documents {first:,} to {end - 1:,}"
    if stored["index"] != found["index"]:
        return InputError(
            f"{pair.idx.path} or the origins in {pair.prefix}.meta are damaged: the entries of "
            f"{documents} do not match their checksum."
        )
    low, high = (position_of(pair, document).tokens * width for document in (first, end))
    return InputError(
        f"{pair.bin.path} is damaged: bytes {low:,} to {high - 1:,} ({documents}) "
        "do not match their checksum."
    )


def _read_index(
    pair: DatasetFiles, first: int, last: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The documents' bounds, counted from the first sequence, and those sequences' in tokens."""
    layout, start = pair.layout, position_of(pair, first)
    bounds = pair.read(layout.boundaries, first, last + 1)
    if (wrong := (bounds[1:] < bounds[:-1]) | (bounds[1:] > pair.sequences)).any():
        raise pair.damaged(
            f"the bounds of document {first + int(wrong.argmax()):,} are out of order"
        )
    low, high = start.sequences, int(bounds[-1])
    lengths = pair.read(layout.lengths, low, high)
    offsets = np.cumsum(np.append(start.tokens, lengths), dtype=np.int64)
    ends = np.append(
        pair.read(layout.starts, low, high), pair.token_offset(high) * layout.start_unit
    )
    wrong = ends != offsets * layout.start_unit
    wrong[1:] |= (lengths < 0) | (offsets[1:] > pair.tokens)
    if wrong.any():
        sequence = low + max(int(wrong.argmax()) - 1, 0)
        raise pair.damaged(f"sequence {sequence:,} does not end where the next begins")
    return bounds - low, offsets


def _no_origins(count: int) -> NDArray[Any]:
    origins = np.zeros(count, ORIGINS.dtype)
    origins["input"] = NO_INPUT
    return origins
