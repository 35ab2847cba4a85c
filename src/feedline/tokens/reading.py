"""Reading a dataset's documents in order, with every check that applies to them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import InputError
from feedline.tokens.checksums import RangeHasher
from feedline.tokens.documents import Documents, Position
from feedline.tokens.files import DatasetFiles
from feedline.tokens.meta import NO_INPUT, ORIGINS, Meta

_INDEX_DOCUMENTS = 1 << 16  # whose entries in the index are read at a time
_BATCH_BYTES = 2 << 20


def position_of(files: DatasetFiles, document: int) -> Position:
    """Where a document begins. It may be the one past the last."""
    sequence = int(files.read_boundaries(document, document + 1)[0])
    if not 0 <= sequence <= files.sequences or (document == 0 and sequence != 0):
        raise files.damaged(f"document {document:,} begins at sequence {sequence:,}")
    return Position(document, sequence, files.token_offset(sequence))


def read_documents(
    files: DatasetFiles, meta: Meta | None, start: int, stop: int
) -> Iterator[Documents]:
    """Batches of a few megabytes. The index must describe them without a gap or an overlap.

    These are the documents of the `.idx`. Of a packed dataset they are rows, and have no origins.
    """
    marks = meta.marks if meta else None
    for first in range(start, stop, _INDEX_DOCUMENTS):
        last = min(first + _INDEX_DOCUMENTS, stop)
        bounds, token_offsets = _read_index(files, first, last)
        origins = _read_origins(meta, first, last)
        lengths = np.diff(token_offsets).astype(np.int32)
        counts = np.diff(bounds).astype(np.int32)
        byte_offsets = token_offsets[bounds] * files.dtype.itemsize  # of the documents
        low = 0
        while low < len(counts):
            fitting = int(byte_offsets.searchsorted(byte_offsets[low] + _BATCH_BYTES, "right")) - 1
            high = max(fitting, low + 1)
            offset = int(byte_offsets[low])
            content = files.bin.read(offset, int(byte_offsets[high]) - offset)
            first_token, stop_token = token_offsets[bounds[[low, high]]].tolist()
            yield Documents(
                tokens=np.frombuffer(content, files.dtype),
                lengths=lengths[bounds[low] : bounds[high]],
                counts=counts[low:high],
                origins=origins[low:high],
                marks=marks.read(first_token, stop_token) if marks else None,
            )
            low = high


def read_lengths(files: DatasetFiles, start: int, stop: int) -> Iterator[NDArray[np.int64]]:
    """The tokens in each of these documents, from the index alone."""
    for first in range(start, stop, _INDEX_DOCUMENTS):
        bounds, token_offsets = _read_index(files, first, min(first + _INDEX_DOCUMENTS, stop))
        yield np.diff(token_offsets[bounds])


def read_checked(
    files: DatasetFiles, meta: Meta, start: int, stored: NDArray[Any]
) -> Iterator[Documents]:
    """The documents from `start` on that the `stored` checksums cover, and they must match."""
    hasher = RangeHasher(start, stored["end"])
    checked = 0
    for documents in read_documents(files, meta, start, int(stored["end"][-1])):
        hasher.feed(documents)
        for number in range(checked, hasher.finished):
            if hasher.checksums[number] != stored[number]:
                first = int(stored["end"][number - 1]) if number else start
                raise _mismatch(files, first, stored[number], hasher.checksums[number])
        checked = hasher.finished
        yield documents


def _mismatch(files: DatasetFiles, first: int, stored: Any, found: Any) -> InputError:
    end = int(stored["end"])
    documents = f"documents {first:,} to {end - 1:,}"
    if stored["index"] != found["index"]:
        tables = "marks or origins" if files.is_marked else "origins"
        return InputError(
            f"{files.idx.path} or the {tables} in {files.prefix}.meta are damaged: the entries of "
            f"{documents} do not match their checksum."
        )
    low = position_of(files, first).tokens * files.dtype.itemsize
    high = position_of(files, end).tokens * files.dtype.itemsize
    return InputError(
        f"{files.bin.path} is damaged: bytes {low:,} to {high - 1:,} ({documents}) "
        "do not match their checksum."
    )


def _read_index(
    files: DatasetFiles, first: int, last: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The index's entries for the documents from `first` up to `last`, checked.

    Returns where each document begins, in sequences counted from the first one's, and where each
    of those sequences begins, in tokens. Both arrays also have the end of the last.
    """
    layout = files.layout
    start = position_of(files, first)
    bounds = files.read_boundaries(first, last + 1)
    wrong = (bounds[1:] < bounds[:-1]) | (bounds[1:] > files.sequences)
    if wrong.any():
        document = first + int(wrong.argmax())
        raise files.damaged(f"the bounds of document {document:,} are out of order")

    low = start.sequences
    high = int(bounds[-1])
    lengths = files.read(layout.lengths, low, high)
    offsets = np.cumsum(np.append(start.tokens, lengths), dtype=np.int64)
    stored_end = files.token_offset(high) * layout.start_unit
    stored_offsets = np.append(files.read(layout.starts, low, high), stored_end)
    wrong = stored_offsets != offsets * layout.start_unit
    wrong[1:] |= (lengths < 0) | (offsets[1:] > files.tokens)
    if wrong.any():
        sequence = low + max(int(wrong.argmax()) - 1, 0)
        raise files.damaged(f"sequence {sequence:,} does not end where the next begins")
    return bounds - low, offsets


def _read_origins(meta: Meta | None, first: int, last: int) -> NDArray[Any]:
    if meta:
        return np.empty(0, ORIGINS.dtype) if meta.manifest.packing else meta.origins(first, last)
    origins = np.zeros(last - first, ORIGINS.dtype)
    origins["input"] = NO_INPUT
    return origins
