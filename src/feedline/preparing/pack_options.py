"""`--pack` and `--too-long`: the length of a row, and how much of each document is kept."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.errors import FeedlineError
from feedline.tokens.documents import Documents
from feedline.tokens.marks import HAS_LOSS, is_learnt


class KeptLengths(NamedTuple):
    """Each array has an entry for each document."""

    whole: NDArray[np.int64]
    kept: NDArray[np.int64]  # 0 for a document that is dropped


@dataclass(frozen=True)
class PackOptions:
    row_length: int
    too_long: str | None  # split, cut or drop. None drops what has a loss mask, and splits the rest

    @classmethod
    def of(cls, row_length: int | None, too_long: str | None) -> "PackOptions | None":
        if row_length is None and too_long is not None:
            raise FeedlineError("--too-long needs --pack L, the length that a document must fit.")
        return None if row_length is None else cls(row_length, too_long and str(too_long))

    def recorded(self) -> dict[str, Any]:
        """For the manifest's options."""
        return {"pack": self.row_length, "too_long": self.too_long}

    @property
    def looks_at_marks(self) -> bool:
        return self.too_long in ("cut", None)

    def kept_lengths(self, documents: Documents) -> KeptLengths:
        """The documents may come without their tokens."""
        whole = documents.document_lengths
        kept = whole.copy()
        too_long = np.flatnonzero(whole > self.row_length)
        if self.too_long == "drop":
            kept[too_long] = 0
        elif self.too_long == "cut":
            kept[too_long] = self.row_length
        if documents.marks is not None and self.looks_at_marks:
            starts = offsets_of(whole)
            for number in too_long.tolist():
                marks = documents.marks[starts[number] : starts[number] + kept[number]]
                if self.too_long == "cut":
                    is_kept = is_learnt(marks).any()  # the start may hold only the question
                else:
                    is_kept = (marks & HAS_LOSS).all()
                kept[number] *= is_kept
        return KeptLengths(whole, kept)
