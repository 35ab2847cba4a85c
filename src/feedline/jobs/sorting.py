"""Sorting by a uniform 64-bit key, out of core and on any number of machines.

Workers *scatter*: they write *spills*, each holding what fits in memory, grouped into buckets by
the key's top bits. Whoever then owns some buckets reads that slice of every spill and sorts it. The
keys are uniform, so the buckets are even. Slices that still exceed the memory are scattered again,
by the next bits.
"""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import offsets_of
from feedline.jobs.items import ROW_COST, Items, allocate_bytes, join_items, sort_order
from feedline.jobs.phases import cut_spans
from feedline.jobs.spool import Address, Spool, as_bytes
from feedline.storage import local

T = TypeVar("T")

MAX_BUCKET_BITS = 12


class Spilled(NamedTuple, Generic[T]):
    """A spill that was written, with the tags of the batches in it."""

    tags: list[T]
    address: Address


@dataclass(frozen=True)
class Sorter:
    """A spill has several *sections*: the rows, and then each column.

    Before them stands a table with the file offset at which each bucket starts in each section.
    """

    row_dtype: np.dtype[Any]
    columns: int
    spool: Spool
    budget_bytes: int
    bits: int
    shift: int  # bucket b has the keys from `first_key` + (b << shift) on
    first_key: int = 0
    rows_only: bool = False  # the columns are not read

    @property
    def buckets(self) -> int:
        return 1 << self.bits

    def scatter(self, batches: Iterable[tuple[T, Items]]) -> Iterator[Spilled[T] | None]:
        """Write batches of items, each with a tag, into spills. None is a heartbeat."""
        tags: list[T] = []
        held: list[Items] = []
        held_bytes = 0
        for tag, items in batches:
            if tags and held_bytes + items.cost_bytes > self.budget_bytes:
                yield Spilled(tags, self._write_spill(held))
                tags = []
                held_bytes = 0
            tags.append(tag)
            held.append(items)
            held_bytes += items.cost_bytes
            yield None
        if tags:
            yield Spilled(tags, self._write_spill(held))

    def sizes(self, spills: Iterable[Address]) -> NDArray[np.int64]:
        """[buckets, sections]: the bytes that these spills hold."""
        total = np.zeros((self.buckets, 1 + self.columns), np.int64)
        for spill in spills:
            total += np.diff(self._read_table(spill, 0, self.buckets + 1), axis=0)
        return total

    def costs(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """The memory that it takes to sort sections of these `sizes`, [..., sections]."""
        costs: NDArray[np.int64] = ROW_COST * sizes[..., 0]
        return costs if self.rows_only else costs + sizes[..., 1:].sum(axis=-1)

    def in_order(self, spills: Sequence[Address], buckets: range) -> Iterator[Items]:
        """The items of some buckets, sorted by key and file. A batch of none is a heartbeat."""
        ends = (buckets.start, buckets.stop)
        # [spills, start and stop, sections]
        bounds = np.array([[self._read_table(s, end, 1)[0] for end in ends] for s in spills])
        sizes = (bounds[:, 1] - bounds[:, 0]).sum(axis=0)
        indivisible = sizes[0] == self.row_dtype.itemsize or len(buckets) << self.shift == 1
        if indivisible or self.costs(sizes) <= self.budget_bytes:
            items = self._load(spills, bounds)
            yield from items.reordered(sort_order(items.rows["key"], items.rows["file"]))
        else:
            yield from self._sort_in_two_steps(spills, buckets, bounds)

    def _sort_in_two_steps(
        self, spills: Sequence[Address], buckets: range, bounds: NDArray[np.int64]
    ) -> Iterator[Items]:
        keys = len(buckets) << self.shift
        finer = replace(
            self,
            spool=Spool(self.spool.folder, f"finer-{secrets.token_hex(6)}"),
            columns=0 if self.rows_only else self.columns,
            bits=MAX_BUCKET_BITS,
            shift=max((keys - 1).bit_length() - MAX_BUCKET_BITS, 0),
            first_key=self.first_key + (buckets.start << self.shift),
        )
        slices = ((None, self._load([s], bounds[n : n + 1])) for n, s in enumerate(spills))
        heartbeat = self._load([], bounds[:0])
        finer_spills = []
        for spilled in finer.scatter(slices):
            if spilled:
                finer_spills.append(spilled.address)
            yield heartbeat
        for span in cut_spans(finer.costs(finer.sizes(finer_spills)), self.budget_bytes):
            yield from finer.in_order(finer_spills, span)
        finer.spool.remove()

    def _read_table(self, spill: Address, bucket: int, count: int) -> NDArray[np.int64]:
        """[count, sections]: where the buckets from `bucket` on start."""
        sections = 1 + self.columns
        address = spill.plus(8 * bucket * sections)
        return self.spool.read(address, "<i8", count * sections).reshape(-1, sections)

    def _load(self, spills: Sequence[Address], bounds: NDArray[np.int64]) -> Items:
        """One slice of each spill, end to end."""
        sections = []
        for section in range(1 if self.rows_only else 1 + self.columns):
            starts = bounds[:, 0, section]
            offsets = offsets_of(bounds[:, 1, section] - starts).tolist()
            content = allocate_bytes(offsets[-1])
            for number, spill in enumerate(spills):
                target = content[offsets[number] : offsets[number + 1]]
                self.spool.read_into(Address(spill.name, int(starts[number])), target)
            sections.append(content)
        return Items(sections[0].view(self.row_dtype), sections[1:])

    def _write_spill(self, batches: list[Items]) -> Address:
        """Empties `batches`, to free their memory."""
        items = join_items(batches)
        batches.clear()
        keys = items.rows["key"] - np.uint64(self.first_key)
        buckets = (keys >> np.uint64(self.shift)).astype(np.uint16)

        sizes = [np.bincount(buckets, minlength=self.buckets) * self.row_dtype.itemsize]
        for column in range(self.columns):
            sizes.append(np.bincount(buckets, items.rows["sizes"][:, column], self.buckets))
        table = np.stack([offsets_of(size.astype(np.int64)) for size in sizes], axis=1)
        section_bytes = table[-1].copy()
        spill_bytes = table.nbytes + int(section_bytes.sum())
        spill = self.spool.reserve(spill_bytes)
        table += spill.offset + table.nbytes + offsets_of(section_bytes)[:-1]

        offsets = table[0].tolist()
        with local.writing(self.spool.path(spill), create=True) as descriptor:
            local.allocate(descriptor, spill.offset, spill_bytes)
            local.write_at(descriptor, spill.offset, table)
            for chunk in items.reordered(np.argsort(buckets, kind="stable")):
                for section, content in enumerate([as_bytes(chunk.rows), *chunk.columns]):
                    offsets[section] = local.write_at(descriptor, offsets[section], content)
        return spill
