"""Making tokenizers 1.x treat a few hundred rare characters as 0.23 does.

The generations carry different Unicode tables. 0.23 normalizes by Unicode 9 and knows less
punctuation and fewer digits. Its ids are the ones that transformers gives, and that our datasets
hold, so they are the right ones. A text with one of these characters is encoded by a variant of the
tokenizer in which the affected steps are spelled out with 0.23's tables.

The ranges come from running both libraries on every code point, as benchmarks/exactness.py does.
"""

import re

from msgspec.structs import replace

from feedline.tokenizing.tokenizer_json.spec import Component, Spec, steps_of

# 1.x reorders, composes or decomposes these, and 0.23 leaves them alone.
_NEWLY_NORMALIZED = """
    7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1ADD 1AE0-1AEB 1DF6-1DFA 32FF A7F1-A7F4 A82C
    AB69 105C9 105D2 105DA 105E4 10781-10785 10787-107B0 107B2-107BA 10D24-10D27 10D69-10D6D
    10EAB-10EAC 10EFA-10EFB 10EFD-10EFF 10F46-10F50 10F82-10F85 11070 1133B 11382-11385 1138B 1138E
    11390-11391 113C2 113C5 113C7-113C8 113CE-113D0 1145E 11839-1183A 11935 11938 1193D-1193E 11943
    119E0 11A34 11A47 11A99 11D42 11D44-11D45 11D97 11F41-11F42 1611E 16121-16128 1612F 16D63
    16D67-16D6A 16FF0-16FF1 1CCD6-1CCF9 1E030-1E06D 1E08F 1E130-1E136 1E2AE 1E2EC-1E2EF 1E4EC-1E4EF
    1E5EE-1E5EF 1E6E3 1E6E6 1E6EE-1E6EF 1E6F5 1F16C 1FBF0-1FBF9
"""
_PUNCTUATION_IN_NEW_ONLY = """
    61D 9FD A76 C77 C84 1B4E-1B4F 1B7D-1B7F 2E43-2E4F 2E52-2E5D 10D6E 10EAD 10F55-10F59 10F86-10F89
    113D4-113D5 113D7-113D8 1144B-1144F 1145A-1145B 1145D 11660-1166C 116B9 1183B 11944-11946 119E2
    11A3F-11A46 11A9A-11A9C 11A9E-11AA2 11B00-11B09 11BE1 11C41-11C45 11C70-11C71 11EF7-11EF8
    11F43-11F4F 11FFF 12FF1-12FF2 16D6D-16D6F 16E97-16E9A 16FE2 1E5FF 1E95E-1E95F
"""
_PUNCTUATION_IN_OLD_ONLY = "166D 111C9"
_DIGITS_IN_NEW_ONLY = "1246F 12475-1247F 12550-12686"
_DIGITS_UNKNOWN_TO_PATTERNS = "11DE0-11DE9 16FF4-16FF6"  # to `\p{N}`, which knows Unicode 16

_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_OPEN = "\U0010fffe"  # two noncharacters, which every normalization leaves alone
_CLOSE = "\U0010ffff"


def disputed_characters(spec: Spec) -> re.Pattern[str] | None:
    """Finds the characters on which the generations disagree in this tokenizer, if any."""
    kinds = {step["type"] for step in steps_of(spec.normalizer) + steps_of(spec.pre_tokenizer)}
    tables = []
    if kinds.intersection(_UNICODE_FORMS):
        tables.append(_NEWLY_NORMALIZED)
    if kinds & {"BertPreTokenizer", "Punctuation"}:
        tables += [_PUNCTUATION_IN_NEW_ONLY, _PUNCTUATION_IN_OLD_ONLY]
    if "Digits" in kinds:
        tables.append(_DIGITS_IN_NEW_ONLY)
    return re.compile(f"[{_as_class(' '.join(tables))}]") if tables else None


def with_old_tables(spec: Spec) -> Spec:
    normalizers = [new for step in steps_of(spec.normalizer) for new in _normalizers_for(step)]
    splitters = [new for step in steps_of(spec.pre_tokenizer) for new in _splitters_for(step)]
    return replace(
        spec,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer={"type": "Sequence", "pretokenizers": splitters},
    )


def _normalizers_for(step: Component) -> list[Component]:
    """Hide each character from a Unicode normalization behind its number, then bring it back."""
    if step["type"] not in _UNICODE_FORMS:
        return [step]
    points = [point for span in _ranges(_NEWLY_NORMALIZED) for point in span]
    # `_OPEN` is hidden first and restored last, so that no text can pass for a hidden character.
    masks = [(chr(point), f"{_OPEN}{point}{_CLOSE}") for point in (ord(_OPEN), *points)]
    hide = [_replacement(character, mask) for character, mask in masks]
    restore = [_replacement(mask, character) for character, mask in reversed(masks)]
    return [*hide, step, *restore]


def _replacement(old: str, new: str) -> Component:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _splitters_for(step: Component) -> list[Component]:
    new_only = _as_class(_PUNCTUATION_IN_NEW_ONLY)
    old_only = _as_class(_PUNCTUATION_IN_OLD_ONLY)
    punctuation = rf"(?![{new_only}])[\p{{P}}$+<=>^`|~{old_only}]"
    if step["type"] == "BertPreTokenizer":
        return [{"type": "WhitespaceSplit"}, _split_at(punctuation, "Isolated")]
    if step["type"] == "Punctuation":
        return [_split_at(punctuation, step.get("behavior", "Isolated"))]
    if step["type"] == "Digits":
        behavior = "Isolated" if step["individual_digits"] else "Contiguous"
        return [_split_at(rf"[\p{{N}}{_as_class(_DIGITS_UNKNOWN_TO_PATTERNS)}]", behavior)]
    return [step]


def _split_at(pattern: str, behavior: str) -> Component:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _ranges(table: str) -> list[range]:
    bounds = [[int(number, 16) for number in entry.split("-")] for entry in table.split()]
    return [range(numbers[0], numbers[-1] + 1) for numbers in bounds]


def _as_class(table: str) -> str:
    """The inside of a regular expression's character class."""
    return "".join(f"{chr(span[0])}-{chr(span[-1])}" for span in _ranges(table))
