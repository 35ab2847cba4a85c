"""Some consecutive documents in memory, as flat arrays: the form in which all jobs move them.

`columns_of` is the one list of those arrays. Splitting, the scratch files and the shuffle all go by
that list, so a new column needs only a field, a line there, and its place in the dataset's files.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.tokens.marks import Marks, new_marks
from feedline.tokens.meta import ORIGINS


class Position(NamedTuple):
    """A place in a dataset, given by how much lies before it. The end's position is the size."""

    documents: int
    sequences: int
    tokens: int

    def plus(self, size: "Position") -> "Position":
        return Position(
            self.documents + size.documents,
            self.sequences + size.sequences,
            self.tokens + size.tokens,
        )


class DocumentColumn(NamedTuple):
    name: str  # of the field of `Documents`
    dtype: np.dtype[Any]
    unit: Literal["documents", "sequences", "tokens"]  # what the column has one entry for

    def entries(self, size: Position) -> int:
        """How many entries the column has in documents of that size."""
        return int(getattr(size, self.unit))


def columns_of(token_dtype: np.dtype[Any], marked: bool) -> list[DocumentColumn]:
    columns = [
        DocumentColumn("tokens", token_dtype, "tokens"),
        DocumentColumn("lengths", np.dtype("<i4"), "sequences"),
        DocumentColumn("counts", np.dtype("<i4"), "documents"),
        DocumentColumn("origins", ORIGINS.dtype, "documents"),
    ]
    if marked:
        columns.append(DocumentColumn("marks", np.dtype(np.uint8), "tokens"))
    return columns


@dataclass(frozen=True)
class Documents:
    """Document d owns the next `counts[d]` sequences, sequence s the next `lengths[s]` tokens."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int32]
    counts: NDArray[np.int32]
    origins: NDArray[Any]  # the input file and the line of each document's record
    marks: Marks | None = None

    @classmethod
    def of_lengths(cls, lengths: NDArray[Any]) -> "Documents":
        """Documents of which nothing is known but how many tokens each has."""
        counts = np.ones(len(lengths), np.int32)
        return cls(np.empty(0, np.uint8), lengths, counts, np.empty(0, ORIGINS.dtype))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def size(self) -> Position:
        """By the lengths, so it also holds where `tokens` was left empty to save reading them."""
        return Position(len(self.counts), len(self.lengths), int(self.lengths.sum()))

    @property
    def columns(self) -> list[DocumentColumn]:
        return columns_of(self.tokens.dtype, marked=self.marks is not None)

    @property
    def document_lengths(self) -> NDArray[np.int64]:
        """In tokens."""
        return np.diff(offsets_of(self.lengths)[offsets_of(self.counts)])

    def marked(self, loss: NDArray[np.bool_] | None = None) -> "Documents":
        """With marks for this mask. Without one, every token has loss."""
        return replace(self, marks=new_marks(self.document_lengths, loss))

    def array(self, column: DocumentColumn) -> NDArray[Any]:
        array: NDArray[Any] = getattr(self, column.name)
        return array

    def split(self, count: int) -> tuple["Documents", "Documents"]:
        """The first `count` documents, and the rest."""
        sequences = int(self.counts[:count].sum())
        cut = Position(count, sequences, int(self.lengths[:sequences].sum()))
        head = {}
        tail = {}
        for column in self.columns:
            head[column.name] = self.array(column)[: column.entries(cut)]
            tail[column.name] = self.array(column)[column.entries(cut) :]
        return Documents(**head), Documents(**tail)
