"""Control tokens, such as `<|im_end|>`, and finding where a text spells one."""

import itertools
import re
from collections.abc import Collection, Sequence

from feedline.errors import FeedlineError
from feedline.tokenizing.reference import Reference
from feedline.tokenizing.reference.with_sentencepiece import SentencePieceReference
from feedline.tokenizing.tokenizer_json.special import is_markup

_MAX_SHARED_CHARACTERS = 30  # that a pattern factors out, which bounds its depth


def check_can_match(reference: Reference, flag: str) -> None:
    if isinstance(reference, SentencePieceReference):
        raise FeedlineError(
            f"{flag} needs a tokenizer that finds control tokens in text, and {reference.name} is "
            "a SentencePiece model, which does not. Give the model's tokenizer.json, or its folder."
        )


def any_of(strings: Collection[str], depth: int = 0) -> str:
    """A pattern for the longest of the strings that stands at a place.

    What they share at their start is written once, so that a thousand cost little more than one.
    """
    if len(strings) <= 1 or depth == _MAX_SHARED_CHARACTERS:
        choices = list(map(re.escape, sorted(strings, key=len, reverse=True)))
    else:
        choices = [
            re.escape(first) + any_of([string[1:] for string in group], depth + 1)
            for first, group in itertools.groupby(sorted(strings), key=lambda string: string[:1])
            if first
        ]
        if "" in strings:
            choices.append("")
    if not choices:
        return "(?!)"
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


class ControlTokenFinder:
    """Finds the texts that spell a special token. All of a corpus passes through it."""

    def __init__(self, reference: Reference) -> None:
        self._groups: list[tuple[str, str, re.Pattern[str]]] = []
        tokens = [token.content for token in reference.special_tokens if is_markup(token.content)]
        for first, group in itertools.groupby(sorted(tokens), key=lambda token: token[0]):
            spellings = list(group)
            shared = set.intersection(*map(set, spellings))
            rarest = next((sign for sign in "｜|>]" if sign in shared), first)
            self._groups.append((rarest, first, re.compile(any_of(spellings))))

    def find(self, texts: Sequence[str]) -> list[int]:
        found: set[int] = set()
        for rarest, first, pattern in self._groups:
            # Looking for one character runs at the speed of memory, and a pattern does not.
            candidates = [text for text in texts if rarest in text and first in text]
            number = -1
            for text in filter(pattern.search, candidates):
                number = texts.index(text, number + 1)
                found.add(number)
        return sorted(found)
