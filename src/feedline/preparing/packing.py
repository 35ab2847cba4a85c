"""Documents packed into rows of one length, group by group.

Groups are cut by token counts alone, so the rows depend neither on the files that the documents
came in nor on who packs them. A first pass places each group from its lengths, to learn its size.
Every group's place in the output is then known, and the second pass places it again and writes it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import gather, offsets_of, places_of
from feedline.errors import InputError
from feedline.jobs.job import Job
from feedline.jobs.phases import run_spans
from feedline.order.best_fit import Placement, group_starts, place_documents
from feedline.preparing.assembly import DocumentRanges, PackedRanges, TableEntries
from feedline.preparing.groups import Groups
from feedline.preparing.pack_options import PackOptions
from feedline.tokens.documents import Documents, Position
from feedline.tokens.marks import HAS_LOSS, STARTS_PIECE, Marks
from feedline.tokens.meta import ORIGINS, PackingInfo
from feedline.tokens.pieces import GROUPS, PIECES, GroupStart, group_checksum

_BATCH_TOKENS = 1 << 19  # of rows that are built at a time, to be written while in the cache


class _GroupSize(NamedTuple):
    rows: int
    pieces: int
    documents: int  # that are kept
    tokens: int  # of those, without padding
    read_tokens: int  # with what is dropped or cut off
    split_documents: int
    cut_documents: int
    cut_tokens: int
    dropped_documents: int  # for being too long


def pack_documents(
    job: Job,
    ranges: DocumentRanges,
    options: PackOptions,
    pad_id: int | None,
    starts: NDArray[np.int64] | None = None,
) -> PackedRanges:
    """The packed dataset, whose ranges are the groups. `starts` may give each one's first token.

    Without a `pad_id` each row is padded with its last token. That is the end token, if the
    documents have one.
    """
    row_length = options.row_length
    if starts is None:
        starts = group_starts(ranges.total.tokens, row_length)
    groups = Groups(ranges, np.append(starts, ranges.total.tokens))
    group_bytes = np.diff(groups.bounds) * ranges.dtype.itemsize
    # A task reads the ranges at both its ends whole, so it should cover several.
    fair_share = int(group_bytes.sum()) // job.executor.all_workers
    span_bytes = min(4 * int(ranges.range_bytes.max(initial=0)), fair_share)
    sizes = run_spans(
        job,
        "place",
        "Placing",
        partial(_measure_groups, groups, options),
        unit_bytes=group_bytes,
        span_cost=span_bytes,
        result_type=_GroupSize,
    )
    total = _GroupSize(*map(sum, zip(*sizes, strict=True)))
    if not total.rows:
        raise InputError(
            f"No document is left to pack: {total.dropped_documents:,} of "
            f"{ranges.total.documents:,} do not fit a row of {row_length:,} tokens. "
            "Raise --pack, or give --too-long split."
        )

    before = [GroupStart(0, 0, 0, 0)]
    for size in sizes:
        before.append(before[-1].plus(size.rows, size.pieces, size.documents, size.tokens))

    def rows_before(group: int) -> Position:
        rows = before[group].rows
        return Position(rows, rows, rows * row_length)

    return PackedRanges(
        dtype=ranges.dtype,
        total=rows_before(len(sizes)),
        ends=np.array([start.rows for start in before[1:]], np.int64),
        range_bytes=group_bytes,
        span_bytes=span_bytes,
        start_of=rows_before,
        marked=True,
        masked=ranges.masked,
        read=_Packer(groups, options, pad_id, sizes, before).read,
        tables={ORIGINS: total.documents, PIECES: total.pieces, GROUPS: len(sizes)},
        info=PackingInfo(
            row_length=row_length,
            pieces=total.pieces,
            padding_tokens=total.rows * row_length - total.tokens,
            split_documents=total.split_documents,
            cut_documents=total.cut_documents,
            cut_tokens=total.cut_tokens,
            dropped_documents=total.dropped_documents,
        ),
    )


def packed_records(
    records: Mapping[str, int], ranges: DocumentRanges, packed: PackedRanges
) -> dict[str, int]:
    """A manifest's counts of records, after packing has dropped some of the documents."""
    dropped = ranges.total.documents - packed.tables[ORIGINS]
    too_long = packed.info.dropped_documents
    counts = Counter(records)
    counts.update(kept=-dropped, too_long=too_long, empty=dropped - too_long)
    return dict(counts)


def _measure_groups(groups: Groups, options: PackOptions, span: range) -> Iterator[_GroupSize]:
    needs_marks = groups.ranges.masked and options.looks_at_marks
    for _, batches in groups.read(span, lengths_only=not needs_marks):
        found = [options.kept_lengths(documents) for documents in batches]
        whole = _joined([lengths.whole for lengths in found], np.int64)
        kept = _joined([lengths.kept for lengths in found], np.int64)
        placement = place_documents(kept[kept > 0], options.row_length)
        is_cut = (kept > 0) & (kept < whole)
        yield _GroupSize(
            rows=placement.rows,
            pieces=len(placement.row),
            documents=int(np.count_nonzero(kept)),
            tokens=int(kept.sum()),
            read_tokens=int(whole.sum()),
            split_documents=int(np.count_nonzero(kept > options.row_length)),
            cut_documents=int(np.count_nonzero(is_cut)),
            cut_tokens=int((whole - kept)[is_cut].sum()),
            dropped_documents=int(np.count_nonzero((kept == 0) & (whole > 0))),
        )


