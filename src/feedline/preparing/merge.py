"""`feedline merge`: datasets end to end, or shuffled. Inputs are checked as they are read."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import offsets_of
from feedline.errors import FeedlineError
from feedline.order.corpus import record_keys
from feedline.preparing.assembly import Assembly, Content, task_bytes
from feedline.preparing.job import Job, identity_of, open_job
from feedline.preparing.team import Team
from feedline.tokens.documents import Documents, Position, position_of, read_checked, read_documents
from feedline.tokens.files import DatasetFiles, find_prefixes, open_dataset_files
from feedline.tokens.meta import (
    NO_INPUT,
    SKIPPED,
    TOKENIZER,
    Manifest,
    Meta,
    check_recordable,
    open_meta,
)

_RANGE_BYTES = 4 << 20  # for a dataset that brings no checksums


@dataclass(frozen=True)
class _Dataset:
    pair: DatasetFiles
    meta: Meta | None
    checksums: NDArray[Any] | None
    ends: NDArray[np.int64]  # of its ranges

    def start(self, number: int) -> int:
        return int(self.ends[number - 1]) if number else 0

    def read(self, first: int, last: int) -> Iterator[Documents]:
        if self.meta and self.checksums is not None:
            return read_checked(self.pair, self.meta, self.start(first), self.checksums[first:last])
        return read_documents(self.pair, None, self.start(first), self.start(last))


class _Joined:
    """The datasets' ranges, numbered in a row."""

    def __init__(self, datasets: list[_Dataset]) -> None:
        self._datasets = datasets
        pairs = [dataset.pair for dataset in datasets]
        self._dtype = np.result_type(*{pair.dtype for pair in pairs})
        self._before = np.cumsum(
            [(0, 0, 0), *((p.documents, p.sequences, p.tokens) for p in pairs)], 0
        )
        self._ranges = offsets_of(np.array([len(dataset.ends) for dataset in datasets]))
        inputs = [len(dataset.meta.manifest.inputs) if dataset.meta else 0 for dataset in datasets]
        self._inputs = offsets_of(np.array(inputs)).tolist()

    def content(self, job: Job) -> Content:
        ends, weights = [], []
        for dataset, before in zip(self._datasets, self._before[:, 0], strict=False):
            pair = dataset.pair
            size = pair.tokens * self._dtype.itemsize + pair.idx.size
            ends.append(before + dataset.ends)
            reached = (dataset.ends / max(pair.documents, 1) * size).astype(np.int64)
            weights.append(np.diff(reached, prepend=0))
        total, joined = Position(*self._before[-1].tolist()), np.concatenate(weights)
        target = task_bytes(job, int(joined.sum()))
        return Content(
            self._dtype, total, np.concatenate(ends), joined, target, self._start, self._read
        )

    def runs(self, span: range) -> Iterator[tuple[int, int, Documents]]:
        """Each run with its dataset's number and its first document's number there."""
        start = span.start
        while start < span.stop:
            number, first = self._locate(start)
            dataset = self._datasets[number]
            last = min(first + span.stop - start, len(dataset.ends))
            document = dataset.start(first)
            for run in dataset.read(first, last):
                origins = run.origins.copy()
                origins["input"][origins["input"] != NO_INPUT] += self._inputs[number]
                tokens = run.tokens.astype(self._dtype, copy=False)
                yield number, document, replace(run, tokens=tokens, origins=origins)
                document += len(run)
            start += last - first

    def _read(self, span: range) -> Iterator[Documents]:
        return (run for _, _, run in self.runs(span))

    def _locate(self, index: int) -> tuple[int, int]:
        number = int(self._ranges.searchsorted(index, "right")) - 1
        return number, index - int(self._ranges[number])

    def _start(self, index: int) -> Position:
        number, inner = self._locate(index)
        dataset = self._datasets[number]
        inside = position_of(dataset.pair, dataset.start(inner))
        return Position(*(self._before[number] + inside).tolist())


def merge(team: Team, names: Sequence[str], prefix: str, seed: int | None) -> Manifest:
    """With a `seed`, the documents are shuffled."""
    datasets = team.on_first(lambda: _open_all(names, prefix))
    metas = [dataset.meta for dataset in datasets if dataset.meta]
    source = _tokenizer_source(team, datasets)
    blobs = [blob for dataset in datasets for blob in (dataset.pair.idx, dataset.pair.bin)]
    identity = "merge", identity_of(blobs), [meta.manifest for meta in metas], seed
    with open_job(team, prefix, [prefix + ".idx"], identity) as job:
        joined = _Joined(datasets)
        content = joined.content(job)
        size = int(content.weights.sum())
        job.check_space(size, 0 if seed is None else size)
        if seed is not None and content.total.documents:
            content = _shuffled(job, joined, content, seed)
        assembly = Assembly(job, content)
        assembly.write()
        manifest = Manifest(
            command="merge",
            options={"shuffle": seed is not None, "seed": seed, "datasets": _described(datasets)},
            records=_summed_records(datasets),
            tokenizer=source.manifest.tokenizer if source else None,
            inputs=[entry for meta in metas for entry in meta.manifest.inputs],
        )
        return assembly.publish(manifest, lambda: _carry_files(source, metas, assembly.meta_folder))


