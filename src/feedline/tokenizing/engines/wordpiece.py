"""BERT's WordPiece for many ASCII words at once.

New words are most of a word cache's time, and the library spends that on the work around each call.
This does the same in arrays: split a word at punctuation into parts, and spell each part by taking
the longest piece again and again. A word with any other character is left to the library.
"""

import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, offsets_of
from feedline.tokenizing.engines.trie import ROOT, Trie
from feedline.tokenizing.reference.with_tokenizers import JsonReference
from feedline.tokenizing.tokenizer_json.library import Probe
from feedline.tokenizing.tokenizer_json.spec import ids_in, steps_of

_INSIDE = "\1"  # in the trie, it stands in front of the pieces that continue a part
_SPACE = 0
_ALPHANUMERIC = 1
_PUNCTUATION = 2
_FOREIGN = 3
_LONGEST_PART = 1000  # the search takes a round for each piece of the longest part


def fits(reference: JsonReference) -> bool:
    spec = reference.spec
    return (
        spec.model.type == "WordPiece"
        and spec.model.unk_token in ids_in(spec.model)
        and (spec.model.max_input_chars_per_word or 0) in range(1, _LONGEST_PART)
        and [step["type"] for step in steps_of(spec.pre_tokenizer)] == ["BertPreTokenizer"]
        and all(step["type"] != "Precompiled" for step in steps_of(spec.normalizer))
    )


class WordPieceSearch:
    def __init__(self, reference: JsonReference) -> None:
        model = reference.spec.model
        vocab = ids_in(model)
        prefix = model.continuing_subword_prefix or ""
        pieces = {}
        for piece, piece_id in vocab.items():
            if not piece.isascii():
                continue
            if piece.isalnum() or (len(piece) == 1 and piece in string.punctuation):
                pieces[piece] = piece_id
            if piece.startswith(prefix) and piece.removeprefix(prefix).isalnum():
                pieces[_INSIDE + piece.removeprefix(prefix)] = piece_id
        self._trie = Trie(pieces)
        self._inside = int(self._trie.step(ROOT, np.array([ord(_INSIDE)], np.uint8))[0])
        self._unknown_id = vocab[model.unk_token or ""]
        self._longest_part = model.max_input_chars_per_word or 0

        self._normalized = np.zeros(256, np.uint8)
        self._kinds = np.full(256, _FOREIGN, np.uint8)
        self._kinds[ord(" ")] = _SPACE
        visible = string.ascii_letters + string.digits + string.punctuation
        for character, normal in zip(
            visible, Probe(reference.spec.normalizer).apply(visible), strict=True
        ):
            if normal.lower() == character.lower():
                self._normalized[ord(character)] = ord(normal)
                self._kinds[ord(character)] = _ALPHANUMERIC if normal.isalnum() else _PUNCTUATION

    def encode(self, words: Sequence[bytes]) -> tuple[Ragged, list[int]]:
        """The words' ids, and the numbers of the words that were left empty."""
        raw = np.frombuffer(b" ".join(words) + b" ", np.uint8)
        sizes = np.fromiter(map(len, words), np.int64, len(words)) + 1
        bounds = offsets_of(sizes)
        kinds = self._kinds.take(raw)
        is_foreign = np.maximum.reduceat(kinds, bounds[:-1]) == _FOREIGN
        kinds[np.repeat(is_foreign, sizes)] = _SPACE

        joins_next = (kinds[:-1] == _ALPHANUMERIC) & (kinds[1:] == _ALPHANUMERIC)
        in_part = kinds != _SPACE
        starts = np.flatnonzero(in_part & ~np.append(False, joins_next))
        ends = np.flatnonzero(in_part & ~np.append(joins_next, False)) + 1
        ids = self._search(self._normalized.take(raw), starts, ends)

        starts_piece = ids >= 0
        lengths = np.add.reduceat(starts_piece, bounds[:-1], dtype=np.int64)
        return Ragged(ids[starts_piece], lengths), np.flatnonzero(is_foreign).tolist()

    def _search(
        self, text: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> NDArray[np.int32]:
        """For each place in `text`, the id of the piece that starts there, or -1."""
        ids = np.full(len(text), -1, np.int32)
        is_unknown = ends - starts > self._longest_part
        parts = np.flatnonzero(~is_unknown)
        places = starts[parts]
        root = ROOT
        while len(parts):
            found, piece_ends = self._longest_pieces(text, places, root)
            ids[places] = found
            is_unknown[parts[found < 0]] = True
            goes_on = np.flatnonzero((found >= 0) & (piece_ends < ends.take(parts)))
            parts = parts.take(goes_on)
            places = piece_ends.take(goes_on)
            root = self._inside
        for start, end in zip(starts[is_unknown].tolist(), ends[is_unknown].tolist(), strict=True):
            ids[start:end] = -1
            ids[start] = self._unknown_id
        return ids

    def _longest_pieces(
        self, text: NDArray[np.uint8], places: NDArray[np.int64], root: int
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The id of the longest piece at each place, or -1, and where that piece ends.

        No piece holds a space or mixes letters with punctuation, so a walk ends with its part.
        """
        best_ids = np.full(len(places), -1, np.int32)
        best_ends = places.copy()
        walks = np.arange(len(places))
        nodes = self._trie.step(root, text.take(places))
        cursors = places + 1
        while len(walks):
            piece_ids = self._trie.ids.take(nodes)
            hits = np.flatnonzero(piece_ids >= 0)
            winners = walks.take(hits)
            best_ids[winners] = piece_ids.take(hits)
            best_ends[winners] = cursors.take(hits)
            nodes = self._trie.step(nodes, text.take(cursors))
            alive = np.flatnonzero(nodes)
            walks = walks.take(alive)
            nodes = nodes.take(alive)
            cursors = cursors.take(alive) + 1
        return best_ids, best_ends
