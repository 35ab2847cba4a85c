"""Rank files: BPE given as a list of byte strings, in which an earlier one is merged first.

tiktoken's format has a line for each token, in base64, with its rank. It holds neither the pattern
that splits text nor the special tokens; those are in the code of the file's maker. So we read such
a file only if we know it by its hash. Mistral's tekken.json holds all three.
"""

import binascii
import hashlib
import re
from dataclasses import dataclass
from typing import Annotated

import msgspec

from feedline.errors import FeedlineError
from feedline.tokenizing.files import MODEL_NAME, TEKKEN_NAME
from feedline.tokenizing.reference.known_encodings import KNOWN_ENCODINGS, EncodingRules

MAX_SPECIAL_TOKENS = 1 << 16

_RANK_LINE = re.compile(rb"\s*[A-Za-z0-9+/]+=* +\d+\s")
_BARE_RANK_LIST = re.compile(rb'\s*\[\s*{[^}]*"(rank|token_bytes)"')
# Those of a tekken.json that lists none, which is allowed up to its version 7.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""


@dataclass(frozen=True)
class Encoding:
    ids: dict[bytes, int]  # of the ordinary tokens; a lower id is merged first
    rules: EncodingRules
    file_name: str  # under which it is saved


class TekkenToken(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class TekkenSpecialToken(msgspec.Struct):
    rank: int
    token_str: str


class TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_SPECIAL_TOKENS)]
    version: str = ""


class Tekken(msgspec.Struct):
    config: TekkenConfig
    vocab: list[TekkenToken]
    special_tokens: list[TekkenSpecialToken] | None = None


class _TopLevel(msgspec.Struct):
    """Enough of a JSON file to tell tekken from a tokenizer.json, without reading the values."""

    vocab: msgspec.Raw = msgspec.Raw()
    config: msgspec.Raw = msgspec.Raw()


def read_encoding(content: bytes, name: str) -> Encoding | None:
    """None if the content is no rank file."""
    if _RANK_LINE.match(content):
        return _read_tiktoken(content, name)
    if is_bare_rank_list(content):
        raise FeedlineError(
            f"{name} is a tekken vocabulary in Megatron's form, which holds neither the split "
            "pattern nor the special tokens. Use the model's tekken.json or tokenizer.json, or "
            "`feedline megatron-preprocess --tokenizer-type TikTokenizer`."
        )
    try:
        top = msgspec.json.decode(content, type=_TopLevel)
    except (ValueError, RecursionError):
        return None
    return _read_tekken(content, name) if top.vocab and top.config else None


def is_bare_rank_list(content: bytes) -> bool:
    return bool(_BARE_RANK_LIST.match(content[:1000]))


def _read_tiktoken(content: bytes, name: str) -> Encoding:
    with_unix_lines = content.replace(b"\r\n", b"\n").strip() + b"\n"
    file_hash = hashlib.sha256(with_unix_lines).hexdigest()
    if file_hash not in KNOWN_ENCODINGS:
        known = ", ".join(rules.name for rules in KNOWN_ENCODINGS.values())
        raise FeedlineError(
            f"{name} is a rank file of tiktoken, which holds neither the split pattern nor the "
            f"special tokens, and it is none of those that feedline knows ({known}). Use the "
            "model's tokenizer.json. transformers writes one with: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
        )
    words = content.split()
    tokens = map(binascii.a2b_base64, words[0::2])
    ids = dict(zip(tokens, map(int, words[1::2]), strict=True))
    return Encoding(ids, KNOWN_ENCODINGS[file_hash], MODEL_NAME)


def _read_tekken(content: bytes, name: str) -> Encoding:
    """The special tokens take the first ids, and the vocabulary is cut to the size in the file."""
    try:
        tekken = msgspec.json.decode(content, type=Tekken)
        special_tokens = _tekken_special_tokens(tekken)
        ids = _tekken_ids(tekken)
    except (ValueError, RecursionError) as error:
        raise FeedlineError(
            f"{name} is not a valid tekken file: {error}. Use the model's own tekken.json or "
            "tokenizer.json."
        ) from None
    rules = EncodingRules(
        name="tekken",
        pattern=tekken.config.pattern,
        special_tokens=special_tokens,
        bos="<s>",
        eos="</s>",
        pad="<pad>",
    )
    return Encoding(ids, rules, TEKKEN_NAME)


def _tekken_special_tokens(tekken: Tekken) -> dict[str, int]:
    count = tekken.config.default_num_special_tokens
    if tekken.special_tokens is not None:
        ranks = {token.token_str: token.rank for token in tekken.special_tokens}
    elif tekken.config.version in _EARLY_VERSIONS:
        ranks = {token: rank for rank, token in enumerate(_EARLY_SPECIAL_TOKENS.split())}
    else:
        raise ValueError("it lists no special_tokens")
    ranks |= {f"<SPECIAL_{rank}>": rank for rank in range(len(ranks), count)}
    if sorted(ranks.values()) != list(range(count)) or "" in ranks:
        raise ValueError(f"its special tokens must be distinct, and fill the first {count:,} ids")
    return ranks


def _tekken_ids(tekken: Tekken) -> dict[bytes, int]:
    first_id = tekken.config.default_num_special_tokens
    count = tekken.config.default_vocab_size - first_id
    if not 256 <= count <= len(tekken.vocab):
        raise ValueError(
            f"a vocabulary of {count + first_id:,} with {first_id:,} special tokens needs "
            f"{max(count, 256):,} others, and it lists {min(count, len(tekken.vocab)):,}"
        )
    ids = {token.token_bytes: first_id + token.rank for token in tekken.vocab[:count]}
    if list(ids.values()) != list(range(first_id, first_id + count)) or b"" in ids:
        raise ValueError("its tokens must be distinct, with ranks that count from 0")
    if any(bytes([byte]) not in ids for byte in range(256)):
        raise ValueError("each of the 256 bytes must be a token")
    return ids
