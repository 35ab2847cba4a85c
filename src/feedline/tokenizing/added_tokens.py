"""Tokens that are found in text before the model runs, and those that only a config file declares.

transformers adds to a tokenizer whatever its folder declares in `tokenizer_config.json`,
`special_tokens_map.json` or `added_tokens.json`. A model that was trained through transformers has
seen those tokens, so we add the same ones, in the same order.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from feedline.errors import FeedlineError

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order of transformers


class AddedToken(msgspec.Struct, frozen=True, kw_only=True):
    """An entry of `added_tokens` in a tokenizer.json."""

    id: int = 0
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it matches its own characters and no others, wherever they stand."""
        return not (self.single_word or self.lstrip or self.rstrip)


def declared_tokens(config: dict[str, Any], tokenizer_name: str) -> list[AddedToken]:
    """Each token that the configuration declares, once, in the order in which ids are given.

    The numbers in the files only set that order: transformers gives a new token the next free id.
    """
    try:
        numbered = msgspec.convert(
            config.get("added_tokens_decoder", {}), dict[int, dict[str, Any]], str_keys=True
        )
        named = [_as_token(value, special=True) for value in _named_special_tokens(config)]
        special_names = {token.content for token in named}
        # added_tokens.json has no flags: a token in it is special if the configuration names it.
        tokens = [
            _as_token(entry, "special" not in entry and str(entry.get("content")) in special_names)
            for _, entry in sorted(numbered.items())
        ]
        tokens += named
    except msgspec.ValidationError as error:
        raise FeedlineError(
            f"The configuration of the tokenizer {tokenizer_name} declares a token wrongly: {error}"
        ) from None
    first_of: dict[str, AddedToken] = {}
    for token in tokens:
        if token.content:
            first_of.setdefault(token.content, token)
    return list(first_of.values())


def as_config(tokens: Iterable[AddedToken]) -> dict[str, Any]:
    """The value of `added_tokens_decoder` that declares these tokens."""
    return {str(token.id): without_id(token) for token in tokens}


def without_id(token: AddedToken) -> dict[str, Any]:
    fields = msgspec.structs.asdict(token)
    del fields["id"]
    return fields


def _named_special_tokens(config: dict[str, Any]) -> list[Any]:
    usual_keys = [f"{role}_token" for role in _ROLES]
    other_keys = [key for key in config if key.endswith("_token") and key not in usual_keys]
    values = [config.get(key) for key in usual_keys + other_keys]
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        values += extra.values()
    if not isinstance(extra, list) or not extra:
        extra = config.get("additional_special_tokens")
    if isinstance(extra, list):
        values += extra
    # Other settings, such as `add_bos_token`, end in "_token" too.
    return [
        value
        for value in values
        if isinstance(value, str) or (isinstance(value, dict) and "content" in value)
    ]


def _as_token(value: str | dict[str, Any], special: bool) -> AddedToken:
    fields: dict[str, Any] = {"content": value} if isinstance(value, str) else dict(value)
    fields["special"] = special or fields.get("special", False)
    fields.setdefault("normalized", not fields["special"])
    return msgspec.convert(fields, AddedToken)
