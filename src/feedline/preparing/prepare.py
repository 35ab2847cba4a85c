"""`feedline prepare`: records to a dataset, in their own order or shuffled."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.corpus.blocks import Corpus, Piece
from feedline.corpus.inputs import TABLE_KINDS
from feedline.corpus.texts import TextReader
from feedline.errors import InputError
from feedline.preparing.assembly import Assembly, Content, task_bytes
from feedline.preparing.job import Job, identity_of, open_job
from feedline.preparing.segments import Segment, Spools, Tokenizing, tokenize
from feedline.preparing.spool import Spool
from feedline.preparing.team import Team
from feedline.tokenizing.reference import Reference
from feedline.tokens.documents import Documents, Position
from feedline.tokens.meta import (
    SKIPPED,
    TOKENIZER,
    InputInfo,
    Manifest,
    TokenizerInfo,
    check_recordable,
)

# From a file's number, record numbers in it, and the record counts of all files.
Keys = Callable[[int, NDArray[np.int64], Sequence[int]], NDArray[np.uint64]]

_SHOWN_RECORDS = 10
_SAMPLE_BYTES = 32 << 10


@dataclass(frozen=True)
class Preparation:
    tokenizing: Tokenizing
    reference: Reference | None
    eod_id: int | None
    command: str
    options: dict[str, Any] = field(default_factory=dict)  # all that decides the bytes
    keys: Keys | None = None  # the order, if not the input's
    count: int | None = None


class _Placed(NamedTuple):
    """A segment, with what comes before it in its file."""

    segment: Segment
    records: int
    lines: int


def prepare(team: Team, corpus: Corpus, prefix: str, plan: Preparation) -> Manifest:
    reference, files = plan.reference, [entry.blob for entry in corpus.inputs]
    check_recordable(blob.path for blob in files)
    tokenizer, exact = None, ""
    if reference:
        name, size = reference.name, reference.vocab_size
        tokenizer = TokenizerInfo(name, reference.digest, size, plan.eod_id)
        exact = hashlib.blake2b(reference.files.content).hexdigest()
    identity = identity_of(files), corpus.block_bytes, plan.command, plan.options, tokenizer, exact
    with open_job(team, prefix, [prefix + ".idx"], identity) as job:
        if not plan.count:
            estimate = team.on_first(lambda: _least_bytes(corpus, plan.tokenizing))
            job.check_space(estimate, estimate)
        spools = Spools(Spool(job.scratch, "tokens"), Spool(job.scratch, "skipped"))
        enough = None if plan.keys else plan.count
        placed = _place(tokenize(job, corpus, plan.tokenizing, spools, enough))
        if enough:
            placed = _cut(placed, enough, plan.tokenizing.dtype, spools)
        content = _in_input_order(job, placed, plan.tokenizing.dtype, spools)
        found = content.total.documents
        if not found:
            raise _nothing_error(corpus, placed, spools)
        if plan.keys:
            content = _reordered(job, content, placed, plan, spools, len(files))
        assembly = Assembly(job, content)
        assembly.write()
        read, bad = (sum(getattr(p.segment, name) for p in placed) for name in ("records", "bad"))
        kept = content.total.documents
        dropped = {"empty": read - found - bad, "bad": bad, "past_count": found - kept}
        manifest = Manifest(
            command=plan.command,
            options=plan.options,
            records={"read": read, "kept": kept} | dropped,
            tokenizer=tokenizer,
            inputs=[InputInfo(blob.path, blob.size) for blob in files],
        )

        def add_files() -> None:
            if reference:
                reference.save(os.path.join(assembly.meta_folder, TOKENIZER))
            if bad:
                _list_skipped(job, _skipped(corpus, placed, spools), assembly.meta_folder)

        return assembly.publish(manifest, add_files)


def _least_bytes(corpus: Corpus, how: Tokenizing) -> int:
    """Half of what the start of the largest text file suggests; the true size is checked later."""
    sizes = [0 if entry.kind in TABLE_KINDS else entry.blob.size for entry in corpus.inputs]
    if max(sizes) <= _SAMPLE_BYTES:
        return 0
    sample = replace(corpus, block_bytes=_SAMPLE_BYTES)
    with contextlib.suppress(InputError):  # it will come again, with its place
        block = next(sample.blocks(Piece(int(np.argmax(sizes)), 0, _SAMPLE_BYTES, _SAMPLE_BYTES)))
        tokens = len(how.encode(TextReader(sample, how.key).read(block)).sequences.ids)
        return sum(sizes) * tokens * how.dtype.itemsize // (2 * len(block.text) + 1)
    return 0


def _place(segments: list[Segment]) -> list[_Placed]:
    placed, file, records, lines = [], -1, 0, 0
    for segment in segments:
        if segment.piece.file != file:
            file, records, lines = segment.piece.file, 0, 0
        placed.append(_Placed(segment, records, lines))
        records, lines = records + segment.records, lines + segment.lines
    return placed


def _cut(placed: list[_Placed], count: int, dtype: np.dtype[Any], spools: Spools) -> list[_Placed]:
    """Records after the last document that is wanted count as never read."""
    wanted = count - sum(entry.segment.documents for entry in placed[:-1])
    if not placed or wanted > (last := placed[-1]).segment.documents:
        return placed
    documents, records = spools.documents(last.segment, dtype, 0)
    kept, records = documents.split(wanted)[0], records[:wanted]
    numbers = np.concatenate([kept.lengths, kept.counts, records, kept.origins["line"].astype(int)])
    segment = msgspec.structs.replace(
        last.segment,
        place=spools.tokens.append([kept.tokens, numbers.astype("<i4")]),
        records=int(records[-1]) + 1,
        documents=wanted,
        sequences=len(kept.lengths),
        tokens=len(kept.tokens),
        bad=sum(bool(record < records[-1]) for record, _, _ in spools.bad_records(last.segment)),
    )
    return [*placed[:-1], last._replace(segment=segment)]


def _in_input_order(
    job: Job, placed: list[_Placed], dtype: np.dtype[Any], spools: Spools
) -> Content:
    filled = [entry for entry in placed if entry.segment.documents]
    documents, sequences, tokens = (
        offsets_of(np.array([getattr(entry.segment, name) for entry in filled], np.int64))
        for name in Position._fields
    )
    weights = np.diff(tokens * dtype.itemsize + sequences * 12 + documents * 20)

    def start(number: int) -> Position:
        return Position(int(documents[number]), int(sequences[number]), int(tokens[number]))

    def read(span: range) -> Iterator[Documents]:
        for segment, _, lines in filled[span.start : span.stop]:
            yield spools.documents(segment, dtype, lines)[0]

    target = task_bytes(job, int(weights.sum()))
    return Content(dtype, start(-1), documents[1:], weights, target, start, read)


def _reordered(
    job: Job, content: Content, placed: list[_Placed], plan: Preparation, spools: Spools, files: int
) -> Content:
    from feedline.preparing.document_shuffle import Keyed, shuffled  # imports Arrow

    filled, counts = [entry for entry in placed if entry.segment.documents], [0] * files
    for segment, _, _ in placed:
        counts[segment.piece.file] += segment.records

    def keyed(span: range) -> Iterator[Keyed]:
        assert plan.keys
        for segment, before, lines in filled[span.start : span.stop]:
            documents, records = spools.documents(segment, content.dtype, lines)
            file = segment.piece.file
            yield Keyed(documents, plan.keys(file, before + records, counts), file)

    result = shuffled(job, content, keyed, plan.count)
    job.team.on_first(spools.tokens.remove)
    return result


def _skipped(corpus: Corpus, placed: list[_Placed], spools: Spools) -> Iterator[dict[str, Any]]:
    for segment, _, before in placed:
        for _, line, cause in spools.bad_records(segment)[: segment.bad]:
            path = corpus.inputs[segment.piece.file].path
            yield {"file": path, "line": before + line, "cause": cause}


def _list_skipped(job: Job, records: Iterator[dict[str, Any]], folder: str) -> None:
    with open(os.path.join(folder, SKIPPED), "wb") as file:
        for number, record in enumerate(records):
            file.write(msgspec.json.encode(record) + b"\n")
            if number < _SHOWN_RECORDS:
                job.team.report.say("Skipped {file}, line {line:,}: {cause}".format(**record))


def _nothing_error(corpus: Corpus, placed: list[_Placed], spools: Spools) -> InputError:
    read, first = (
        sum(p.segment.records for p in placed),
        next(_skipped(corpus, placed, spools), None),
    )
    others = f" and {len(corpus.inputs) - 1:,} more" if len(corpus.inputs) > 1 else ""
    cause = f"all {read:,} records are empty or bad." if read else "there are no records."
    example = " The first is {file}, line {line:,}: {cause}".format(**first) if first else ""
    return InputError(f"No document comes from {corpus.inputs[0].path}{others}: {cause}{example}")
