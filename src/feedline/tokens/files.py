"""A `.bin` and its `.idx`, read by range: opening costs the same at any size, here or on S3."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.errors import FeedlineError
from feedline.storage.blobs import Blob
from feedline.tokens.layout import Column, Layout, parse_layout

_PROBE_BYTES = 4096
_HEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class DatasetFiles:
    prefix: str
    idx: Blob
    bin: Blob
    layout: Layout
    _idx_head: bytes = field(repr=False)
    _bin_head: bytes = field(repr=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def sequences(self) -> int:
        return self.layout.lengths.entries

    @property
    def documents(self) -> int:
        return self.layout.boundaries.entries - 1

    @property
    def tokens(self) -> int:
        return self.bin.size // self.dtype.itemsize

    @property
    def fingerprint(self) -> str:
        """Of the header, the sizes and three probes of the tokens; never of a path or a time."""
        # Python 3.11's cached_property has one lock for all instances: shards would take turns.
        if "_fingerprint" not in vars(self):
            vars(self)["_fingerprint"] = self._probe()
        return str(vars(self)["_fingerprint"])

    def _probe(self) -> str:
        digest = hashlib.blake2b(self.layout.header, digest_size=16)
        digest.update(b"%d %d " % (self.idx.size, self.bin.size))
        length = len(self._bin_head)
        for offset in (0, (self.bin.size - length) // 2, self.bin.size - length):
            digest.update(self.bin.read(offset, length) if offset else self._bin_head)
        return digest.hexdigest()

    def read(self, column: Column, start: int, stop: int) -> NDArray[Any]:
        low, high = column.at(start), column.at(stop)
        held = high <= len(self._idx_head)
        content = self._idx_head[low:high] if held else self.idx.read(low, high - low)
        return np.frombuffer(content, column.dtype)

    def token_offset(self, sequence: int) -> int:
        """The tokens before a sequence, which may be the one past the last."""
        if sequence in (0, self.sequences):
            return self.tokens if sequence else 0
        start = self._entry(self.layout.starts, sequence)
        if not 0 <= start <= self.tokens * self.layout.start_unit:
            raise self.damaged(f"sequence {sequence:,} starts outside the .bin")
        return start // self.layout.start_unit

    def document_span(self, document: int) -> tuple[int, int]:
        """A document's first token, and the one after its last."""
        start, stop = self.read(self.layout.boundaries, document, document + 2).tolist()
        if not 0 <= start <= stop <= self.sequences:
            raise self.damaged(f"document {document:,} has the sequences {start:,} to {stop:,}")
        return self.token_offset(start), self.token_offset(stop)

    def damaged(self, fault: str) -> FeedlineError:
        return FeedlineError(f"{self.idx.path} is damaged: {fault}.")

    def check_last_boundary(self) -> None:
        if (last := self._entry(self.layout.boundaries, self.documents)) != self.sequences:
            raise self.damaged(f"its documents end at sequence {last:,} of {self.sequences:,}")

    def _entry(self, column: Column, entry: int) -> int:
        return int(self.read(column, entry, entry + 1)[0])

    def _check_fit(self) -> None:
        needed, width = 0, self.dtype.itemsize
        if self.sequences:
            start = self._entry(self.layout.starts, self.sequences - 1)
            length = self._entry(self.layout.lengths, self.sequences - 1)
            if start < 0 or length < 0 or start % self.layout.start_unit:
                raise self.damaged(f"its last sequence has start {start:,} and length {length:,}")
            needed = (start // self.layout.start_unit + length) * width
        if needed != self.bin.size:
            cause = "It is cut short" if self.bin.size < needed else "It is too long"
            raise FeedlineError(
                f"{self.bin.path} has {self.bin.size:,} bytes, and its .idx describes {needed:,}. "
                f"{cause}, or the two files do not belong together."
            )


def as_prefix(path: storage.PathLike) -> str:
    """Users name a dataset by its prefix or, as the shell completes it, by one of its files."""
    text = storage.as_path(path)
    if text.endswith((".bin", ".idx", ".")) and not storage.exists(text + ".idx"):
        return text[: text.rindex(".")]
    return text


def find_prefixes(pattern: str, base: str | None = None) -> list[str]:
    """The datasets that a prefix or a glob names, in code-point order. It starts at `base`."""
    path = storage.resolve(pattern, base)
    if not storage.is_pattern(pattern) or storage.exists(path + ".idx"):
        return [as_prefix(path)]
    stem = pattern[:-4] if pattern.endswith((".bin", ".idx")) else pattern
    if paths := storage.glob(stem + ".idx", base):
        return sorted(path.removesuffix(".idx") for path in paths)
    raise FeedlineError(f"{path} matches no dataset: there is no {stem}.idx.")


def open_dataset_files(prefix: str) -> DatasetFiles:
    prefix = storage.absolute(prefix)
    if storage.is_bucket(prefix):
        raise FeedlineError(f"{prefix} is a bucket. Name a dataset inside it.")
    if not storage.is_remote(prefix) and not os.path.lexists(prefix + ".idx"):
        raise FeedlineError(f"{prefix} is not a dataset: there is no {prefix}.idx.{_hint(prefix)}")
    idx, idx_head = storage.open_start(prefix + ".idx", _HEAD_BYTES)
    layout = parse_layout(idx_head, idx.size, idx.path)
    tokens, bin_head = storage.open_start(prefix + ".bin", _PROBE_BYTES)
    pair = DatasetFiles(prefix, idx, tokens, layout, idx_head, bin_head)
    pair._check_fit()
    if not storage.is_remote(prefix):  # training needs no boundaries: spare each shard a request
        pair.check_last_boundary()
    return pair


def _hint(prefix: str) -> str:
    if storage.is_folder(prefix + ".partial"):
        return " The job that writes it has not finished; running its command again resumes it."
    near = storage.glob(prefix + "*.idx") or storage.glob(storage.join(prefix, "*.idx"))
    return f" Did you mean {near[0].removesuffix('.idx')}?" if near else ""
