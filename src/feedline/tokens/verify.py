"""Reading all of a dataset, to find what opening it cannot."""

from collections.abc import Iterator

import numpy as np

from feedline import storage
from feedline.errors import FeedlineError
from feedline.tokens.documents import Documents, read_checked, read_documents
from feedline.tokens.files import DatasetFiles
from feedline.tokens.meta import Meta, stale_error


def verify(pair: DatasetFiles, meta: Meta | None, vocab_size: int | None) -> Iterator[int]:
    """Yields the bytes that have been checked so far, and raises at the first fault."""
    pair.check_last_boundary()
    if meta and len(stored := meta.checksums()):
        runs = read_checked(pair, meta, 0, stored)
    else:
        runs = read_documents(pair, meta, 0, pair.documents)
    if meta and meta.manifest.tokenizer and not storage.is_folder(meta.tokenizer_path):
        raise FeedlineError(f"{meta.tokenizer_path} is missing. Copy all of {meta.folder}.")
    documents = tokens = 0
    for run in runs:
        ids = run.tokens
        if len(ids) and (int(ids.min()) < 0 or (vocab_size and int(ids.max()) >= vocab_size)):
            raise _range_error(pair, run, documents, tokens, vocab_size)
        documents, tokens = documents + len(run), tokens + len(ids)
        yield tokens * pair.dtype.itemsize
    if meta and meta.manifest.fingerprint != pair.fingerprint:
        raise stale_error(pair)


def _range_error(
    pair: DatasetFiles, run: Documents, documents: int, tokens: int, vocab_size: int | None
) -> FeedlineError:
    ids = run.tokens.astype(np.int64)
    place = int(((ids < 0) | (ids >= (vocab_size or np.inf))).argmax())
    sequence = np.cumsum(run.lengths).searchsorted(place, "right")
    document = documents + int(np.cumsum(run.counts).searchsorted(sequence, "right"))
    bound = f"the vocabulary has {vocab_size:,} ids" if vocab_size else "no id is negative"
    return FeedlineError(
        f"{pair.bin.path}: document {document:,} has the id {ids[place]} at byte "
        f"{(tokens + place) * pair.dtype.itemsize:,}, and {bound}."
    )
