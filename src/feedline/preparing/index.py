"""`feedline index`: line indexes, built by all ranks. A large file is a job of its own."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from feedline import storage
from feedline.arrays import offsets_of
from feedline.corpus.blocks import open_corpus
from feedline.corpus.inputs import Input
from feedline.corpus.line_index import ENTRY, HEADER, LineIndex, block_entries
from feedline.errors import FeedlineError
from feedline.preparing.job import Job, open_job
from feedline.preparing.journal import Receipt
from feedline.preparing.publishing import publish
from feedline.preparing.spool import Place, Spool, as_bytes
from feedline.preparing.team import Team, spans_of
from feedline.storage import local
from feedline.storage.cache import Cache

_SMALL_BLOCKS = 8  # a file of up to this many is one task


class Indexed(Receipt, frozen=True):
    number: int
    records: int
    place: str
    built: bool


class _Scanned(Receipt, frozen=True):
    piece: int
    place: Place
    records: int
    lines: int


class _Written(Receipt, frozen=True):
    start: int
    stop: int


def index(team: Team, inputs: Sequence[Input]) -> list[Indexed]:
    for entry in inputs:
        if entry.kind != "plain":
            raise FeedlineError(
                f"{entry.path} cannot be read by offset, so it can have no line index: "
                "that needs uncompressed UTF-8 text."
            )

    def build(number: int) -> Iterator[Indexed]:
        line_index = LineIndex.of(inputs[number], Cache())
        found = line_index.find()
        entries, place = found or line_index.build(beside=True)
        if not place:
            raise FeedlineError(
                f"The index of {inputs[number].path} can be written neither beside it nor in "
                f"{line_index.cache.folder}. Set FEEDLINE_CACHE_DIR to a folder that you can write."
            )
        yield Indexed(inputs[number].blob.size, number, len(entries), place, not found)

    limit = _SMALL_BLOCKS * open_corpus([]).block_bytes
    small = [number for number, entry in enumerate(inputs) if entry.blob.size <= limit]
    total = sum(inputs[number].blob.size for number in small)
    results = team.joined(team.run("Indexing", total, build, team.mine(small))) if small else []
    large = sorted(set(range(len(inputs))) - set(small))
    results += [_index_large(team, number, inputs[number]) for number in large]
    return sorted(results, key=lambda result: result.number)


def _index_large(team: Team, number: int, entry: Input) -> Indexed:
    def look() -> tuple[LineIndex, Indexed | None, bool]:
        line_index = LineIndex.of(entry, Cache())
        found = line_index.find()
        ready = found and Indexed(0, number, len(found[0]), found[1], False)
        folder = storage.parent(entry.path)
        return line_index, ready, storage.is_remote(folder) or os.access(folder, os.W_OK)

    line_index, ready, beside = team.on_first(look)
    if ready:
        return ready
    cache = os.path.abspath(line_index.cache.folder)
    output = line_index.path if beside else os.path.join(cache, line_index.stamp.hex())
    identity = "index", line_index.stamp, open_corpus([entry]).block_bytes
    with open_job(team.overwriting(), output, [], identity) as job:
        staged = os.path.join(job.folder, "index")
        records = _build(job, line_index, staged)
        if beside:
            publish(job, [(staged, output)])
        else:
            team.on_first(lambda: _copy_to_cache(line_index, staged))
    return Indexed(0, number, records, output if beside else cache, True)


def _build(job: Job, line_index: LineIndex, staged: str) -> int:
    corpus, spool = open_corpus([line_index.entry]), Spool(job.scratch, "entries")
    pieces = corpus.pieces()

    def scan(piece: int) -> Iterator[_Scanned]:
        entries, lines = block_entries(next(corpus.blocks(pieces[piece])))
        yield _Scanned(pieces[piece].weight, piece, spool.append([entries]), len(entries), lines)

    def write(span: range) -> Iterator[_Written]:
        with local.writing(staged) as descriptor:
            if span.start == 0:
                local.write_at(descriptor, 0, line_index.header(int(records[-1])))
            for piece in span:
                entries = spool.read(scanned[piece].place, ENTRY, scanned[piece].records)
                entries["line"] += np.uint64(lines[piece])
                local.write_at(descriptor, int(offsets[piece]), as_bytes(entries))
        yield _Written(int(offsets[span.stop] - offsets[span.start]), span.start, span.stop)

    sample = len(block_entries(next(corpus.blocks(pieces[0])))[0]) * ENTRY.itemsize
    job.check_space(sample * len(pieces) // 2, sample * len(pieces) // 2)
    phase = job.phase("scan", _Scanned)
    left = sorted(set(range(len(pieces))) - {receipt.piece for receipt in phase.done})
    scanned = phase.run(
        "Indexing", corpus.size, scan, job.team.mine(left), lambda r: [spool.path(r.place)]
    )
    scanned.sort(key=lambda receipt: receipt.piece)
    records = offsets_of(np.array([receipt.records for receipt in scanned]))
    lines = offsets_of(np.array([receipt.lines for receipt in scanned]))
    offsets = HEADER.size + records * ENTRY.itemsize
    job.create("write", {staged: int(offsets[-1])})
    writing = job.phase("write", _Written)
    spans = spans_of(
        np.diff(offsets), corpus.block_bytes, (range(w.start, w.stop) for w in writing.done)
    )
    total = int(offsets[-1] - offsets[0])
    writing.run("Writing", total, write, job.team.mine(spans), lambda _: [staged])
    return int(records[-1])


def _copy_to_cache(line_index: LineIndex, staged: str) -> None:
    blob = storage.open_blob(staged)
    line_index.put_in_cache(blob.size, lambda descriptor: local.download(blob, descriptor))
