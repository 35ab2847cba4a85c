"""The Loader's inner loop: one batch of windows from local files, as one array."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.loading.samples.mapping import MappedTokens

MAX_MAPPED_FILES = 16  # each stays open
_BATCHES_BETWEEN_TRIES = 256


class _Stream(Protocol):
    def read_many(self, starts: Iterable[int], length: int) -> list[bytes]: ...

    def map_if_cached(self) -> MappedTokens | None: ...


class WindowReader:
    """Reads the files until they are all in the page cache, and maps them from then on."""

    def __init__(self, streams: Sequence[_Stream], length: int, dtype: np.dtype[Any]) -> None:
        self._streams = streams
        self._length = length
        self._dtype = dtype
        self._mappings: list[MappedTokens] | None = None
        self._batches_read = 0

    def read(self, streams: list[int], starts: list[int]) -> NDArray[Any]:
        """(rows, length), from each row's stream, which has this dtype, and its start there."""
        if self._mappings is None and self._batches_read % _BATCHES_BETWEEN_TRIES == 0:
            self._mappings = self._try_to_map()
        self._batches_read += 1
        if self._mappings is None:
            content = self._read_files(streams, starts)
        else:
            content = self._copy_mapped(self._mappings, streams, starts)
        return np.ndarray((len(starts), self._length), self._dtype, content)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mappings": None, "_batches_read": 0}

    def _try_to_map(self) -> list[MappedTokens] | None:
        if len(self._streams) > MAX_MAPPED_FILES:
            return None
        mappings = []
        for stream in self._streams:
            if (mapping := stream.map_if_cached()) is None:
                return None
            mappings.append(mapping)
        return mappings

    def _read_files(self, streams: list[int], starts: list[int]) -> bytes:
        rows_by_stream = defaultdict(list)
        for row, stream in enumerate(streams):
            rows_by_stream[stream].append(row)
        windows = [b""] * len(starts)
        for stream, rows in rows_by_stream.items():
            found = self._streams[stream].read_many([starts[row] for row in rows], self._length)
            for row, window in zip(rows, found, strict=True):
                windows[row] = window
        return b"".join(windows)

    def _copy_mapped(
        self, mappings: list[MappedTokens], streams: list[int], starts: list[int]
    ) -> bytes:
        views = [
            mappings[stream].tokens[start : start + self._length]
            for stream, start in zip(streams, starts, strict=True)
        ]
        for stream in set(streams):
            mappings[stream].check()
        return b"".join(views)