class _LoadedGroup(NamedTuple):
    """A row of padding and then all of a group's tokens, and where the kept documents lie there."""

    tokens: NDArray[Any]
    marks: Marks | None  # only if they hold a loss mask
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    origins: NDArray[Any]


@dataclass(frozen=True)
class _Packer:
    groups: Groups
    options: PackOptions
    pad_id: int | None
    sizes: list[_GroupSize]
    before: list[GroupStart]  # each group, and then the end

    def read(self, span: range) -> Iterator[Documents | TableEntries]:
        for number, batches in self.groups.read(span):
            group = self._load(batches, self.sizes[number].read_tokens)
            placement = place_documents(group.lengths, self.options.row_length)
            yield from self._table_entries(number, placement, group.origins)
            rows_at_once = max(_BATCH_TOKENS // self.options.row_length, 1)
            for first_row in range(0, placement.rows, rows_at_once):
                yield self._rows(group, placement.of_rows(first_row, first_row + rows_at_once))
            del group  # before the next is loaded

    def _load(self, batches: Iterable[Documents], token_count: int) -> _LoadedGroup:
        ranges = self.groups.ranges
        filled = self.options.row_length
        tokens = np.empty(filled + token_count, ranges.dtype)
        tokens[:filled] = self.pad_id or 0
        marks = np.zeros(len(tokens), np.uint8) if ranges.masked else None
        starts = []
        lengths = []
        origins = []
        for documents in batches:
            whole, kept = self.options.kept_lengths(documents)
            starts.append(filled + offsets_of(whole)[:-1][kept > 0])
            lengths.append(kept[kept > 0])
            origins.append(documents.origins[kept > 0])
            place = slice(filled, filled + len(documents.tokens))
            tokens[place] = documents.tokens
            if marks is not None:
                assert documents.marks is not None
                marks[place] = documents.marks
            filled = place.stop
        return _LoadedGroup(
            tokens=tokens,
            marks=marks,
            starts=_joined(starts, np.int64),
            lengths=_joined(lengths, np.int64),
            origins=_joined(origins, ORIGINS.dtype),
        )

    def _table_entries(
        self, number: int, placement: Placement, origins: NDArray[Any]
    ) -> Iterator[TableEntries]:
        start = self.before[number]
        pieces = np.empty(len(placement.row), PIECES.dtype)
        pieces["row"] = start.rows + placement.row
        pieces["offset"] = placement.offset
        pieces["length"] = placement.length
        pieces["document"] = start.documents + placement.document
        pieces["document_offset"] = placement.document_offset
        end = (*self.before[number + 1], group_checksum(pieces, origins))
        yield TableEntries(PIECES, start.pieces, pieces)
        yield TableEntries(ORIGINS, start.documents, origins)
        yield TableEntries(GROUPS, number, np.array([end], GROUPS.dtype))

    def _rows(self, group: _LoadedGroup, pieces: Placement) -> Documents:
        """The rows that these pieces fill, as documents of the `.idx`."""
        row_length = self.options.row_length
        last_pieces = np.flatnonzero(np.diff(pieces.row, append=pieces.rows))
        padding = row_length - (pieces.offset + pieces.length)[last_pieces]
        # Each row's padding is one more slice, taken from the start of the group's arrays.
        sources = group.starts[pieces.document] + pieces.document_offset
        sources = np.insert(sources, last_pieces + 1, 0)
        lengths = np.insert(pieces.length, last_pieces + 1, padding)
        tokens = gather(group.tokens, sources, lengths)
        if group.marks is None:
            slice_marks = np.full(len(pieces.row), HAS_LOSS, np.uint8)
            marks = np.repeat(np.insert(slice_marks, last_pieces + 1, 0), lengths)
        else:
            marks = gather(group.marks, sources, lengths)
        marks[offsets_of(lengths)[:-1][lengths > 0]] |= STARTS_PIECE
        if self.pad_id is None:
            padding_starts = np.arange(1, pieces.rows + 1) * row_length - padding
            last_tokens = tokens[padding_starts - 1]
            tokens[places_of(padding_starts, padding)] = np.repeat(last_tokens, padding)
        return Documents(
            tokens=tokens,
            lengths=np.full(pieces.rows, row_length, np.int32),
            counts=np.ones(pieces.rows, np.int32),
            origins=np.empty(0, ORIGINS.dtype),
            marks=marks,
        )


def _joined(arrays: list[NDArray[Any]], dtype: Any) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *arrays])
