"""The checksums in `P.meta/`: for each range of documents, of its tokens and of all the rest."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline.tokens.documents import Documents
from feedline.tokens.meta import CHECKSUMS


def tokens_checksum(tokens: NDArray[Any]) -> int:
    """What `RangeHasher` gives for a range with these tokens."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(tokens).data)


class RangeHasher:
    """Hashes consecutive ranges of documents, which may be fed in batches of any size.

    The first range begins at document `start`, and `ends` has the end of each.
    """

    def __init__(self, start: int, ends: NDArray[Any]) -> None:
        self.checksums = np.zeros(len(ends), CHECKSUMS.dtype)
        self.finished = 0  # the ranges whose checksums are there
        self._document = start
        self._ends = ends.tolist()
        self._hashes = [xxhash.xxh3_64() for _ in range(4)]
        self._marks_hash = xxhash.xxh3_64()
        self._has_marks = False  # in the range that is under way
        self._finish_ranges()

    def feed(self, documents: Documents) -> None:
        while len(documents):
            head, documents = documents.split(self._ends[self.finished] - self._document)
            # The origins' input numbers are left out, because a merge changes them.
            arrays = (head.tokens, head.lengths, head.counts, head.origins["line"])
            for digest, array in zip(self._hashes, arrays, strict=True):
                digest.update(np.ascontiguousarray(array).data)
            if head.marks is not None:
                self._marks_hash.update(np.ascontiguousarray(head.marks).data)
                self._has_marks = True
            self._document += len(head)
            self._finish_ranges()

    def _finish_ranges(self) -> None:
        """Several ranges end at the same document where some of them are empty."""
        while self.finished < len(self._ends) and self._ends[self.finished] == self._document:
            tokens, *others = self._hashes
            if self._has_marks:
                others.append(self._marks_hash)
            index = xxhash.xxh3_64_intdigest(b"".join(digest.digest() for digest in others))
            self.checksums[self.finished] = (self._document, tokens.intdigest(), index)
            self.finished += 1
            self._has_marks = False
            for digest in (*self._hashes, self._marks_hash):
                digest.reset()
