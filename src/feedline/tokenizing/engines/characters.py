"""Finding the texts with a character that gigatoken may split otherwise than the reference.

gigatoken knows a newer Unicode than `tokenizers` and `tiktoken`, which know version 16.0. To them a
letter added since is no letter. A sample check would never meet one, so each text is searched.
"""

import sys
import unicodedata
from collections.abc import Sequence

import numpy as np

from feedline.arrays import Ragged
from feedline.tokenizing.tokenizer_json.library import Probe

_UNSEEN = 0
_SETTLED = 1
_DOUBTFUL = 2
_REFERENCE_UNICODE = 16
# The long s is an "s" only to some case-blind patterns. The others have changed category.
_AMBIGUOUS = "ſ\u0295\U0001171e"


class CharacterFinder:
    """With `numerals`, a numeral outside ASCII is in doubt too."""

    def __init__(self, numerals: bool = False) -> None:
        self._numerals = numerals
        self._verdicts = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)

    def find(self, texts: Sequence[str]) -> set[int]:
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        chosen = [texts[number] for number in numbers]
        points = np.frombuffer("".join(chosen).encode("utf-32-le"), "<u4")
        beyond_ascii = points[points > 127]
        unseen = np.unique(beyond_ascii[self._verdicts[beyond_ascii] == _UNSEEN])
        if len(unseen):
            self._judge(list(map(chr, unseen.tolist())))
        if not (self._verdicts[beyond_ascii] == _DOUBTFUL).any():
            return set()
        lengths = np.fromiter(map(len, chosen), np.int64, len(chosen))
        rows = Ragged(points, lengths).rows_where(self._verdicts.take(points) == _DOUBTFUL)
        return {numbers[row] for row in rows}

    def _judge(self, characters: list[str]) -> None:
        for character, is_known in zip(characters, _known_to_reference(characters), strict=True):
            category = unicodedata.category(character)
            settled = is_known and category != "Cn" and character not in _AMBIGUOUS
            if self._numerals and category.startswith("N"):
                settled = False
            self._verdicts[ord(character)] = _SETTLED if settled else _DOUBTFUL


def _known_to_reference(characters: list[str]) -> list[bool]:
    """Python's own tables answer that, unless they are the newer ones."""
    if int(unicodedata.unidata_version.split(".")[0]) <= _REFERENCE_UNICODE:
        return [True] * len(characters)
    unassigned = {"Regex": r"\p{Cn}"}
    drop = {"type": "Split", "pattern": unassigned, "behavior": "Removed", "invert": False}
    return list(map(bool, Probe(pre_tokenizer=drop).apply(characters)))
