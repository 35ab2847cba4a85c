"""Gradient sums over every copy of a parameter, and the norm that counts each parameter once.

A parameter has a copy in each replica, and a shared table has one at each pipeline position that
reads it. Both are the same case: parameters that the same ranks hold share one flat buffer, which
those ranks sum. Equal gradients and equal optimizer steps then keep the copies bit-identical.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from feedline.models.config import T5Config
from feedline.models.network import Network
from feedline.ranks.world import Subgroup, World
from feedline.training.layout import ParallelLayout

# Gradients start at multiples of this, and the norm is taken block by block: one long fp32 sum
# would lose digits, and would make the result depend on the layout.
_BLOCK = 256


@dataclass(frozen=True)
class _Buffer:
    values: Tensor
    holders: Subgroup
    counts_here: bool


def names_by_holders(config: T5Config, layout: ParallelLayout) -> dict[tuple[int, ...], list[str]]:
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


class Gradients:
    def __init__(self, network: Network, layout: ParallelLayout, world: World) -> None:
        self._buffers = []
        # One order for all ranks, so that no two sums wait for each other.
        for positions, names in sorted(names_by_holders(network.config, layout).items()):
            ranks = [layout.rank(p, r) for p in positions for r in range(layout.replicas)]
            group = world.subgroup(ranks)
            if world.rank in ranks:
                values = _attach_buffer([network.get_parameter(name) for name in names])
                self._buffers.append(_Buffer(values, group, world.rank == ranks[0]))

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.values.zero_()

    def sum_copies(self) -> None:
        for buffer in self._buffers:
            buffer.holders.sum(buffer.values)

    def squared_norm_share(self) -> float:
        """The shares of all ranks add up to the squared norm of the whole model's gradient."""
        return sum(
            float(buffer.values.view(-1, _BLOCK).norm(dim=1).double().square().sum())
            for buffer in self._buffers
            if buffer.counts_here
        )

    def scale(self, factor: float) -> None:
        for buffer in self._buffers:
            buffer.values.mul_(factor)


def _attach_buffer(parameters: list[nn.Parameter]) -> Tensor:
    sizes = [-(-parameter.numel() // _BLOCK) * _BLOCK for parameter in parameters]
    values = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, values.split(sizes), strict=True):
        parameter.grad = part[: parameter.numel()].view(parameter.shape)
    return values
