"""Unigram's best segmentation for many short ASCII words at once.

New words are most of a word cache's time, and the library spends that on the work around each call.
This is the same search in arrays: the same float64 sums in the same order, and on a tie the piece
that starts first. A word with any other character, or a very long one, is left to the library.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, offsets_of
from feedline.tokenizing.engines.trie import ROOT, Trie
from feedline.tokenizing.reference.with_tokenizers import JsonReference
from feedline.tokenizing.tokenizer_json.library import Probe
from feedline.tokenizing.tokenizer_json.spec import ids_in, steps_of
from feedline.tokenizing.tokenizer_json.special import HIDDEN_PREFIX

_MAX_WORD_BYTES = 64
_MARK = ord(" ")  # the word mark takes the place of the space, which no word holds
_UNKNOWN_PENALTY = 10.0  # below the lowest score, as in the library


def fits(reference: JsonReference) -> bool:
    model = reference.spec.model
    splitters = steps_of(reference.spec.pre_tokenizer)
    normalizers = {step["type"] for step in steps_of(reference.spec.normalizer)}
    kinds = [step["type"] for step in splitters]
    if not isinstance(model.vocab, list) or not isinstance(model.unk_id, int):
        return False
    unknown_piece, _ = model.vocab[model.unk_id]
    return (
        not model.byte_fallback
        and normalizers <= {"Precompiled", "Replace", "NFKC", "NFC"}
        and kinds in (["WhitespaceSplit", "Metaspace"], ["Metaspace"])
        and not splitters[-1]["replacement"].isascii()
        and reference.token_id(splitters[-1]["replacement"]) is not None
        and unknown_piece.startswith(HIDDEN_PREFIX)  # so no text spells it
    )


class UnigramSearch:
    def __init__(self, reference: JsonReference) -> None:
        model = reference.spec.model
        mark = steps_of(reference.spec.pre_tokenizer)[-1]["replacement"]
        assert isinstance(model.unk_id, int)
        self._unknown_id = model.unk_id
        visible = list(map(chr, range(33, 127)))
        # A character that is no piece by itself is the unknown token.
        pieces = dict.fromkeys(visible, self._unknown_id)
        for piece, piece_id in ids_in(model).items():
            text = piece.replace(mark, " ")
            if " " not in piece and text.isascii() and text:
                pieces[text] = piece_id
        self._trie = Trie(pieces)
        scores = np.array(reference.library.unigram_scores())
        scores[self._unknown_id] = scores.min() - _UNKNOWN_PENALTY
        self._scores = np.where(self._trie.ids >= 0, scores[self._trie.ids], -np.inf)  # by node

        self._is_usable = np.zeros(256, bool)
        self._is_usable[_MARK] = True
        normalized = Probe(reference.spec.normalizer).apply(visible)
        for character, normal in zip(visible, normalized, strict=True):
            self._is_usable[ord(character)] = normal == character

    def encode(self, words: Sequence[bytes]) -> tuple[Ragged, list[int]]:
        """The words' ids, and the numbers of the words that were left empty."""
        sizes = np.fromiter(map(len, words), np.int64, len(words)) + 1
        text = np.frombuffer(b" " + b" ".join(words) + b"\0", np.uint8).copy()
        bounds = offsets_of(sizes)
        is_foreign = np.logical_or.reduceat(~self._is_usable[text[:-1]], bounds[:-1])
        is_left = is_foreign | (sizes > _MAX_WORD_BYTES)
        starts = bounds[:-1][~is_left]
        ends = bounds[1:][~is_left]
        text[bounds] = 0  # a zero leads nowhere in the trie, so a walk stops at the next word
        last_nodes, last_starts = self._search(text, starts, ends)

        # Follow each word's best path back from its end.
        ends_piece = np.zeros(len(text), bool)
        while len(ends):
            ends_piece[ends] = True
            ends = last_starts[ends]
            goes_on = ends > starts
            starts = starts[goes_on]
            ends = ends[goes_on]
        places = np.flatnonzero(ends_piece)
        ids = self._trie.ids[last_nodes[places]]
        owners = bounds.searchsorted(places) - 1

        # Unknown characters that follow each other are one token.
        is_unknown = ids == self._unknown_id
        is_fused = np.zeros(len(ids), bool)
        is_fused[1:] = is_unknown[1:] & is_unknown[:-1] & (owners[1:] == owners[:-1])
        lengths = np.bincount(owners[~is_fused], minlength=len(words))
        return Ragged(ids[~is_fused], lengths), np.flatnonzero(is_left).tolist()

    def _search(
        self, text: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """For each place in `text`, the last piece of the best path to it: its node and start.

        Round n of the outer loop tries all pieces that start at character n of each word.
        """
        best_sums = np.full(len(text), -np.inf)
        last_nodes = np.zeros(len(text), np.int32)
        last_starts = np.zeros(len(text), np.int64)
        characters = np.full(len(starts), _MARK, np.uint8)
        sums = np.zeros(len(starts))
        while len(starts):
            nodes = self._trie.step(ROOT, characters)
            places = starts + 1
            piece_length = 1
            while len(nodes):
                totals = self._scores.take(nodes) + sums
                wins = np.flatnonzero(totals > best_sums.take(places))
                won_places = places.take(wins)
                best_sums[won_places] = totals.take(wins)
                last_nodes[won_places] = nodes.take(wins)
                last_starts[won_places] = won_places - piece_length
                nodes = self._trie.step(nodes, text.take(places))
                alive = np.flatnonzero(nodes)
                nodes = nodes.take(alive)
                places = places.take(alive) + 1
                sums = sums.take(alive)
                piece_length += 1
            goes_on = starts + 1 < ends
            starts = starts[goes_on] + 1
            ends = ends[goes_on]
            characters = text.take(starts)
            sums = best_sums.take(starts)
        return last_nodes, last_starts
