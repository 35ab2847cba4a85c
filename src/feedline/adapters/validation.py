"""A pass over the valid split in which each microbatch has one source.

A trainer sees one loss for a microbatch. With a single source in it, that is enough to tell each
source's loss, whatever the model is.
"""

from collections.abc import Iterator
from itertools import islice, zip_longest

import torch

from feedline.adapters.source_losses import SourceLosses
from feedline.loading.loader import Loader, passes_by_source, stream_of
from feedline.loading.microbatches import BatchFormat, Microbatch, rows_of
from feedline.recipe.reading import Recipe


class Validation:
    """Every rank gets as many microbatches, and a model's loss is the mean of the one given.

    Args:
        most_rows: that a microbatch may have.
        limit: take only this many samples of each source.
    """

    def __init__(
        self,
        recipe: Recipe,
        rank: int,
        world_size: int,
        batch_format: BatchFormat,
        most_rows: int,
        limit: int | None,
    ) -> None:
        whole = Loader(recipe, rank, world_size, "valid", limit=limit)
        self.losses = SourceLosses(whole.sources)  # of the latest pass
        self.latest = Microbatch()  # the one that was handed out last
        self._passes = list(passes_by_source(whole).values())
        self._format = batch_format
        self._rank_rows = whole.batch_size // world_size
        self._rows = max(n for n in range(1, most_rows + 1) if not self._rank_rows % n)

    def __len__(self) -> int:
        return sum(map(self._microbatches_in, self._passes))

    def __iter__(self) -> Iterator[Microbatch]:
        """The sources take turns, so that a pass which is cut short has seen them all."""
        self.losses.clear()
        for turn in zip_longest(*map(self._one_pass, self._passes)):
            for part in filter(None, turn):
                self.latest = part
                yield part

    def add(self, mean_loss: torch.Tensor) -> None:
        """Count the loss of the latest microbatch."""
        tokens = self.latest.loss_tokens.sum(0, keepdim=True)
        if tokens:  # a microbatch of padding has no source, and its loss may be NaN
            self.losses.add(self.latest.source[:1], tokens * mean_loss.item(), tokens)

    def _microbatches_in(self, loader: Loader) -> int:
        """Those at the end that are only padding on every rank are left out."""
        samples = stream_of(loader).builder.pass_samples or 0
        whole_steps, last_rows = divmod(samples, loader.batch_size)
        first_ranks_rows = whole_steps * self._rank_rows + min(last_rows, self._rank_rows)
        return -(-first_ranks_rows // self._rows)

    def _one_pass(self, loader: Loader) -> Iterator[Microbatch]:
        loader.load_state_dict(loader.state_dict(step=0))
        firsts = range(0, self._rank_rows, self._rows)
        parts = (rows_of(batch, slice(n, n + self._rows)) for batch in loader for n in firsts)
        for rows in islice(parts, self._microbatches_in(loader)):
            yield from self._format.split(rows, count=1, world_size=1)
        loader.close()
