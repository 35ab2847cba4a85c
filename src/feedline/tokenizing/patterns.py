"""How byte-level BPE sees text: the patterns that split it, and the alphabet that spells bytes."""

import codecs
import re
from collections.abc import Collection

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
QWEN2 = LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
O200K = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)
TEKKEN = O200K.replace(f"{_CONTRACTION}?", "").replace(r"\p{N}{1,3}", r"\p{N}")
# DeepSeek V3 splits three times: at digits, at Chinese and Japanese, and then within each part.
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# In tiktoken's dialect only. To `tokenizers`, `$` is the end of a line and `{1,3}+` repeats.
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s+"
)

# Other ways to write a part of these patterns, and our way. Each pair matches the same text.
_RESPELLINGS = (
    ("\r", r"\r"),
    ("\n", r"\n"),
    ("'(?i:[sdmt]|ll|ve|re)", _CONTRACTION),
    ("(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", _CONTRACTION),  # no long s
    ("'(?:[sdmt]|ll|ve|re)", "'s|'t|'re|'ve|'m|'ll|'d"),
    (r"[\p{L}]+", r"\p{L}+"),
    (r"[\p{N}]+", r"\p{N}+"),
    (r"]?+\p{L}", r"]?\p{L}"),
    (r"\p{L}++", r"\p{L}+"),
    (r"\p{N}++", r"\p{N}+"),
    (r"\p{N}]++", r"\p{N}]+"),
    (r"[\r\n]*+", r"[\r\n]*"),
    (r"\s*[\r\n]|", r"\s*[\r\n]+|"),
)


def respelled(pattern: str) -> str:
    """The pattern as this module writes it, so that `==` tells whether it is one of ours."""
    for theirs, ours in _RESPELLINGS:
        pattern = pattern.replace(theirs, ours)
    return pattern


def _byte_alphabet() -> str:
    """GPT-2's: a visible Latin-1 character stands for itself, and the others count from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in visible else next(stand_ins)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()
_OUTSIDE_ALPHABET = re.compile(f"[^{re.escape(BYTE_ALPHABET)}]")


def spell_bytes(token: bytes) -> str:
    """A token as a tokenizer.json writes it: b" the" is "Ġthe"."""
    return codecs.charmap_decode(token, "strict", BYTE_ALPHABET)[0]


def unspellable_tokens(vocab: Collection[str]) -> list[str]:
    """The tokens that no bytes spell, and that byte-level BPE therefore never gives."""
    if not _OUTSIDE_ALPHABET.search("".join(vocab)):
        return []
    return list(filter(_OUTSIDE_ALPHABET.search, vocab))
