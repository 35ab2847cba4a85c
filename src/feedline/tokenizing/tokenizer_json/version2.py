"""Version 2.0 of tokenizer.json, which tokenizers 1.x saves, rewritten as version 1.0.

It describes the same steps in other words. One form lets such a file load under either generation
of the library, with the engine and the digest of the file that it was made from.
"""

from typing import Any

import msgspec

from feedline.errors import FeedlineError
from feedline.tokenizing import patterns

_Json = dict[str, Any]
_SAME_IN_BOTH_SYNTAXES = (
    *(patterns.GPT2, patterns.LLAMA3, patterns.QWEN2, patterns.QWEN35),
    *(patterns.O200K, patterns.TEKKEN, *patterns.DEEPSEEK, " {2,}"),
)


class _File(msgspec.Struct):
    model: dict[str, msgspec.Raw]
    added_tokens: list[_Json] = []
    normalizer: _Json | None = None
    piece_normalizer: _Json | None = None
    pre_tokenizer: _Json | None = None
    post_processor: _Json | None = None
    decoder: _Json | None = None


class _NoEquivalentError(Exception):
    pass


def as_version1(content: bytes, name: str) -> bytes:
    file = msgspec.json.decode(content, type=_File)
    try:
        rewritten = {
            "version": "1.0",
            "added_tokens": [_added_token(token) for token in file.added_tokens],
            "normalizer": _with_plain_patterns(file.normalizer),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": _pre_tokenizers(file)},
            "post_processor": _post_processor(file.post_processor),
            "decoder": _decoder(_with_plain_patterns(file.decoder)),
            "model": file.model,
        }
    except _NoEquivalentError as part:
        raise FeedlineError(
            f"{name} was saved by tokenizers 1.x with {part}, which feedline does not read. Use "
            'the file that it was made from, or make it with "tokenizers<1".'
        ) from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a component is incomplete ({error})") from None
    return msgspec.json.encode(rewritten)


def _added_token(token: _Json) -> _Json:
    return token | {"special": token.get("special", False) or token.get("control", False)}


def _with_plain_patterns(value: Any) -> Any:
    """Version 1.0 writes a regular expression as a string, always in Oniguruma's dialect."""
    if isinstance(value, list):
        return [_with_plain_patterns(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("Regex"), dict):
        pattern = value["Regex"]["pattern"]
        if value["Regex"].get("syntax") == "oniguruma":
            return {"Regex": pattern}
        if patterns.respelled(pattern) in _SAME_IN_BOTH_SYNTAXES:
            return {"Regex": pattern}
        raise _NoEquivalentError('a pattern whose syntax is not "oniguruma"')
    return {key: _with_plain_patterns(item) for key, item in value.items()}


def _pre_tokenizers(file: _File) -> list[_Json]:
    """Version 2.0 moved ByteLevel into the model, and Metaspace into the "piece normalizer"."""
    steps = _flattened(_with_plain_patterns(file.pre_tokenizer))
    piece = file.piece_normalizer
    if piece and piece["type"] == "Metaspace":
        steps = _with_metaspace(piece, steps)
        piece = None
    if bytes(file.model.get("byte_level", b"")) == b"true":
        uses_regex = steps[-1:] == [_split({"Regex": patterns.GPT2}, "Isolated")]
        if uses_regex:
            steps.pop()
        adds_space = piece == {"type": "PrefixSpace"} and not steps
        if adds_space:
            piece = None
        byte_level = {"add_prefix_space": adds_space, "trim_offsets": True, "use_regex": uses_regex}
        steps.append({"type": "ByteLevel"} | byte_level)
    if piece:
        raise _NoEquivalentError(f"this use of the piece normalizer {piece['type']}")
    return steps


def _flattened(step: _Json | None) -> list[_Json]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for part in step["pretokenizers"] for inner in _flattened(part)]
    if step["type"] == "Split":
        return [_split(step["pattern"], "Isolated") | step]
    return [step]


def _split(pattern: _Json, behavior: str) -> _Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _with_metaspace(piece: _Json, steps: list[_Json]) -> list[_Json]:
    mark = piece["replacement"]
    splits = steps[:1] == [_split({"String": mark}, "MergedWithNext")]
    metaspace = {
        "type": "Metaspace",
        "replacement": mark,
        "prepend_scheme": piece["prepend"],
        "split": splits,
    }
    later_steps = steps[1:] if splits else steps
    if piece["whitespace_match"] == "only_space":
        return [metaspace, *later_steps]
    if splits and piece["prepend"] == "always":
        return [{"type": "WhitespaceSplit"}, metaspace, *later_steps]
    raise _NoEquivalentError("this use of the piece normalizer Metaspace")


def _post_processor(template: _Json | None) -> _Json | None:
    """Only the template for a single text is kept."""
    if template is None:
        return None
    single = []
    special_tokens = {}
    for number, part in enumerate(template["single"]):
        if "seq" in part:
            single.append({"Sequence": {"id": part["seq"]}})
        else:
            single.append({"SpecialToken": {"id": str(number)}})
            special_tokens[str(number)] = {"ids": part["ids"]}
    return {"type": "TemplateProcessing", "single": single, "special_tokens": special_tokens}


def _decoder(decoder: _Json | None) -> _Json | None:
    if decoder and decoder["type"] == "ByteLevel":
        return {"add_prefix_space": True, "trim_offsets": True} | decoder  # unused, but demanded
    return decoder
