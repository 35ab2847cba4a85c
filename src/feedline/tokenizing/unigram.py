"""Unigram's best segmentation for many short ASCII words at once.

New words are most of a word cache's time, and the library spends that on the work around each call.
This is the same search in arrays: the same float64 sums in the same order, and on a tie the piece
that starts first. A word with any other character, or a very long one, is left to the library.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, offsets_of
from feedline.tokenizing.engine import steps_of
from feedline.tokenizing.reference import JsonReference

_MAX_WORD_BYTES = 64
_SYMBOLS = 128
_MARK = 32  # the word mark takes the place of the space, which no word holds
_DEAD, _ROOT = 0, 1


def fits(reference: JsonReference) -> bool:
    model, cutters = reference.spec["model"], steps_of(reference.spec["pre_tokenizer"])
    normalizers = {step["type"] for step in steps_of(reference.spec["normalizer"])}
    return (
        model["type"] == "Unigram"
        and not model["byte_fallback"]
        and normalizers <= {"Precompiled", "Replace", "NFKC", "NFC"}
        and [step["type"] for step in cutters] in (["WhitespaceSplit", "Metaspace"], ["Metaspace"])
        and not cutters[-1]["replacement"].isascii()
        and reference.token_id(cutters[-1]["replacement"]) is not None
        and model["unk_id"] is not None
        and model["vocab"][model["unk_id"]][0].startswith("\0")  # hidden, so no text spells it
    )


class Lattice:
    def __init__(self, reference: JsonReference) -> None:
        mark = steps_of(reference.spec["pre_tokenizer"])[-1]["replacement"]
        vocab, self._unknown = reference.spec["model"]["vocab"], reference.spec["model"]["unk_id"]
        nodes, ids = {"": _ROOT}, {}
        for id_, (piece, _) in enumerate(vocab):
            if " " not in piece and (text := piece.replace(mark, " ")).isascii() and text:
                for end in range(1, len(text) + 1):
                    nodes.setdefault(text[:end], len(nodes) + 1)
                ids[nodes[text]] = id_
        self._next = np.full((len(nodes) + 1) * _SYMBOLS, _DEAD, np.int32)
        edges = [nodes[text[:-1]] * _SYMBOLS + ord(text[-1]) for text in list(nodes)[1:]]
        self._next[edges] = list(nodes.values())[1:]
        self._ids = np.zeros(len(nodes) + 1, np.int32)
        self._ids[list(ids)] = list(ids.values())
        self._scores = np.full(len(nodes) + 1, -np.inf)
        self._scores[list(ids)] = [vocab[id_][1] for id_ in ids.values()]
        self._add_unknown(min(score for _, score in vocab) - 10.0)
        normalizer = reference.library.normalizer
        self._usable = np.zeros(256, bool)
        for code in range(33, 127):
            self._usable[code] = not normalizer or normalizer.normalize_str(chr(code)) == chr(code)

    def _add_unknown(self, score: float) -> None:
        """A character that is no piece by itself is the unknown token, with the library's score."""
        self._ids = np.append(self._ids, np.int32(self._unknown))
        self._scores = np.append(self._scores, score)
        self._next = np.append(self._next, np.full(_SYMBOLS, _DEAD, np.int32))
        first = self._next[_ROOT * _SYMBOLS :][:_SYMBOLS]
        first[_MARK:][first[_MARK:] == _DEAD] = len(self._ids) - 1
        lacking = first[_MARK:][np.isinf(self._scores[first[_MARK:]])]
        self._ids[lacking], self._scores[lacking] = self._unknown, score

    def encode(self, words: Sequence[bytes]) -> tuple[Ragged, list[int]]:
        """The words' ids, and the numbers of the words that were left empty."""
        sizes = np.fromiter(map(len, words), np.int64, len(words)) + 1
        text = np.frombuffer(b" " + b" ".join(words) + b"\0", np.uint8).copy()
        bounds = offsets_of(sizes)
        foreign = ~self._usable[text[:-1]] & (text[:-1] != _MARK)
        left = np.logical_or.reduceat(foreign, bounds[:-1]) | (sizes > _MAX_WORD_BYTES)
        starts, ends = bounds[:-1][~left], bounds[1:][~left]
        # A zero leads nowhere in the trie, so a walk stops at the next word's mark.
        text[bounds] = 0
        nodes, begins = self._search(text, starts, ends)
        chosen = np.zeros(len(text), bool)
        while len(ends):
            chosen[ends] = True
            ends = begins[ends]
            starts, ends = starts[ends > starts], ends[ends > starts]
        places = np.flatnonzero(chosen)
        ids, owners = self._ids[nodes[places]], bounds.searchsorted(places) - 1
        fused = np.zeros(len(ids), bool)  # unknown characters in a row are one token
        fused[1:] = (ids[1:] == self._unknown) & (ids[:-1] == ids[1:]) & (owners[1:] == owners[:-1])
        lengths = np.bincount(owners[~fused], minlength=len(words))
        return Ragged(ids[~fused], lengths), np.flatnonzero(left).tolist()

    def _search(
        self, text: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """For each place in `text`, the last piece of the best path to it, and its start."""
        best = np.full(len(text), -np.inf)
        nodes, begins = np.zeros(len(text), np.int32), np.zeros(len(text), np.int64)
        symbols, sums = np.full(len(starts), _MARK, np.uint8), np.zeros(len(starts))
        while len(starts):
            node, place, depth = self._next[_ROOT * _SYMBOLS :].take(symbols), starts + 1, 1
            while len(node):
                total = self._scores.take(node) + sums
                wins = np.flatnonzero(total > best.take(place))
                won = place.take(wins)
                best[won], nodes[won], begins[won] = total.take(wins), node.take(wins), won - depth
                node = self._next.take(node * _SYMBOLS + text.take(place))
                alive = np.flatnonzero(node)
                node, place, sums = node.take(alive), place.take(alive) + 1, sums.take(alive)
                depth += 1
            more = starts + 1 < ends
            starts, ends = starts[more] + 1, ends[more]
            symbols, sums = text.take(starts), best.take(starts)
        return nodes, begins
