"""`feedline merge`: datasets end to end, or shuffled. Inputs are checked as they are read."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import offsets_of
from feedline.errors import FeedlineError
from feedline.jobs.executor import Executor
from feedline.jobs.job import Job, identity_of, open_job
from feedline.order.corpus import record_keys
from feedline.preparing.assembly import Assembly, DocumentRanges, span_bytes
from feedline.preparing.merge_inputs import MergeInput, open_merge_inputs
from feedline.preparing.pack_options import PackOptions
from feedline.preparing.packing import pack_documents, packed_records
from feedline.reporting import Reporter
from feedline.tokens.documents import Documents, Position
from feedline.tokens.meta import (
    NO_INPUT,
    SKIPPED,
    TOKENIZER,
    Manifest,
    Meta,
    agreed_tokenizer,
)


def merge(
    executor: Executor,
    names: Sequence[str],
    prefix: str,
    seed: int | None,
    pack: PackOptions | None = None,
) -> Manifest:
    """With a `seed`, the documents are shuffled. Datasets that are all packed alike stay packed."""
    inputs = executor.on_rank_zero(lambda: open_merge_inputs(names, prefix))
    metas = [entry.meta for entry in inputs if entry.meta]
    packing = pack or _common_packing(inputs, executor.report)
    masked = any(meta.manifest.is_masked for meta in metas)
    has_marks = packing is not None or any(meta.marks for meta in metas)
    tokenizer_holder = _tokenizer_holder(inputs, has_marks, executor.report)
    tokenizer = tokenizer_holder.manifest.tokenizer if tokenizer_holder else None
    _note_unlisted_sequences(inputs, executor.report)
    blobs = [blob for entry in inputs for blob in (entry.files.idx, entry.files.bin)]
    identity = ("merge", identity_of(blobs), [meta.manifest for meta in metas], seed, pack)
    with open_job(executor, prefix, [prefix + ".idx"], identity) as job:
        # Packing makes the marks anew, and so needs the old ones only for their loss mask.
        joined = _Joined(inputs, marked=masked if packing else has_marks, masked=masked)
        ranges = joined.ranges(executor)
        size = int(ranges.range_bytes.sum())
        job.check_space(output_bytes=0 if pack else size, scratch_bytes=0 if seed is None else size)
        if seed is not None and ranges.total.documents:
            ranges = _shuffled(job, joined, ranges, seed)
        records = _summed_records(inputs)
        packed = None
        if packing:
            # The same groups give the same rows.
            starts = joined.range_starts() if pack is None and seed is None else None
            pad_id = tokenizer.eod_id if tokenizer else None
            packed = pack_documents(job, ranges, packing, pad_id, starts)
            records = packed_records(records, ranges, packed)
        assembly = Assembly(job, packed or ranges)
        assembly.write()
        datasets = [{"prefix": e.files.prefix, "documents": e.size.documents} for e in inputs]
        options = {"shuffle": seed is not None, "seed": seed, "datasets": datasets}
        manifest = Manifest(
            command="merge",
            options=options | (pack.recorded() if pack else {}),
            records=records,
            tokenizer=tokenizer,
            inputs=[entry for meta in metas for entry in meta.manifest.inputs],
        )
        return assembly.publish(manifest, lambda to: _carry_files(tokenizer_holder, metas, to))


class _Joined:
    """The ranges of all datasets, numbered in a row."""

    def __init__(self, datasets: list[MergeInput], marked: bool, masked: bool) -> None:
        self._datasets = datasets
        self._marked = marked
        self._masked = masked
        self._dtype = np.result_type(*{dataset.files.dtype for dataset in datasets})
        # For each dataset, and then for the end: where it begins in the result, the number of its
        # first range, and the number of its first input file among all origins.
        self._starts = [Position(0, 0, 0)]
        self._first_ranges = offsets_of(np.array([len(dataset.ends) for dataset in datasets]))
        self._first_inputs = [0]
        for dataset in datasets:
            input_files = len(dataset.meta.manifest.inputs) if dataset.meta else 0
            self._starts.append(self._starts[-1].plus(dataset.size))
            self._first_inputs.append(self._first_inputs[-1] + input_files)

    def ranges(self, executor: Executor) -> DocumentRanges:
        ends = []
        sizes = []
        for dataset, start in zip(self._datasets, self._starts, strict=False):
            files = dataset.files
            ends.append(start.documents + dataset.ends)
            # The dataset's bytes are shared out by documents, which spares reading its index.
            size = files.tokens * self._dtype.itemsize + files.idx.size
            reached = (dataset.ends / max(dataset.size.documents, 1) * size).astype(np.int64)
            sizes.append(np.diff(reached, prepend=0))
        range_bytes = np.concatenate(sizes)
        return DocumentRanges(
            dtype=self._dtype,
            total=self._starts[-1],
            ends=np.concatenate(ends),
            range_bytes=range_bytes,
            span_bytes=span_bytes(executor, int(range_bytes.sum())),
            start_of=self._start_of,
            read=lambda span: (documents for _, _, documents in self.read_numbered(span)),
            read_lengths=self._read_lengths,
            marked=self._marked,
            masked=self._masked,
        )

    def range_starts(self) -> NDArray[np.int64]:
        """In tokens."""
        return np.array([self._start_of(number).tokens for number in range(self._first_ranges[-1])])

    def read_numbered(self, span: range) -> Iterator[tuple[int, int, Documents]]:
        """Batches of documents, each with its dataset's number and its first one's number there."""
        for number, own_span in self._own_spans(span):
            dataset = self._datasets[number]
            document = dataset.first_document(own_span.start)
            for batch in dataset.read(own_span):
                documents = self._with_wanted_marks(batch)
                origins = documents.origins.copy()
                origins["input"][origins["input"] != NO_INPUT] += self._first_inputs[number]
                tokens = documents.tokens.astype(self._dtype, casting="safe", copy=False)
                yield number, document, replace(documents, tokens=tokens, origins=origins)
                document += len(documents)

    def _with_wanted_marks(self, documents: Documents) -> Documents:
        if not self._marked:
            return replace(documents, marks=None)
        return documents.marked() if documents.marks is None else documents

    def _read_lengths(self, span: range) -> Iterator[NDArray[np.int64]]:
        for number, own_span in self._own_spans(span):
            yield from self._datasets[number].read_lengths(own_span)

    def _own_spans(self, span: range) -> Iterator[tuple[int, range]]:
        """The numbers of the datasets that hold these ranges, with the ranges' numbers there."""
        start = span.start
        while start < span.stop:
            number, first = self._locate(start)
            own_ranges = len(self._datasets[number].ends)
            own_span = range(first, min(first + span.stop - start, own_ranges))
            yield number, own_span
            start += len(own_span)

    def _locate(self, range_number: int) -> tuple[int, int]:
        """The dataset that holds a range, and the range's number there."""
        number = int(self._first_ranges.searchsorted(range_number, "right")) - 1
        return number, range_number - int(self._first_ranges[number])

    def _start_of(self, range_number: int) -> Position:
        number, own_range = self._locate(range_number)
        return self._starts[number].plus(self._datasets[number].start_of(own_range))


