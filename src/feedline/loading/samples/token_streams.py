"""The tokens of one dataset as a flat stream, and the way from a token to its input line."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.loading.samples.mapping import MappedTokens, map_if_cached
from feedline.loading.samples.protocol import Document
from feedline.tokens.files import DatasetFiles
from feedline.tokens.marks import Marks
from feedline.tokens.meta import NO_INPUT, Meta, fingerprint_of
from feedline.tokens.pieces import PackedDataset
from feedline.tokens.search import IndexMarks, documents_in


class MarksReader(Protocol):
    def read(self, start: int, stop: int) -> Marks: ...


class TokenStream(Protocol):
    """All that `Windows` knows of a format. Places count tokens from the stream's start."""

    dtype: np.dtype[Any]
    fingerprint: str
    high_latency: bool
    row_length: int | None  # if it is packed
    marks: MarksReader  # those that are stored, or else the documents' bounds

    def read(self, start: int, stop: int) -> NDArray[Any]: ...

    def read_many(self, starts: Iterable[int], length: int) -> list[bytes]:
        """The bytes of `length` tokens from each start on. No file stays open."""

    def map_if_cached(self) -> MappedTokens | None: ...

    def documents(self, start: int, stop: int) -> list[Document]:
        """The documents that hold any of these tokens."""

    def input_files(self) -> list[str]: ...

    def spans_from(self, file: str, line: int) -> list[tuple[int, int]]:
        """The start and stop of each document, or piece of one, that a line gave."""


class MegatronStream:
    """A `.bin` file. Its `.idx` knows the documents, and its `P.meta/`, if any, their origins."""

    def __init__(self, files: DatasetFiles, meta: Meta | None) -> None:
        self.meta = meta
        self.dtype = files.dtype
        stored_marks = meta.marks if meta else None
        self.fingerprint = fingerprint_of(files, stored_marks)
        self.high_latency = files.bin.high_latency
        self.row_length = meta.manifest.row_length if meta else None
        self.marks: MarksReader = stored_marks or IndexMarks(files)
        self._files = files
        self._packed = PackedDataset(files, meta) if meta and self.row_length else None

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._files.read_tokens(start, stop)

    def read_many(self, starts: Iterable[int], length: int) -> list[bytes]:
        width = self.dtype.itemsize
        return self._files.bin.read_many([start * width for start in starts], length * width)

    def map_if_cached(self) -> MappedTokens | None:
        return map_if_cached(self._files.bin, self.dtype)

    def documents(self, start: int, stop: int) -> list[Document]:
        prefix = self._files.prefix
        if self.meta and self._packed:  # the tokens are one row
            numbers = self._packed.pieces_in_row(start // (stop - start))["document"].tolist()
            return [Document(prefix, n, *(self.meta.origin(n) or (None, None))) for n in numbers]
        numbers = documents_in(self._files, start, stop)
        if self.meta is None or not numbers:
            return [Document(prefix, number, None, None) for number in numbers]
        origins = self.meta.origins(numbers[0], numbers[-1] + 1).tolist()  # in one read
        documents = []
        for number in numbers:
            file, line = origins[number - numbers[0]]
            if file == NO_INPUT:
                documents.append(Document(prefix, number, None, None))
            else:
                path = self.meta.manifest.inputs[file].path
                documents.append(Document(prefix, number, path, line))
        return documents

    def input_files(self) -> list[str]:
        return [entry.path for entry in self.meta.manifest.inputs] if self.meta else []

    def spans_from(self, file: str, line: int) -> list[tuple[int, int]]:
        if self.meta is None or file not in self.input_files():
            return []
        documents = self.meta.documents_from(file, line)
        if self._packed:
            return [span for document in documents for span in self._packed.spans_of(document)]
        return [self._files.document_span(document) for document in documents]
