"""Reading all of a dataset, to find what opening it cannot."""

from collections.abc import Iterator

import numpy as np

from feedline import storage
from feedline.errors import FeedlineError
from feedline.tokens.documents import Documents
from feedline.tokens.files import DatasetFiles
from feedline.tokens.layout import MARKED_MODE
from feedline.tokens.marks import is_learnt
from feedline.tokens.meta import Meta, fingerprint_of, stale_error
from feedline.tokens.pieces import PackedDataset
from feedline.tokens.reading import read_checked, read_documents

_MODES_AT_ONCE = 1 << 22


def verify(files: DatasetFiles, meta: Meta | None, vocab_size: int | None) -> Iterator[int]:
    """Yields the bytes that have been checked so far, and raises at the first fault."""
    if files.unlisted_sequences:
        raise FeedlineError(
            f"{files.idx.path}: its last {files.unlisted_sequences:,} of {files.sequences:,} "
            "sequences are in no document. feedline reads them as one last document, but Megatron "
            "refuses such an index. `feedline merge` writes a copy with a complete one."
        )
    if meta and len(stored := meta.checksums()):
        batches = read_checked(files, meta, 0, stored)
    else:
        batches = read_documents(files, meta, 0, files.documents)
    if meta and meta.manifest.tokenizer and not storage.is_folder(meta.tokenizer_path):
        raise FeedlineError(f"{meta.tokenizer_path} is missing. Copy all of {meta.folder}.")
    if meta and meta.marks:
        _check_modes(files)
    if meta and meta.manifest.packing:
        packed = PackedDataset(files, meta)
        for group in range(len(packed.group_ends)):
            packed.read_tables(group)
    documents = 0
    tokens = 0
    loss_tokens = 0
    for batch in batches:
        ids = batch.tokens
        if len(ids) and (int(ids.min()) < 0 or (vocab_size and int(ids.max()) >= vocab_size)):
            unit = "row" if meta and meta.manifest.packing else "document"
            raise _range_error(files, unit, batch, documents, tokens, vocab_size)
        documents += len(batch)
        tokens += len(ids)
        if batch.marks is not None:
            loss_tokens += int(np.count_nonzero(is_learnt(batch.marks)))
        yield tokens * files.dtype.itemsize
    if meta and meta.manifest.fingerprint != fingerprint_of(files, meta.marks):
        raise stale_error(files)
    if meta and meta.manifest.marks and meta.manifest.marks.loss_tokens != loss_tokens:
        raise stale_error(files)


def _check_modes(files: DatasetFiles) -> None:
    assert files.layout.modes
    for first in range(0, files.sequences, _MODES_AT_ONCE):
        modes = files.read(files.layout.modes, first, min(first + _MODES_AT_ONCE, files.sequences))
        if (wrong := modes != MARKED_MODE).any():
            sequence = first + int(wrong.argmax())
            raise files.damaged(f"sequence {sequence:,} lacks the mode of a dataset with marks")


def _range_error(
    files: DatasetFiles,
    unit: str,
    batch: Documents,
    documents: int,
    tokens: int,
    vocab_size: int | None,
) -> FeedlineError:
    """For the first bad id in `batch`, before which lie that many `documents` and `tokens`."""
    ids = batch.tokens.astype(np.int64)
    place = int(((ids < 0) | (ids >= (vocab_size or np.inf))).argmax())
    sequence = np.cumsum(batch.lengths).searchsorted(place, "right")
    document = documents + int(np.cumsum(batch.counts).searchsorted(sequence, "right"))
    bound = f"the vocabulary has {vocab_size:,} ids" if vocab_size else "no id is negative"
    return FeedlineError(
        f"{files.bin.path}: {unit} {document:,} has the id {ids[place]} at byte "
        f"{(tokens + place) * files.dtype.itemsize:,}, and {bound}."
    )
