"""Samples as windows over streams of tokens.

A source's parts join into one stream, and the sources' streams lie end to end on one axis, so that
a batch from any mix of sources is located by a single search.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.order.permutation import Ints
from feedline.storage.blobs import LocalBlob
from feedline.tokens.files import DatasetFiles


class Part(NamedTuple):
    """One split of one dataset: its tokens from `start` up to `stop`."""

    pair: DatasetFiles
    start: int
    stop: int


class Windows:
    """Sample k of a source is `length` tokens from token k x `stride` of its stream."""

    joinable = True

    def __init__(self, streams: Sequence[Sequence[Part]], length: int, stride: int) -> None:
        self.length = length
        self.stride = stride
        self.tokens = [sum(part.stop - part.start for part in parts) for parts in streams]
        self.sizes = [max(0, (tokens - length) // stride + 1) for tokens in self.tokens]
        self._parts = [part for parts in streams for part in parts if part.stop > part.start]
        self._bounds = np.cumsum([0, *(part.stop - part.start for part in self._parts)])
        self._origins = np.cumsum([0, *self.tokens])
        self._dtype = np.result_type(np.uint8, *{part.pair.dtype for part in self._parts})
        self.sample_bytes = length * self._dtype.itemsize
        self.remote = not all(isinstance(part.pair.bin, LocalBlob) for part in self._parts)

    def spans(self, source: int, first: int, count: int = 1) -> Iterator[Part]:
        """Where the tokens of `count` consecutive samples lie."""
        start = int(self._origins[source]) + first * self.stride
        stop = start + (count - 1) * self.stride + self.length
        number = int(self._bounds.searchsorted(start, "right")) - 1
        while start < stop:
            part, shift = self._parts[number], self._parts[number].start - int(self._bounds[number])
            end = min(stop, part.stop - shift)
            yield Part(part.pair, start + shift, end + shift)
            start, number = end, number + 1

    def samples_with(self, source: int, pair: DatasetFiles, start: int, stop: int) -> Iterator[int]:
        """The samples of a source that hold any of a dataset's tokens from `start` up to `stop`."""
        origin, end = self._origins[source : source + 2].tolist()
        for part, bound in zip(self._parts, self._bounds.tolist(), strict=False):
            low, high = max(start, part.start), min(stop, part.stop)
            if origin <= bound < end and part.pair.prefix == pair.prefix and low < high:
                shift = bound - origin - part.start
                first = max(0, (low + shift - self.length) // self.stride + 1)
                yield from range(first, min(self.sizes[source], -(-(high + shift) // self.stride)))

    def run(self, source: int, first: int, count: int) -> NDArray[Any]:
        """(count, length): consecutive samples, for one read of each dataset that they touch."""
        chunks = []
        for pair, start, stop in self.spans(source, first, count):
            width = pair.dtype.itemsize
            content = pair.bin.read(start * width, (stop - start) * width)
            chunks.append(np.frombuffer(content, pair.dtype))
        tokens = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        strides = (self.stride * tokens.itemsize, tokens.itemsize)
        return np.ndarray((count, self.length), tokens.dtype, tokens, strides=strides)

    def gather(self, source: Ints, sample: Ints) -> NDArray[Any]:
        """(rows, length), from local files. No file stays open, so any number of them will do."""
        rows = np.empty((len(source), self.length), self._dtype)
        starts = self._origins[source] + sample * self.stride
        numbers = self._bounds.searchsorted(starts, "right") - 1
        offsets = ((starts - self._bounds[numbers]) * rows.itemsize).tolist()
        by_part: dict[int, list[int]] = {}
        for row, number in enumerate(numbers.tolist()):
            by_part.setdefault(number, []).append(row)
        for number, chosen in by_part.items():
            for row in self._read_inside(self._parts[number], chosen, offsets, rows):
                rows[row] = self.run(int(source[row]), int(sample[row]), 1)[0]
        return rows

    def _read_inside(
        self, part: Part, chosen: list[int], offsets: list[int], rows: NDArray[Any]
    ) -> list[int]:
        """Read the chosen rows that lie wholly in a part. Returns those left for the slow way."""
        blob, size = part.pair.bin, self.sample_bytes
        if not isinstance(blob, LocalBlob) or part.pair.dtype != self._dtype:
            return chosen
        base, last = part.start * rows.itemsize, (part.stop - part.start) * rows.itemsize - size
        descriptor = blob.descriptor()
        try:
            return [
                row
                for row in chosen
                if offsets[row] > last
                or os.preadv(descriptor, [rows[row]], base + offsets[row]) != size
            ]
        except OSError:
            return chosen  # the slow way reports it, with the file's name
        finally:
            os.close(descriptor)
