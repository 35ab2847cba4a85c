"""Next-token prediction, with the arrays and the document options of Megatron's `GPTDataset`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline.loading.objectives.protocol import Arrays
from feedline.loading.step_rows import StepRows
from feedline.order.permutation import Ints


@dataclass(frozen=True, kw_only=True)
class Causal:
    """A sample is `seq_length` + 1 tokens. The three options need `eod_id`, the end token."""

    seq_length: int
    eod_id: int | None
    eod_mask_loss: bool
    reset_position_ids: bool
    cu_seqlens: bool

    def settings(self) -> dict[str, Any]:
        return {}  # the options change masks and positions only, so a resume may change them

    def arrays(self, samples: Any, rows: StepRows) -> Arrays:
        windows = np.asarray(samples)  # (rows, seq_length + 1)
        arrays = self._allocate(len(windows))
        arrays["tokens"][:] = windows[:, :-1]
        arrays["labels"][:] = windows[:, 1:]
        arrays["loss_mask"].fill(1)
        arrays["position_ids"][:] = self._positions
        if self.eod_id is not None:
            self._mark_documents(arrays)
        return arrays

    @cached_property
    def _positions(self) -> Ints:
        return np.arange(self.seq_length)

    def _allocate(self, rows: int) -> Arrays:
        # One allocation, which malloc reuses. Four would go back to the system and fault in again.
        shape = (rows, self.seq_length)
        int64_bytes = 8 * rows * self.seq_length
        memory = np.empty(3 * int64_bytes + int64_bytes // 2, np.uint8)
        return {
            "tokens": np.ndarray(shape, np.int64, memory, 0),
            "labels": np.ndarray(shape, np.int64, memory, int64_bytes),
            "loss_mask": np.ndarray(shape, np.float32, memory, 3 * int64_bytes),
            "position_ids": np.ndarray(shape, np.int64, memory, 2 * int64_bytes),
        }

    def _mark_documents(self, arrays: Arrays) -> None:
        is_end = arrays["tokens"] == self.eod_id
        if self.eod_mask_loss:
            arrays["loss_mask"][is_end] = 0
        rows, length = is_end.shape
        is_end[:, -1] = True  # the end of a row ends a document too
        stops = np.flatnonzero(is_end) + 1  # of all documents, with the rows laid end to end
        if self.reset_position_ids:
            lengths = np.diff(stops, prepend=0)
            starts_in_row = (stops - lengths) % length
            arrays["position_ids"] -= np.repeat(starts_in_row, lengths).reshape(rows, length)
        if self.cu_seqlens:
            row = (stops - 1) // length
            number_in_row = np.arange(len(row)) - row.searchsorted(row)
            bounds = np.full((rows, length + 1), length, np.int32)
            bounds[:, 0] = 0
            bounds[row, number_in_row + 1] = stops - row * length
            arrays["cu_seqlens"] = bounds
            arrays["max_seqlen"] = np.diff(bounds).max(axis=1)
