"""Gradient sums over every copy of a parameter, and the norm that counts each parameter once.

A parameter has a copy in each replica, and a shared table has one at each pipeline position that
reads it. Both are the same case: parameters that the same ranks hold share one flat buffer, which
those ranks sum. Equal gradients and equal optimizer steps then keep the copies bit-identical.

On GPUs a layer's part of a buffer is summed as soon as the last microbatch has passed back through
that layer, while the layers before it are still being computed.
"""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feedline.models.config import T5Config
from feedline.models.network import Network
from feedline.ranks.world import Subgroup, World
from feedline.training.layout import ParallelLayout

# Gradients start at multiples of this, and the norm is taken block by block: one long fp32 sum
# would lose digits, and would make the result depend on the layout.
_BLOCK = 256
_LAYER_NAME = re.compile(r"\w+\.layers\.\d+")


@dataclass(frozen=True)
class _Buffer:
    values: Tensor
    counts_in_norm: bool  # on only one of the ranks that hold it


class _EarlySum:
    """The sum of one layer's gradients, which starts by itself during the backward pass."""

    def __init__(
        self, values: Tensor, holders: Subgroup, parameters: list[nn.Parameter], microbatches: int
    ) -> None:
        self._values = values
        self._holders = holders
        self._gradients_in_a_step = len(parameters) * microbatches
        self._gradients_added = 0
        self._work: Any = None
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def wait(self) -> None:
        assert self._gradients_added == self._gradients_in_a_step
        self._work.wait()
        self._gradients_added = 0

    def _note_gradient(self, _parameter: Tensor) -> None:
        self._gradients_added += 1
        if self._gradients_added == self._gradients_in_a_step:
            self._work = self._holders.start_sum(self._values)


class Gradients:
    def __init__(self, network: Network, layout: ParallelLayout, world: World) -> None:
        self._buffers: list[_Buffer] = []
        self._early_sums: list[_EarlySum] = []
        self._late_sums: list[tuple[Tensor, Subgroup]] = []
        # One order for all ranks, so that no two sums wait for each other.
        for positions, names in sorted(_names_by_holders(network.config, layout).items()):
            ranks = [layout.rank(p, r) for p in positions for r in range(layout.replicas)]
            holders = world.subgroup(ranks)
            if world.rank not in ranks:
                continue
            parameters = {name: network.get_parameter(name) for name in names}
            values = _attach_buffer(list(parameters.values()))
            self._buffers.append(_Buffer(values, counts_in_norm=world.rank == ranks[0]))
            if len(ranks) > 1 and sums_overlap(world.device):
                self._plan_sums_by_layer(values, parameters, holders, layout.microbatches)
            else:
                self._late_sums.append((values, holders))

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.values.zero_()

    def sum_copies(self) -> None:
        """Call it once after each batch's backward passes."""
        for early_sum in self._early_sums:
            early_sum.wait()
        for values, holders in self._late_sums:
            holders.sum(values)

    def squared_norm_share(self) -> float:
        """The shares of all ranks add up to the squared norm of the whole model's gradient."""
        return sum(
            float(buffer.values.view(-1, _BLOCK).norm(dim=1).double().square().sum())
            for buffer in self._buffers
            if buffer.counts_in_norm
        )

    def scale(self, factor: float) -> None:
        for buffer in self._buffers:
            buffer.values.mul_(factor)

    def _plan_sums_by_layer(
        self,
        values: Tensor,
        parameters: dict[str, nn.Parameter],
        holders: Subgroup,
        microbatches: int,
    ) -> None:
        """A table's sum is late: several stages of this rank may add to its gradient."""
        start = 0
        for layer, names in itertools.groupby(parameters, key=_layer_of):
            members = [parameters[name] for name in names]
            stop = start + sum(map(_padded_size, members))
            if layer is None:
                self._late_sums.append((values[start:stop], holders))
            else:
                self._early_sums.append(
                    _EarlySum(values[start:stop], holders, members, microbatches)
                )
            start = stop


def sums_overlap(device: torch.device) -> bool:
    """A CPU has no idle hardware to gain from it, and gloo would add in another order."""
    return device.type != "cpu"


def _names_by_holders(config: T5Config, layout: ParallelLayout) -> dict[tuple[int, ...], list[str]]:
    """Parameters' names, by the pipeline positions that hold them."""
    holders = defaultdict(list)
    for position in range(layout.pipeline):
        with torch.device("meta"):
            network = Network(config, layout.layers_at(position))
        for name, _ in network.named_parameters():
            holders[name].append(position)
    names = defaultdict(list)
    for name, positions in holders.items():
        names[tuple(positions)].append(name)
    return names


def _layer_of(parameter_name: str) -> str | None:
    found = _LAYER_NAME.match(parameter_name)
    return found[0] if found else None


def _padded_size(parameter: Tensor) -> int:
    return math.ceil(parameter.numel() / _BLOCK) * _BLOCK


def _attach_buffer(parameters: list[nn.Parameter]) -> Tensor:
    """One flat tensor, of which each parameter's gradient becomes a view."""
    sizes = [_padded_size(parameter) for parameter in parameters]
    values = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, values.split(sizes), strict=True):
        parameter.grad = part[: parameter.numel()].view(parameter.shape)
    return values
