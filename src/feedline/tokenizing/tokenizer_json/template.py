"""The ids that a tokenizer.json's post-processor puts around a single text."""

from typing import Annotated

import msgspec

from feedline.tokenizing.tokenizer_json.spec import Component, invalid_error, steps_of

_Ids = tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], ...]


def read_template(post_processor: Component | None, name: str) -> tuple[_Ids, _Ids]:
    """The ids before the text, and those after it."""
    prefix: _Ids = ()
    suffix: _Ids = ()
    try:
        for step in steps_of(post_processor):
            before, after = msgspec.convert(_ids_around(step), tuple[_Ids, _Ids])
            prefix = before + prefix
            suffix = suffix + after
    except (LookupError, TypeError, ValueError) as error:
        raise invalid_error(name, f"its post_processor cannot be read ({error})") from None
    return prefix, suffix


def _ids_around(step: Component) -> tuple[list[int], list[int]]:
    if "cls" in step:  # BERT's and RoBERTa's, which hold (token, id)
        return [step["cls"][1]], [step["sep"][1]]
    if step["type"] == "ByteLevel":  # it only changes offsets
        return [], []
    parts = step["single"]
    text_places = [place for place, part in enumerate(parts) if "Sequence" in part]
    if len(text_places) != 1:
        raise ValueError("the template must hold the text once")

    def ids_of(parts: list[Component]) -> list[int]:
        names = [part["SpecialToken"]["id"] for part in parts]
        return [id_ for name in names for id_ in step["special_tokens"][name]["ids"]]

    return ids_of(parts[: text_places[0]]), ids_of(parts[text_places[0] + 1 :])
