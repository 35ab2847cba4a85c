"""Keeping text that spells a special token as text.

The library's own switch only stops the search for added tokens. T5's `</s>` is a piece of the
model's vocabulary as well, and would still be found there. So such tokens are renamed to what no
text holds. One that is not markup, such as a line feed or a word, stays: ordinary text may need it.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from feedline.tokenizing.patterns import unspellable_tokens
from feedline.tokenizing.tokenizer_json.spec import Model, Spec, ids_in, steps_of

HIDDEN_PREFIX = "\0\U0010ffff "

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_SIGN = re.compile(r"[^\w\s▁]|_")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")  # a model falls back on these, and finds them by name


def hide_special(spec: Spec, also: Iterable[str]) -> Spec:
    """A copy of the spec. The tokens in `also` count as special, added or not."""
    special = {*also, *(token.content for token in spec.added_tokens if token.special)}
    new_names = {
        token: f"{HIDDEN_PREFIX}{number}"
        for number, token in enumerate(sorted(filter(is_markup, special)))
    }
    # They keep their places, because the library numbers added tokens in order.
    added = []
    for token in spec.added_tokens:
        if token.content in new_names:
            token = replace(token, content=new_names[token.content], special=True, normalized=False)
        added.append(token)
    return replace(spec, added_tokens=added, model=_renamed(spec.model, new_names))


def hide_unspellable(spec: Spec) -> Spec:
    """For byte-level BPE: a copy that never gives a token outside the bytes' alphabet.

    tokenizers 0.2x never gives a token such as a plain " ", but 1.x takes it for the byte.
    """
    if not any(step["type"] == "ByteLevel" for step in steps_of(spec.pre_tokenizer)):
        return spec
    added = {token.content for token in spec.added_tokens}
    tokens = [token for token in unspellable_tokens(ids_in(spec.model)) if token not in added]
    new_names = {token: f"{HIDDEN_PREFIX}-{number}" for number, token in enumerate(tokens)}
    return replace(spec, model=_renamed(spec.model, new_names))


def _renamed(model: Model, new_names: dict[str, str]) -> Model:
    if isinstance(model.vocab, list):
        pieces = [(new_names.get(piece, piece), score) for piece, score in model.vocab]
        return replace(model, vocab=pieces)
    in_model = new_names.keys() & ids_in(model).keys()
    if not in_model:
        return model
    vocab = model.vocab.copy()
    for token in in_model:
        vocab[new_names[token]] = vocab.pop(token)
    merges = model.merges
    if model.pairs:
        forbidden = _merges_that_build(in_model, model.continuing_subword_prefix or "")
        merges = [
            pair for pair in model.pairs if in_model.isdisjoint(pair) and pair not in forbidden
        ]
    unknown = model.unk_token and new_names.get(model.unk_token, model.unk_token)
    return replace(model, vocab=vocab, merges=merges, unk_token=unknown)


def _merges_that_build(tokens: Iterable[str], subword_prefix: str) -> set[tuple[str, str]]:
    return {
        (token[:cut], subword_prefix + token[cut:])
        for token in tokens
        for cut in range(len(token) + 1)
    }


def is_markup(token: str) -> bool:
    """In brackets, as `</s>`, or of both letters and signs, as mBART's `en_XX`."""
    if _BYTE.fullmatch(token):
        return False
    has_letters_and_signs = _SIGN.search(token) and any(map(str.isalnum, token))
    return bool(has_letters_and_signs or _BRACKETED.fullmatch(token))