def _shuffled(job: Job, joined: _Joined, content: Content, seed: int) -> Content:
    from feedline.preparing.document_shuffle import Keyed, shuffled  # imports Arrow

    def keyed(span: range) -> Iterator[Keyed]:
        for number, first, run in joined.runs(span):
            yield Keyed(run, record_keys(seed, number, np.arange(first, first + len(run))), number)

    return shuffled(job, content, keyed)


def _open_all(names: Sequence[str], output: str) -> list[_Dataset]:
    prefixes = [prefix for name in names for prefix in _prefixes(storage.as_path(name), output)]
    check_recordable(prefixes)
    for prefix in prefixes:
        if _real(prefix + ".idx") == _real(output + ".idx"):
            raise FeedlineError(f"{prefix} is both an input and the output. Name another output.")
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(_open, prefixes))


def _real(path: str) -> str:
    return path if storage.is_remote(path) else os.path.realpath(path)


def _prefixes(name: str, output: str) -> list[str]:
    if storage.exists(name + ".idx") or not storage.is_folder(name):
        return find_prefixes(name)
    root = storage.absolute(name).rstrip("/") + "/"
    entries = {blob.path.removeprefix(root).split("/")[0] for blob in storage.list_blobs(name)}
    parts = (os.path.splitext(entry) for entry in entries if not entry.startswith("."))
    # A lone .bin, or a job that has not finished, must not be left out in silence.
    stems = {
        root + stem
        for stem, suffix in parts
        if suffix in (".idx", ".bin") or (suffix == ".partial" and root + stem != output)
    }
    if not stems:
        raise FeedlineError(f"The folder {name} has no dataset: no .idx file lies directly in it.")
    return sorted(stems)


def _open(prefix: str) -> _Dataset:
    pair = open_dataset_files(prefix)
    pair.check_last_boundary()
    if pair.layout.modes:
        raise FeedlineError(f"{prefix} is multimodal, and a merge would lose its modes.")
    if meta := open_meta(pair):
        checksums = meta.checksums()
        return _Dataset(pair, meta, checksums, checksums["end"].astype(np.int64))
    step = max(pair.documents * _RANGE_BYTES // (pair.bin.size + pair.idx.size), 1)
    ends = np.minimum(np.arange(step, pair.documents + step, step), pair.documents)
    return _Dataset(pair, None, None, ends)


def _tokenizer_source(team: Team, datasets: list[_Dataset]) -> Meta | None:
    """A dataset whose tokenizer is that of all."""
    known = [
        (d.meta, d.meta.manifest.tokenizer)
        for d in datasets
        if d.meta and d.meta.manifest.tokenizer
    ]
    for meta, tokenizer in known[1:]:
        first, other = known[0]
        if (tokenizer.digest, tokenizer.eod_id) != (other.digest, other.eod_id):
            what = "tokenizers" if tokenizer.digest != other.digest else "end tokens"
            raise FeedlineError(
                f"The datasets have different {what}: {first.prefix} has {other}, and "
                f"{meta.prefix} has {tokenizer}. Prepare them in the same way."
            )
    if known and len(known) < len(datasets):
        team.report.say(
            f"{len(datasets) - len(known):,} of the datasets record no tokenizer. It cannot be "
            "compared, so the result records none."
        )
    return known[0][0] if len(known) == len(datasets) else None


def _described(datasets: list[_Dataset]) -> list[dict[str, Any]]:
    return [{"prefix": d.pair.prefix, "documents": d.pair.documents} for d in datasets]


def _summed_records(datasets: list[_Dataset]) -> dict[str, int]:
    total: dict[str, int] = {}
    for dataset in datasets:
        plain = dict.fromkeys(("read", "kept"), dataset.pair.documents)
        for name, count in (dataset.meta.manifest.records if dataset.meta else plain).items():
            total[name] = total.get(name, 0) + count
    return total


def _carry_files(source: Meta | None, metas: list[Meta], folder: str) -> None:
    if source:
        storage.copy_folder(source.tokenizer_path, os.path.join(folder, TOKENIZER))
    paths = [storage.join(m.folder, SKIPPED) for m in metas if m.manifest.records.get("bad")]
    if lists := list(filter(storage.exists, paths)):
        with open(os.path.join(folder, SKIPPED), "wb") as file:
            for path in lists:
                file.writelines(storage.open_blob(path).stream())
