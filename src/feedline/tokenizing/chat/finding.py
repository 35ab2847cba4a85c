"""Finding a chat template where transformers does, and the variables that it is given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from feedline import storage
from feedline.errors import FeedlineError, MissingFileError, printable
from feedline.storage import hub
from feedline.tokenizing.files import TokenizerFiles
from feedline.tokenizing.reference import Reference

# Of a model's named templates, transformers picks one of these two by itself.
DEFAULT = "default"
TOOL_USE = "tool_use"
FILE_NAMES = {DEFAULT: "chat_template.jinja", TOOL_USE: "additional_chat_templates/tool_use.jinja"}

MAX_TEMPLATE_BYTES = 1 << 20

_PROCESSOR_FILE = "chat_template.json"  # where older models with images keep theirs
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_RESERVED_VARIABLES = ("messages", "add_generation_prompt")


class TemplateSource(NamedTuple):
    name: str  # for messages
    text: str


class _Named(msgspec.Struct):
    name: str
    template: str


def find_templates(files: TokenizerFiles, path: str | None) -> dict[str, TemplateSource]:
    """The template for all conversations and, if there is one, that for those with tools.

    `path` names a file that replaces the tokenizer's. Otherwise the tokenizer's template files win
    over its configuration.
    """
    if path is not None:
        path = storage.as_path(path)
        if not storage.exists(path):
            raise MissingFileError(f"The chat template {path} does not exist. Name a Jinja file.")
        if path.endswith(".json"):
            return _with_default(_in_json_file(path), path)
        return {DEFAULT: TemplateSource(path, _read_text(path))}
    found = {
        kind: TemplateSource(f"{files.name} ({file})", _read_text(location))
        for kind, file in FILE_NAMES.items()
        if (location := _find_beside(files, file))
    }
    found = found or _in_config(files.config, files.name)
    if not found and (location := _find_beside(files, _PROCESSOR_FILE)):
        found = _in_json_file(location)
    return _with_default(found, f"The tokenizer {files.name}")


def token_variables(reference: Reference) -> dict[str, str]:
    """`bos_token`, `eos_token` and the other tokens that the configuration names."""
    config = reference.files.declarations
    variables = {}
    # A file without a configuration still shows these two.
    if len(reference.template.prefix) == 1:
        variables["bos_token"] = reference.token(reference.template.prefix[0])
    elif reference.known_bos_id is not None:
        variables["bos_token"] = reference.token(reference.known_bos_id)
    if reference.eos_id is not None:
        variables["eos_token"] = reference.token(reference.eos_id)
    for key, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(token, str):
            variables[key] = token
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(named := config.get(key), dict):
            variables |= {name: token for name, token in named.items() if isinstance(token, str)}
    return variables


def parse_options(options: Sequence[str]) -> dict[str, Any]:
    """The values of --chat-option. One that is not JSON, True, False or None is a string."""
    variables = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not (equals and key.isidentifier()):
            raise FeedlineError(
                f'--chat-option "{printable(option)}" is not KEY=VALUE, as enable_thinking=false.'
            )
        if key in _RESERVED_VARIABLES:
            raise FeedlineError(f"--chat-option cannot set {key}, which feedline sets itself.")
        try:
            variables[key] = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            variables[key] = _PYTHON_WORDS.get(text, text)
    return dict(sorted(variables.items()))


def _with_default(found: dict[str, TemplateSource], owner: str) -> dict[str, TemplateSource]:
    if DEFAULT not in found:
        raise FeedlineError(
            f"{owner} has no {'default ' if found else ''}chat template. Name the model's "
            "instruction-tuned version as the tokenizer, or give --chat-template FILE."
        )
    return found


def _find_beside(files: TokenizerFiles, file: str) -> str | None:
    if files.repository:
        return _fetch(files, file)
    if files.folder and storage.exists(path := storage.join(files.folder, file)):
        return path
    return None


def _fetch(files: TokenizerFiles, file: str) -> str | None:
    assert files.repository
    try:
        return hub.fetch(files.repository, file)
    except hub.HubUnreachableError as error:
        # transformers caches the named templates that exist, and keeps no record of the others.
        if file == FILE_NAMES[TOOL_USE] and error.status is None:
            return None
        raise FeedlineError(f"{error} Or give the template with --chat-template FILE.") from None


def _in_json_file(path: str) -> dict[str, TemplateSource]:
    try:
        config = msgspec.json.decode(storage.read_bytes(path).decode("utf-8-sig"), type=dict)
    except (ValueError, RecursionError) as error:
        raise FeedlineError(f"{path} is not a valid JSON object: {error}") from None
    return _in_config(config, path)


def _in_config(config: dict[str, Any], owner: str) -> dict[str, TemplateSource]:
    try:
        value = msgspec.convert(
            config.get("chat_template") or {}, str | list[_Named] | dict[str, str]
        )
    except msgspec.ValidationError as error:
        raise FeedlineError(f"The chat_template of {owner} cannot be read: {error}") from None
    if isinstance(value, str):
        value = {DEFAULT: value}
    elif isinstance(value, list):
        value = {entry.name: entry.template for entry in value}
    return {kind: TemplateSource(owner, value[kind]) for kind in FILE_NAMES if kind in value}


def _read_text(path: str) -> str:
    try:
        return storage.read_bytes(path, MAX_TEMPLATE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FeedlineError(f"The chat template {path} is not UTF-8. Save it as UTF-8.") from None
