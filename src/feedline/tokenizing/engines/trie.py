"""A trie of ASCII pieces in one array, so that many words can walk it at once."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

DEAD = 0  # the node that a walk reaches when no piece goes on with its character
ROOT = 1
_CHARACTERS = 128


class Trie:
    def __init__(self, ids_of_pieces: Mapping[str, int]) -> None:
        nodes = {"": ROOT}
        for piece in ids_of_pieces:
            start = piece
            while start not in nodes:
                nodes[start] = len(nodes) + 1
                start = start[:-1]
        del nodes[""]
        parents = np.array([nodes.get(start[:-1], ROOT) for start in nodes], np.int64)
        characters = np.array([ord(start[-1]) for start in nodes], np.int64)
        self._children = np.full((len(nodes) + 2) * _CHARACTERS, DEAD, np.int32)
        self._children[parents * _CHARACTERS + characters] = list(nodes.values())
        # For each node, the id of the piece that ends there, or -1.
        self.ids = np.full(len(nodes) + 2, -1, np.int32)
        self.ids[[nodes[piece] for piece in ids_of_pieces]] = list(ids_of_pieces.values())

    def step(
        self, nodes: NDArray[np.int32] | int, characters: NDArray[np.uint8]
    ) -> NDArray[np.int32]:
        return self._children.take(np.int32(_CHARACTERS) * nodes + characters)