def _shuffled(job: Job, joined: _Joined, ranges: DocumentRanges, seed: int) -> DocumentRanges:
    from feedline.preparing.document_shuffle import KeyedDocuments, sort_documents  # imports Arrow

    def read_keyed(span: range) -> Iterator[KeyedDocuments]:
        for dataset, first, documents in joined.read_numbered(span):
            keys = record_keys(seed, dataset, np.arange(first, first + len(documents)))
            yield KeyedDocuments(documents, keys, dataset)

    return sort_documents(job, ranges, read_keyed)


def _common_packing(inputs: list[MergeInput], report: Reporter) -> PackOptions | None:
    """How to pack where --pack is not given."""
    row_lengths = {entry.packed.row_length if entry.packed else None for entry in inputs}
    if len(row_lengths) > 1:
        report.say(
            "The datasets are not all packed at one length, so the result is not packed: its "
            "documents stand end to end. To have rows, give --pack L."
        )
        return None
    [row_length] = row_lengths
    return PackOptions(row_length, "split") if row_length else None


def _tokenizer_holder(inputs: list[MergeInput], has_marks: bool, report: Reporter) -> Meta | None:
    """The `P.meta/` of one dataset, if all record their tokenizer. They must all agree.

    So must their end tokens, unless the result has marks to show where its documents end.
    """
    known = [
        (entry.meta, entry.meta.manifest.tokenizer)
        for entry in inputs
        if entry.meta and entry.meta.manifest.tokenizer
    ]
    if not known:
        return None
    first_meta, first = known[0]
    agreed = agreed_tokenizer({meta.prefix: info for meta, info in known})
    for meta, other in known[1:]:
        tokenizers_differ = agreed is None and other.digest != first.digest
        if tokenizers_differ or (other.eod_id != first.eod_id and not has_marks):
            what = "tokenizers" if tokenizers_differ else "end tokens"
            raise FeedlineError(
                f"The datasets have different {what}: {first_meta.prefix} has {first}, and "
                f"{meta.prefix} has {other}. Prepare them in the same way."
            )
    if len(known) < len(inputs):
        report.say(
            f"{len(inputs) - len(known):,} of the datasets record no tokenizer. It cannot be "
            "compared, so the result records none."
        )
        return None
    return next(meta for meta, _ in known if meta.prefix == agreed)


def _note_unlisted_sequences(inputs: list[MergeInput], report: Reporter) -> None:
    for entry in inputs:
        if count := entry.files.unlisted_sequences:
            report.say(
                f"The last {count:,} sequences of {entry.files.prefix} are in no document. "
                "They become one."
            )


def _summed_records(inputs: list[MergeInput]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for entry in inputs:
        if entry.meta:
            total.update(entry.meta.manifest.records)
        else:
            total.update(read=entry.files.documents, kept=entry.files.documents)
    return dict(total)


def _chat_templates(meta: Meta) -> dict[str, bytes]:
    paths = storage.glob("*.jinja", meta.folder)
    return {os.path.basename(path): storage.read_bytes(path) for path in paths}


def _carry_files(tokenizer_holder: Meta | None, metas: list[Meta], folder: str) -> None:
    """The tokenizer, the chat templates if all have the same, and the lists of skipped records."""
    templates = [_chat_templates(meta) for meta in metas if meta.manifest.is_masked]
    if templates and all(other == templates[0] for other in templates):
        for name, content in templates[0].items():
            storage.write_bytes(os.path.join(folder, name), content)
    if tokenizer_holder:
        storage.copy_folder(tokenizer_holder.tokenizer_path, os.path.join(folder, TOKENIZER))
    paths = [storage.join(m.folder, SKIPPED) for m in metas if m.manifest.records.get("bad")]
    if lists := list(filter(storage.exists, paths)):
        with open(os.path.join(folder, SKIPPED), "wb") as file:
            for path in lists:
                file.writelines(storage.open_blob(path).stream())
