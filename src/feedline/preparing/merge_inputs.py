"""Finding and opening the datasets that `feedline merge` joins."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.corpus.input_warnings import warn_of_repeats
from feedline.errors import FeedlineError
from feedline.threads import map_all
from feedline.tokens.documents import Documents, Position
from feedline.tokens.files import DatasetFiles, find_prefixes, open_dataset_files
from feedline.tokens.meta import Meta, check_recordable, open_meta
from feedline.tokens.pieces import PackedDataset
from feedline.tokens.reading import position_of, read_checked, read_documents, read_lengths

_RANGE_BYTES = 4 << 20  # for a dataset that brings no checksums


@dataclass(frozen=True)
class MergeInput:
    """A dataset as ranges of documents: those of its checksums, if it has any.

    A packed dataset is seen as its true documents, and its ranges are its groups.
    """

    files: DatasetFiles
    meta: Meta | None
    checksums: NDArray[Any] | None
    ends: NDArray[np.int64]  # of the ranges, in documents
    packed: PackedDataset | None = None

    @property
    def size(self) -> Position:
        if self.packed:
            return self.packed.position_of(len(self.ends))
        return Position(self.files.documents, self.files.sequences, self.files.tokens)

    def start_of(self, range_number: int) -> Position:
        if self.packed:
            return self.packed.position_of(range_number)
        return position_of(self.files, self.first_document(range_number))

    def first_document(self, range_number: int) -> int:
        return int(self.ends[range_number - 1]) if range_number else 0

    def read(self, span: range) -> Iterator[Documents]:
        start = self.first_document(span.start)
        if self.meta is None or self.checksums is None:
            yield from read_documents(self.files, None, start, self.first_document(span.stop))
        elif self.packed:
            for group in span:
                yield from self.packed.read_documents(group, self.checksums[group : group + 1])
        else:
            checksums = self.checksums[span.start : span.stop]
            yield from read_checked(self.files, self.meta, start, checksums)

    def read_lengths(self, span: range) -> Iterator[NDArray[np.int64]]:
        if self.packed:
            return map(self.packed.document_lengths, span)
        start = self.first_document(span.start)
        return read_lengths(self.files, start, self.first_document(span.stop))


def open_merge_inputs(names: Sequence[str], output: str) -> list[MergeInput]:
    """Each name is a prefix, a glob or a folder."""
    prefixes_of = {name: _prefixes(storage.as_path(name), output) for name in dict.fromkeys(names)}
    prefixes = [prefix for name in names for prefix in prefixes_of[name]]
    check_recordable(prefixes)
    for prefix in prefixes:
        if storage.real_path(prefix + ".idx") == storage.real_path(output + ".idx"):
            raise FeedlineError(f"{prefix} is both an input and the output. Name another output.")
    inputs = map_all(_open, prefixes, threads=16)
    # Who gives the very same name twice wants it twice.
    bin_of = {prefix: entry.files.bin for prefix, entry in zip(prefixes, inputs, strict=True)}
    warn_of_repeats([bin_of[prefix] for found in prefixes_of.values() for prefix in found])
    return inputs


def _prefixes(name: str, output: str) -> list[str]:
    if storage.exists(name + ".idx") or not storage.is_folder(name):
        return find_prefixes(name, output=output)
    root = storage.absolute(name).rstrip("/") + "/"
    blobs = storage.list_blobs(name, keep=lambda path: not path.startswith("."))
    entries = {blob.path.removeprefix(root).split("/")[0] for blob in blobs}
    prefixes = set()
    for entry in entries:
        stem, suffix = os.path.splitext(entry)
        # A lone .bin, or a job that has not finished, must not be left out in silence.
        unfinished = suffix == ".partial" and root + stem != output
        if suffix in (".idx", ".bin") or unfinished:
            prefixes.add(root + stem)
    if not prefixes:
        raise FeedlineError(f"The folder {name} has no dataset: no .idx file lies directly in it.")
    return sorted(prefixes)


def _open(prefix: str) -> MergeInput:
    files = open_dataset_files(prefix)
    if files.layout.modes and not files.is_marked:
        raise FeedlineError(f"{prefix} is multimodal, and a merge would lose its modes.")
    if meta := open_meta(files):
        if files.unlisted_sequences:  # feedline, which wrote this index, leaves none
            raise files.damaged("its last sequences are in no document")
        checksums = meta.checksums()
        if meta.manifest.packing:
            packed = PackedDataset(files, meta)
            ends = packed.group_ends["documents"].astype(np.int64)
            return MergeInput(files, meta, checksums, ends, packed)
        return MergeInput(files, meta, checksums, checksums["end"].astype(np.int64))
    step = max(files.documents * _RANGE_BYTES // (files.bin.size + files.idx.size), 1)
    ends = np.minimum(np.arange(step, files.documents + step, step), files.documents)
    return MergeInput(files, None, None, ends)
