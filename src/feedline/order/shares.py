"""How many of the first n draws go to each source, in closed form.

The sources are the leaves of a Huffman tree over their integer weights. Of a node's n draws the
lighter child gets n times its share, rounded half up. Counts therefore never fall as n grows, are
exact whenever n is a multiple of the weights' sum, and stay within 2 of their targets in between.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.order.permutation import Ints

Weights = tuple[int, ...]


class _Level(NamedTuple):
    """Inner nodes of which none lies below another, so that one array operation serves them all.

    A node has the number of the first source below it. So a parent takes over the number of one
    child, and one array with an entry for each source can carry values up or down the tree.
    """

    node: Ints
    light: Ints  # its lighter child
    heavy: Ints
    light_weight: NDArray[Any]
    weight: NDArray[Any]


class _Tree(NamedTuple):
    root: int
    weight: int
    leaves: Ints  # the sources that have a weight
    levels: list[_Level]  # children before their parents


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
    counts: list[int] = share_array(weights, draws).tolist()
    return counts


@lru_cache(maxsize=8)
def share_array(weights: Weights, draws: int) -> Ints:
    """`shares_of` as a read-only array."""
    rounds, rest = divmod(draws, sum(weights))
    if rest:
        counts = _deal(weights, np.array(draws))
    elif rounds:
        counts = np.array(weights, np.int64) * rounds
    else:
        counts = np.zeros(len(weights), np.int64)
    counts.setflags(write=False)
    return counts


def share_counts(weights: Weights, draws: Sequence[int]) -> Ints:
    """(len(draws), sources): `shares_of` for each number of draws."""
    if len(draws) <= 2:  # the bounds of one step, which may be cached or need no tree
        return np.array([share_array(weights, n) for n in draws])
    return _deal(weights, np.array(draws))


def draws_to_reach(weights: Weights, targets: Ints, most: int) -> int:
    """The fewest draws after which any source that has a weight has its target count, up to `most`.

    This is the inverse of `shares_of`: it undoes the rounding from the leaves up to the root.
    """
    tree = _tree(weights)
    if targets[tree.leaves].min() <= 0:
        return 0
    needed: NDArray[Any] = np.minimum(targets, most).astype(_dtype_for(2 * most * tree.weight))
    for node, light, heavy, light_weight, weight in tree.levels:
        for_light = -(weight * (1 - 2 * needed[light]) // (2 * light_weight))
        for_heavy = weight * (2 * needed[heavy] - 1) // (2 * (weight - light_weight)) + 1
        needed[node] = np.minimum(np.minimum(for_light, for_heavy), most)
    return int(needed[tree.root])


def _deal(weights: Weights, draws: Ints) -> Ints:
    """Pass a number of draws, or each in an array, down the tree: (*draws.shape, sources)."""
    tree = _tree(weights)
    dtype = _dtype_for(2 * (int(draws.max()) + 1) * tree.weight)
    counts: NDArray[Any] = np.zeros((len(weights), *draws.shape), dtype)
    counts[tree.root] = draws.tolist()
    for node, light, heavy, light_weight, weight in reversed(tree.levels):
        total = counts[node].T
        to_light = (total * (2 * light_weight) + weight) // (2 * weight)
        counts[light] = to_light.T
        counts[heavy] = (total - to_light).T
    return np.ascontiguousarray(counts.T, np.int64)


@lru_cache(maxsize=16)
def _tree(weights: Weights) -> _Tree:
    """Huffman's algorithm joins the two lightest nodes again and again, with ties going by number.

    No new node is lighter than the first such pair. So all nodes that are lighter than that pair
    join with their neighbours in sorted order, and make one level.
    """
    sources = len(weights)
    total = sum(weights)
    leaf_weights: NDArray[Any] = np.array(weights, _dtype_for((total + 1) * sources))
    leaves = np.flatnonzero(leaf_weights)
    keys = leaf_weights[leaves] * sources + leaves  # (weight, node) as one number
    levels = []
    while len(keys) > 1:
        keys.sort()
        first_pair = keys[0] // sources + keys[1] // sources
        joined = int(keys.searchsorted(first_pair * sources)) // 2 * 2
        child_weights = keys[:joined] // sources
        children = (keys[:joined] % sources).astype(np.int64, copy=False)
        level = _Level(
            node=np.minimum(children[0::2], children[1::2]),
            light=children[0::2],
            heavy=children[1::2],
            light_weight=child_weights[0::2],
            weight=child_weights[0::2] + child_weights[1::2],
        )
        levels.append(level)
        keys = np.concatenate([keys[joined:], level.weight * sources + level.node])
    return _Tree(root=int(leaves[0]), weight=total, leaves=leaves, levels=levels)


def _dtype_for(largest: int) -> type:
    """Python's integers take over where a number may pass 63 bits."""
    return np.int64 if largest < 1 << 63 else object
