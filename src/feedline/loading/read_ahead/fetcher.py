"""Fetching the samples of many steps at once, within a bound on memory.

Steps queue up with the reads that they need. A read is one request for consecutive samples: in
block order a whole piece, and otherwise single samples, joined where they touch. A read counts
against the bound until the last step that uses it is taken. All amounts here are in samples.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.errors import warn
from feedline.loading.read_ahead.pieces import Piece
from feedline.loading.samples.protocol import Samples
from feedline.loading.step_rows import StepRows
from feedline.mixing.mix import Mix
from feedline.threads import ThreadPool

REQUESTS_IN_FLIGHT = 96
_MAX_SINGLE_READS_AHEAD = 256
_MAX_ROWS_AHEAD = 1 << 15
_AMPLE_BYTES_AHEAD = 32 << 20

# A step's rows and, in block order, the piece of each.
StepToFetch = tuple[StepRows, Sequence[Piece] | None]


@dataclass(slots=True, eq=False)
class _Read:
    source: int
    first: int
    count: int
    users: int = 1  # the queued steps that need it, and the lane that keeps it for later ones
    result: "Future[Any] | None" = None


class _KeptPiece(NamedTuple):
    last_position: int
    read: _Read


@dataclass(slots=True)
class _QueuedStep:
    rows: StepRows
    read_of_row: list[_Read]
    reads: list[_Read]  # the same, each once
    single_reads: int  # how many of those are not whole pieces


class Fetcher:
    def __init__(self, samples: Samples, limit_bytes: int) -> None:
        self._samples = samples
        self._limit = max(1, limit_bytes // samples.sample_bytes)
        self._held = 0  # in all reads that have begun and are still needed
        self._kept = 0  # the part of that which is the lanes' current pieces
        self._taken = 0
        self._piece_of_lane: dict[int, _KeptPiece] = {}
        self._pool = ThreadPool(REQUESTS_IN_FLIGHT)
        self._has_warned = False

    def close(self) -> None:
        """Drop the reads that have not begun, and end the retries of the others."""
        self._pool.close()

    def fetch(self, steps: Iterable[StepToFetch]) -> Iterator[tuple[StepRows, list[Any]]]:
        """Each step with its samples. `steps` is advanced ahead of what is given out."""
        queue: deque[_QueuedStep] = deque()
        single_reads = 0
        for rows, pieces in steps:
            step = self._assign_reads(rows, pieces)
            new_reads = [read for read in step.reads if read.result is None]
            needed = sum(read.count for read in new_reads)
            while queue and (
                self._held + needed > self._limit or self._is_far_ahead(queue, single_reads)
            ):
                single_reads -= queue[0].single_reads
                yield self._take(queue.popleft())
            for read in new_reads:
                read.result = self._pool.submit(
                    self._samples.read_consecutive, read.source, read.first, read.count
                )
            self._held += needed
            single_reads += step.single_reads
            queue.append(step)
        while queue:
            yield self._take(queue.popleft())

    def drop_unneeded_pieces(self, mix: Mix, step: int) -> None:
        """Let go of the pieces that no step from `step` on will use."""
        positions = mix.positions(step).tolist()
        weights = mix.range_at(step).weights
        for lane, piece in list(self._piece_of_lane.items()):
            source = lane // mix.order.lanes
            is_used_up = piece.last_position < positions[source]
            may_be_drawn = weights[source] or mix.rules.policy
            if is_used_up or not may_be_drawn:
                self._drop_piece(lane)

    def _is_far_ahead(self, queue: deque[_QueuedStep], single_reads: int) -> bool:
        """Whether the queue reaches far enough ahead.

        All lanes may come to their next pieces at once, so it must reach a good part of the way
        through a piece. Beyond that it grows with the run, since its end is thrown away.
        """
        if len(queue) <= 2:
            return False
        grown = min(self._taken // 16, _AMPLE_BYTES_AHEAD // self._samples.sample_bytes)
        enough_rows = min(max(self._kept // 2, grown, _MAX_SINGLE_READS_AHEAD), _MAX_ROWS_AHEAD)
        queued_rows = len(queue) * len(queue[0].read_of_row)
        return queued_rows > enough_rows or single_reads > _MAX_SINGLE_READS_AHEAD

    def _assign_reads(self, rows: StepRows, pieces: Sequence[Piece] | None) -> _QueuedStep:
        """Find or make a read for each row. None is started yet."""
        draws = list(zip(rows.source.tolist(), rows.sample.tolist(), strict=True))
        read_of_draw: dict[tuple[int, int], _Read] = {}
        piece_reads: dict[_Read, None] = {}  # a set that keeps its order
        if pieces:
            for draw, piece in zip(draws, pieces, strict=True):
                if read := self._read_of_piece(draw[0], piece):
                    read_of_draw[draw] = read
                    if read not in piece_reads:
                        piece_reads[read] = None
                        read.users += 1
        single_reads: list[_Read] = []
        for source, sample in sorted(set(draws) - read_of_draw.keys()):
            if single_reads and self._can_extend(single_reads[-1], source, sample):
                single_reads[-1].count += 1
            else:
                single_reads.append(_Read(source, sample, 1))
            read_of_draw[source, sample] = single_reads[-1]
        read_of_row = [read_of_draw[draw] for draw in draws]
        return _QueuedStep(rows, read_of_row, [*piece_reads, *single_reads], len(single_reads))

    def _can_extend(self, read: _Read, source: int, sample: int) -> bool:
        is_next = read.source == source and read.first + read.count == sample
        return is_next and self._samples.contiguous

    def _read_of_piece(self, source: int, piece: Piece) -> _Read | None:
        """The read of the whole piece, which its lane keeps; None to read the sample alone."""
        if kept := self._piece_of_lane.get(piece.lane):
            if kept.last_position == piece.last_position:
                return kept.read
            self._drop_piece(piece.lane)
        if not piece.fetch_whole:
            return None
        # An eighth stays free for the next pieces to arrive in, and for single samples.
        if self._kept + piece.length > self._limit * 7 // 8:
            self._warn_of_small_limit()
            return None
        read = _Read(source, piece.first, piece.length)
        self._piece_of_lane[piece.lane] = _KeptPiece(piece.last_position, read)
        self._kept += read.count
        return read

    def _drop_piece(self, lane: int) -> None:
        read = self._piece_of_lane.pop(lane).read
        self._kept -= read.count
        self._release(read)

    def _take(self, step: _QueuedStep) -> tuple[StepRows, list[Any]]:
        """Wait for a step's reads, and pick its samples from them."""
        results = {read: read.result.result() for read in step.reads if read.result}
        samples = [
            results[read][sample - read.first]
            for read, sample in zip(step.read_of_row, step.rows.sample.tolist(), strict=True)
        ]
        for read in step.reads:
            self._release(read)
        self._taken += len(samples)
        return step.rows, samples

    def _release(self, read: _Read) -> None:
        read.users -= 1
        if not read.users:
            self._held -= read.count

    def _warn_of_small_limit(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                "This rank's blocks do not all fit in read_ahead, so some samples are fetched one "
                "by one, which is slow. Raise read_ahead in [data], or start with fewer lanes."
            )
