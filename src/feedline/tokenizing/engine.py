"""An engine turns texts into the reference's ids. A fast one leaves it every text in doubt."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, AnyStr

import numpy as np

from feedline.arrays import Ragged
from feedline.tokenizing.reference import Reference

_BATCH_CHARACTERS = 1 << 18  # the reference needs about 100 bytes for each


class Engine:
    """The reference itself."""

    name = "reference"

    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def encode(self, texts: Sequence[str]) -> Ragged:
        batches = map(self.reference.encode, batches_of(texts, _BATCH_CHARACTERS))
        return Ragged.joined(list(map(Ragged.of, batches)))

    def _mend(self, result: Ragged, texts: Sequence[str], left_out: Sequence[int]) -> Ragged:
        """Fill in the rows that a fast engine left empty. `left_out` is in order."""
        extra = Engine.encode(self, [texts[number] for number in left_out])
        return result.extended(np.array(left_out, np.int64), extra)


def batches_of(texts: Sequence[AnyStr], characters: int) -> Iterator[Sequence[AnyStr]]:
    start = size = 0
    for number, length in enumerate(map(len, texts), 1):
        size += length + 8
        if size >= characters or number == len(texts):
            yield texts[start:number]
            start, size = number, 0


def token_finder(tokens: Sequence[dict[str, Any]]) -> Callable[[Sequence[str]], set[int]]:
    """A function that gives the numbers of the texts that spell any of these added tokens."""
    if not tokens:
        return lambda texts: set()
    contents = [token["content"] for token in tokens]
    search = re.compile("|".join(map(re.escape, contents))).search
    initials = {content[0] for content in contents}

    def find(texts: Sequence[str]) -> set[int]:
        # `in` runs at the speed of memory, and a pattern does not.
        near = {n for initial in initials for n, text in enumerate(texts) if initial in text}
        return {number for number in near if search(texts[number])}

    return find


def blanked(texts: Sequence[str], numbers: Sequence[int]) -> list[str]:
    kept = list(texts)
    for number in numbers:
        kept[number] = ""
    return kept


def steps_of(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer of a tokenizer.json, as a flat list."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    inner = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in inner for step in steps_of(part)]
