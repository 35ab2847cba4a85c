"""A causal batch as the keyword arguments of a model of transformers.

Whatever goes through all tokens is done once for the step, and a microbatch takes slices of that.
Otherwise this would cost more than loading the batch.
"""

from bisect import bisect_left
from typing import Any

import numpy as np
import torch

from feedline.loading.batches import Batch
from feedline.order.permutation import Ints

NO_LOSS = -100  # the label that torch and transformers ignore


def model_arguments(batch: Batch, count: int, flatten: bool) -> tuple[list[dict[str, Any]], int]:
    """Those of `count` equal microbatches, and their loss tokens. Overwrites the batch's labels."""
    rows, length = batch["tokens"].shape
    shape = (count, 1, -1) if flatten else (count, rows // count, length)
    tokens = batch["tokens"].reshape(shape)
    has_no_loss = (batch["loss_mask"] == 0).reshape(shape)
    masked_tokens = int(np.count_nonzero(has_no_loss))
    targets = batch["labels"].reshape(shape)
    if masked_tokens:
        np.copyto(targets, NO_LOSS, where=has_no_loss)
    # A model shifts `labels` itself, which loses each row's last target. So it is also given
    # `shift_labels`, which it prefers. `labels` tells it to compute a loss at all.
    labels = np.empty(targets.shape, np.int64)
    labels.ravel()[1:] = targets.ravel()[:-1]
    labels[..., 0] = NO_LOSS
    positions = _positions_in_documents(batch)
    has_bounds = positions[:, -1].min() < length - 1
    part_positions = positions.reshape(shape)
    parts = [
        {
            "input_ids": torch.from_numpy(tokens[number]),
            "position_ids": torch.from_numpy(part_positions[number]),
            "labels": torch.from_numpy(labels[number]),
            "shift_labels": torch.from_numpy(targets[number]),
            "use_cache": False,  # with a cache, positions that restart mask nothing
        }
        for number in range(count)
    ]
    if has_bounds:
        _add_bounds(parts, np.flatnonzero(positions == 0).tolist(), positions.size)
    elif flatten:
        _add_bounds(parts, list(range(0, positions.size, length)), positions.size)
    return parts, tokens.size - masked_tokens


def _positions_in_documents(batch: Batch) -> Ints:
    """transformers knows a bound by its position, so `cu_seqlens` alone restarts them too."""
    positions: Ints = batch["position_ids"]
    if "cu_seqlens" not in batch:
        return positions
    length = positions.shape[1]
    row, column = np.divmod(np.flatnonzero(batch["cu_seqlens"] < length), length + 1)
    starts_in_row = batch["cu_seqlens"][row, column]
    if not positions[row, starts_in_row].any():
        return positions
    lengths = batch["cu_seqlens"][row, column + 1] - starts_in_row
    starts = np.repeat(starts_in_row, lengths).reshape(positions.shape)
    restarted: Ints = np.arange(length) - starts
    return restarted


def _add_bounds(parts: list[dict[str, Any]], starts: list[int], tokens: int) -> None:
    """For flash attention, which finds them by itself only in a batch of one row.

    `starts` are those of all documents, with the step's `tokens` laid end to end.
    """
    part_tokens = tokens // len(parts)
    bounds = np.array([*starts, tokens], np.int32)
    lengths = (bounds[1:] - bounds[:-1]).tolist()
    for number, part in enumerate(parts):
        offset = number * part_tokens
        first = bisect_left(starts, offset)
        stop = bisect_left(starts, offset + part_tokens)
        own_bounds = torch.from_numpy(bounds[first : stop + 1] - offset)
        part["cu_seq_lens_q"] = part["cu_seq_lens_k"] = own_bounds
        part["max_length_q"] = part["max_length_k"] = max(lengths[first:stop])
