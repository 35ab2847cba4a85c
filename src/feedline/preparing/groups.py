"""Reading a job's documents again in the groups that they are packed in."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.jobs.phases import cut_spans
from feedline.preparing.assembly import DocumentRanges
from feedline.tokens.documents import Documents


@dataclass(frozen=True)
class Groups:
    """Group g has the documents that start at a token from `bounds[g]` up to `bounds[g + 1]`."""

    ranges: DocumentRanges
    bounds: NDArray[np.int64]

    def read(
        self, span: range, lengths_only: bool = False
    ) -> Iterator[tuple[int, Iterable[Documents]]]:
        """Each group's number and its batches. A long document can leave later groups empty."""
        next_group = span.start
        numbered = self._numbered_batches(span, lengths_only)
        for group, batches in groupby(numbered, key=lambda batch: batch[0]):
            for empty in range(next_group, group):
                yield empty, ()
            yield group, (documents for _, documents in batches)
            next_group = group + 1
        for empty in range(next_group, span.stop):
            yield empty, ()

    def _numbered_batches(self, span: range, lengths_only: bool) -> Iterator[tuple[int, Documents]]:
        bounds = self.bounds[span.start : span.stop + 1]
        if bounds[0] == bounds[-1]:
            return
        numbers = range(len(self.ranges.ends))
        first = bisect_right(numbers, int(bounds[0]), key=self._first_token) - 1
        stop = bisect_left(numbers, int(bounds[-1]), key=self._first_token)
        token = self._first_token(first)
        for batch in self._read_ranges(first, stop, lengths_only):
            starts = token + offsets_of(batch.document_lengths)
            token = int(starts[-1])
            cuts = starts[:-1].searchsorted(bounds)
            _, rest = batch.split(int(cuts[0]))
            for group, count in zip(span, np.diff(cuts).tolist(), strict=True):
                if count:
                    documents, rest = rest.split(count)
                    yield group, documents

    def _first_token(self, range_number: int) -> int:
        return self.ranges.start_of(range_number).tokens

    def _read_ranges(self, first: int, stop: int, lengths_only: bool) -> Iterator[Documents]:
        """To their end, because only there is a range compared with its checksum."""
        ranges = self.ranges
        for part in cut_spans(ranges.range_bytes[first:stop], ranges.span_bytes):
            span = range(first + part.start, first + part.stop)
            if lengths_only:
                yield from map(Documents.of_lengths, ranges.read_lengths(span))
            else:
                yield from ranges.read(span)
