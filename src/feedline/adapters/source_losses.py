"""The mean loss of each source's tokens, over microbatches and ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from feedline.loading.microbatches import sum_over_ranks


def row_losses(logits: Tensor, inputs: Mapping[str, Tensor], rows: int) -> Tensor:
    """The summed loss of each row, also where the rows were laid end to end."""
    all_logits = logits.reshape(rows, -1, logits.shape[-1])  # (rows, length, vocabulary)
    all_targets = inputs["shift_labels"].reshape(rows, -1).to(logits.device)
    # A row at a time, because a float32 copy of all the logits is large.
    losses = [
        cross_entropy(row_logits.float(), targets, reduction="sum")
        for row_logits, targets in zip(all_logits, all_targets, strict=True)
    ]
    return torch.stack(losses)


class SourceLosses:
    def __init__(self, sources: list[str]) -> None:
        self._sources = sources
        self._sums = torch.zeros(2, len(sources), dtype=torch.float64)  # losses; tokens

    def clear(self) -> None:
        self._sums.zero_()

    def add(self, source: Tensor, losses: Tensor, tokens: Tensor) -> None:
        """Each has the shape (rows,): a row's source, its summed loss, and its loss tokens."""
        self._sums[0].index_add_(0, source, losses.cpu().double())
        self._sums[1].index_add_(0, source, tokens.cpu().double())

    def means(self) -> tuple[float, dict[str, float]]:
        """The mean loss of a token over all sources, and in each. All ranks call this together."""
        losses, tokens = sum_over_ranks(self._sums.clone()).cpu()
        by_source = {
            name: float(loss / count)
            for name, loss, count in zip(self._sources, losses, tokens, strict=True)
            if count
        }
        return float(losses.sum() / tokens.sum()), by_source
