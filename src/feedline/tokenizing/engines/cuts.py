"""Places where a text can be cut without changing its ids.

A cut comes right after a letter or digit, at a character where every supported tokenizer of the
kind starts a new token. The letters are those of the large scripts, which no version of Unicode and
no normalization treats as anything else.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from feedline.tokenizing.added_tokens import AddedToken

LETTER = (
    "[0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u012f\u03b1-\u03c9\u0410-\u044f\u05d0-\u05ea"
    "\u0627-\u063a\u0641-\u064a\u0905-\u0939\u0e01-\u0e2e\u3041-\u3096\u30a1-\u30fa"
    "\u4e00-\u9fa5\uac00-\ud7a3]"
)


@dataclass(frozen=True)
class Cuts:
    pattern: re.Pattern[str]  # what it matches is dropped
    drops_space: bool = False
    forbidding: re.Pattern[str] | None = None  # a text that holds a match is not cut

    def split(self, text: str, characters: int) -> list[str]:
        """Fragments whose ids, end to end, are the text's. Each but the last has `characters`."""
        if self.forbidding and self.forbidding.search(text):
            return [text]
        fragments = []
        start = 0
        while cut := self.pattern.search(text, start + characters):
            fragments.append(text[start : cut.start()])
            start = cut.end()
        fragments.append(text[start:])
        return fragments

    def sparing(self, tokens: Iterable[AddedToken]) -> "Cuts":
        """These cuts, but none in a text with an added token that a cut could disturb."""
        # A token may be matched after spaces have become marks, and with a mark put in front.
        spellings = [
            re.sub(r"\\ |▁", "[ ▁]", re.escape(token.content.lstrip(" ▁") or token.content))
            for token in tokens
            if self._may_disturb(token)
        ]
        return replace(self, forbidding=re.compile("|".join(spellings))) if spellings else self

    def _may_disturb(self, token: AddedToken) -> bool:
        content = token.content.replace("▁", " ")
        # The "a" stands for the text after the token, at which a cut in it may look.
        if token.single_word or self.pattern.search(content + "a"):
            return True
        # A cut at the token's edge would take from it the space that it strips or starts with.
        edge_can_be_cut = content[0].isalnum() or content[-1].isalnum() or content[0] == " "
        return edge_can_be_cut and not content.isspace() and (self.drops_space or token.rstrip)


# For the split patterns of byte-level BPE.
AFTER_WORDS = Cuts(re.compile(rf"(?<={LETTER})(?=[ \n,.\u3001\u3002\uff0c])"))
# For tokenizers that start a word at white space.
BEFORE_WHITE_SPACE = Cuts(re.compile(rf"(?:(?<={LETTER})|(?<=[,.\u3002]))(?=[ \n]{LETTER})"))
# For BPE in SentencePiece's style. If it puts a space in front of each text, ours must go.
BEFORE_SPACE = Cuts(re.compile(rf"(?<={LETTER})(?= {LETTER})"))
AT_SPACE = Cuts(re.compile(rf"(?<={LETTER}) (?={LETTER})"), drops_space=True)
