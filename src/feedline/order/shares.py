"""How many of the first n draws go to each source, in closed form.

The sources are the leaves of a Huffman tree over their integer weights. Of a node's n draws the
lighter child gets n times its share, rounded half up. Counts therefore never fall as n grows, are
exact whenever n is a multiple of the weights' sum, and stay within 2 of their targets in between.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from feedline.order.permutation import Ints

Weights = tuple[int, ...]

_FEW = 4  # for so few numbers, Python is quicker than NumPy


class _Tree(NamedTuple):
    """A node has the number of the first source below it.

    So a parent takes over the number of one child, and one list with an entry for each source can
    carry values up or down the tree.
    """

    root: int
    # Five columns with an entry for each inner node, children before their parents:
    # the node, its lighter child, its heavier child, the lighter child's weight, and its own.
    forks: list[list[int]]


def lowest_terms(weights: Sequence[Fraction | int]) -> Weights:
    """The smallest integers in the same proportions. At least one weight must be positive."""
    scale = math.lcm(*(weight.denominator for weight in weights))
    return reduced([weight.numerator * (scale // weight.denominator) for weight in weights])


def reduced(weights: Sequence[int]) -> Weights:
    """`lowest_terms` for weights that are integers already."""
    divisor = math.gcd(*weights)
    if divisor == 1:
        return tuple(weights)
    return tuple(weight // divisor for weight in weights)


def shares_of(weights: Weights, draws: int) -> list[int]:
    """Each source's count after `draws`. Ties go by position, so list the sources by name."""
    rounds, rest = divmod(draws, sum(weights))
    if not rest:
        return [rounds * weight for weight in weights]
    return list(_rounded_shares(weights, draws))


def share_counts(weights: Weights, draws: Sequence[int]) -> Ints:
    """(len(draws), sources): `shares_of` for each number of draws."""
    if len(draws) <= _FEW:
        return np.array([shares_of(weights, n) for n in draws], np.int64)
    # Python's integers take over where draws times weights would pass 63 bits.
    fits = 2 * (max(draws) + 1) * sum(weights) < 1 << 63
    counts = np.zeros((len(draws), len(weights)), np.int64)
    for source, count in enumerate(_deal(weights, np.array(draws, np.int64 if fits else object))):
        if weights[source]:
            counts[:, source] = count
    return counts


def draws_to_reach(weights: Weights, targets: Sequence[int]) -> int:
    """The fewest draws after which any source that has a weight has its target count.

    This is the inverse of `shares_of`: it undoes the rounding from the leaves up to the root.
    """
    root, forks = _tree(weights)
    needed = list(targets)
    for node, light, heavy, light_weight, weight in zip(*forks, strict=True):
        for_light = -(weight * (1 - 2 * needed[light]) // (2 * light_weight))
        for_heavy = weight * (2 * needed[heavy] - 1) // (2 * (weight - light_weight)) + 1
        needed[node] = for_light if for_light < for_heavy else for_heavy
    return max(0, needed[root])


@lru_cache(maxsize=4)
def _rounded_shares(weights: Weights, draws: int) -> list[int]:
    return _deal(weights, draws)


def _deal(weights: Weights, draws: int | Ints) -> list[Any]:
    """Pass a number of draws, or an array of them, down the tree. Gives each source's part."""
    root, forks = _tree(weights)
    counts: list[Any] = [0] * len(weights)
    counts[root] = draws
    for node, light, heavy, light_weight, weight in zip(*map(reversed, forks), strict=True):
        total = counts[node]
        counts[light] = (total * (2 * light_weight) + weight) // (2 * weight)
        counts[heavy] = total - counts[light]
    return counts


@lru_cache(maxsize=16)
def _tree(weights: Weights) -> _Tree:
    # A heap entry is (weight, node) in one integer, which compares much faster than a pair.
    sources = len(weights)
    heap = sorted([weight * sources + node for node, weight in enumerate(weights) if weight])
    forks: list[int] = []
    for _ in range(len(heap) - 1):
        light_weight, light = divmod(heapq.heappop(heap), sources)
        heavy_weight, heavy = divmod(heap[0], sources)
        node = light if light < heavy else heavy
        weight = light_weight + heavy_weight
        forks += (node, light, heavy, light_weight, weight)
        heapq.heapreplace(heap, weight * sources + node)
    return _Tree(heap[0] % sources, [forks[column::5] for column in range(5)])
