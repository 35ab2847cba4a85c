"""One rank's batch of a step, cut into microbatches, with feedline's keys or with transformers'.

A causal model of transformers divides its summed loss by `num_items_in_batch`. With the loss tokens
of the whole step there, the microbatches' losses add up to the step's mean, however the tokens are
spread over them.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from feedline.errors import FeedlineError, warn
from feedline.loading.batches import Batch
from feedline.loading.model_arguments import model_arguments
from feedline.loading.stream import BatchStream
from feedline.loading.torch_batches import as_tensors
from feedline.mixing.checks import check_int

_FORMATS = ("feedline", "transformers")


class Microbatch(dict[str, Any]):
    """A dict of tensors. What a model must not be passed is in its attributes."""

    _batch: Batch  # the rank's whole step
    _rows: slice

    @property
    def step(self) -> int:
        return int(self._batch["step"])

    @property
    def ends_step(self) -> bool:
        """Whether the update comes after this microbatch."""
        return bool(self._rows.stop == len(self._batch["source"]))

    @property
    def source(self) -> Tensor:
        """Each row's, as in a Loader's batch."""
        return torch.from_numpy(self._batch["source"][self._rows])

    @property
    def sample(self) -> Tensor:
        """Each row's, as in a Loader's batch."""
        return torch.from_numpy(self._batch["sample"][self._rows])

    @property
    def loss_tokens(self) -> Tensor:
        """How many each row has."""
        return torch.from_numpy(np.count_nonzero(self._batch["loss_mask"][self._rows], axis=1))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Microbatch":
        moved = copy.copy(self)
        for key, value in self.items():
            if isinstance(value, Tensor):
                moved[key] = value.to(device, non_blocking=non_blocking)
        return moved


def restore_copy(copied: Microbatch, original: Microbatch) -> None:
    """Mend a trainer's copy, which lacks the attributes and may have a half-precision divisor."""
    vars(copied).update(vars(original))
    if "num_items_in_batch" in copied:
        device = copied["num_items_in_batch"].device
        copied["num_items_in_batch"] = original["num_items_in_batch"].to(device)


@dataclass(frozen=True)
class BatchFormat:
    name: str
    flatten: bool

    def check(self, stream: BatchStream) -> None:
        if self.name not in _FORMATS:
            raise FeedlineError(f'format is {self.name!r:.60}. Use "transformers" or "feedline".')
        if self.flatten and self.name != "transformers":
            raise FeedlineError('flatten=True needs format="transformers".')
        objective = stream.split.table.objective
        if self.name == "transformers" and objective != "causal":
            raise FeedlineError(
                f'format="transformers" is for causal models, and the objective is "{objective}". '
                'Use format="feedline".'
            )

    def split(self, batch: Batch, count: int, world_size: int, scale: int = 1) -> list[Microbatch]:
        """`count` equal parts, whose gradient is that of the mean over all ranks' loss tokens.

        DDP and FSDP average over the ranks, so the divisor of the loss is a rank's mean count. For
        a trainer that also averages over the microbatches, the loss is made `scale` times as large.
        """
        size = len(batch["source"]) // count
        places = [slice(number * size, (number + 1) * size) for number in range(count)]
        if self.name == "transformers":
            contents, tokens = model_arguments(batch, count, self.flatten)
            divisor = _loss_divisor(tokens, world_size, scale)
            for content in contents:
                content["num_items_in_batch"] = divisor
        else:
            contents = [as_tensors(rows_of(batch, place)) for place in places]
        parts = [Microbatch(content) for content in contents]
        for part, place in zip(parts, places, strict=True):
            part._batch = batch
            part._rows = place
        return parts


def rows_of_a_rank(stream: BatchStream) -> list[int]:
    """How many rows a rank has in a step, for each batch size of the run."""
    sizes = stream.mix.rules.batch_sizes.values()
    return [size // stream.settings.world_size for size in sizes]


def check_microbatch_size(microbatch_size: int, stream: BatchStream) -> int:
    microbatch_size = check_int(microbatch_size, "microbatch_size", 1)
    world_size = stream.settings.world_size
    all_rows = rows_of_a_rank(stream)
    for rows in all_rows:
        if rows % microbatch_size:
            common = int(np.gcd.reduce(all_rows))
            fitting = max(n for n in range(1, min(common, microbatch_size) + 1) if not common % n)
            raise FeedlineError(
                f"A batch_size of {rows * world_size} with world_size {world_size} gives a rank "
                f"{rows} rows, which microbatch_size {microbatch_size} does not divide. "
                f"Use {fitting}."
            )
    return microbatch_size


def rows_of(batch: Batch, rows: slice) -> Batch:
    return {
        key: value[rows] if isinstance(value, np.ndarray | Tensor | list) else value
        for key, value in batch.items()
    }


def _loss_divisor(own_tokens: int, world_size: int, scale: int) -> Tensor:
    """Never 0, so that a step with no loss token has the loss 0 and not NaN."""
    if world_size > 1 and distributed.is_initialized():
        # Ranks that share their rows, as under tensor parallelism, leave the mean as it is.
        total = sum_over_ranks(torch.tensor(own_tokens))
        return total.clamp(min=1) / (distributed.get_world_size() * scale)
    if world_size > 1:
        warn(
            f"This Loader is one of {world_size} ranks, but torch.distributed is not initialized. "
            "num_items_in_batch therefore counts this rank's loss tokens alone."
        )
    return torch.from_numpy(np.array(max(own_tokens, 1) / scale, np.float32))


def sum_over_ranks(values: Tensor) -> Tensor:
    """Over the default process group, if there is one, on a device that its backend takes."""
    if not distributed.is_initialized():
        return values
    if "gloo" not in distributed.get_backend() and torch.accelerator.is_available():
        values = values.to(torch.accelerator.current_accelerator())
    distributed.all_reduce(values)
    return values
