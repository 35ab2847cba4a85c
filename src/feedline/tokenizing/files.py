"""Finding a tokenizer's files: on disk, on S3 or on the Hugging Face Hub."""

import codecs
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from feedline import storage
from feedline.errors import FeedlineError, MissingFileError, warn
from feedline.storage import hub
from feedline.storage.locating import locate
from feedline.threads import map_all

JSON_NAME = "tokenizer.json"
MODEL_NAME = "tokenizer.model"
TEKKEN_NAME = "tekken.json"
MAIN_NAMES = (JSON_NAME, MODEL_NAME, "spiece.model", TEKKEN_NAME, "qwen.tiktoken")  # best first

CONFIG_NAME = "tokenizer_config.json"
_ADDED_TOKENS_NAME = "added_tokens.json"
_MAP_NAME = "special_tokens_map.json"
_CONFIG_NAMES = (_MAP_NAME, CONFIG_NAME, _ADDED_TOKENS_NAME)

_KINDS = "a Hugging Face name, a folder, a tokenizer.json, a SentencePiece model or a rank file"


@dataclass(frozen=True)
class TokenizerFiles:
    """Content, not paths: one rank finds it, and all ranks then use the very same."""

    name: str
    content: bytes  # of the main file
    config: dict[str, Any]  # the config files beside it, merged
    # The same as transformers merges them, where that differs. It says which tokens are added.
    transformers_config: dict[str, Any] | None = None
    # Where further files of the model are: in a folder, or else in a repository of the Hub.
    folder: str | None = None
    repository: str | None = None

    @property
    def declarations(self) -> dict[str, Any]:
        return self.config if self.transformers_config is None else self.transformers_config

    @property
    def is_json(self) -> bool:
        return bool(re.match(rb"\s*{\s*[\"}]", self.content))

    @property
    def may_be_our_copy(self) -> bool:
        """Whether the configuration has no other keys than we write beside a tokenizer.json."""
        return self.config.keys() <= {"tokenizer_class", "bos_token", "eos_token", "pad_token"}

    def named_token(self, role: str) -> str | None:
        token = self.config.get(f"{role}_token")
        if isinstance(token, dict):
            token = token.get("content")
        return token if isinstance(token, str) else None


def find_tokenizer(name_or_path: storage.PathLike, base: str | None = None) -> TokenizerFiles:
    """`base` is the folder of the recipe that names it."""
    name = storage.as_path(name_or_path)
    try:
        location = locate(name, base, "The tokenizer")
    except MissingFileError as error:
        raise MissingFileError(f"{error} Name {_KINDS}.") from None
    if location.kind == "file":
        if os.path.basename(location.path) not in MAIN_NAMES:
            return _read(location.path, location.path, {})
        folder = storage.parent(location.path)
        return replace(_read(location.path, location.path, _configs_in(folder)), folder=folder)
    if location.kind == "folder":
        folder = location.path
        return replace(_read(folder, _main_file_in(folder), _configs_in(folder)), folder=folder)
    if name.endswith((".json", ".model", ".tiktoken")):
        raise MissingFileError(f"The tokenizer {name} does not exist. Name {_KINDS}.")
    return replace(_fetch_tokenizer(name), repository=name)


def _main_file_in(folder: str) -> str:
    for name in MAIN_NAMES:
        if storage.exists(path := storage.join(folder, name)):
            return path
    raise _no_main_file_error(folder)


def _no_main_file_error(place: str) -> FeedlineError:
    return FeedlineError(
        f"{place} has no {', '.join(MAIN_NAMES[:-1])} or {MAIN_NAMES[-1]}. transformers writes "
        "the first with: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
    )


def _configs_in(folder: str) -> dict[str, str]:
    paths = {name: storage.join(folder, name) for name in _CONFIG_NAMES}
    return {name: path for name, path in paths.items() if storage.exists(path)}


def _fetch_tokenizer(repository: str) -> TokenizerFiles:
    """A file counts as absent only if the Hub said so. Without it the tokens could be others."""
    unanswered: dict[str, hub.HubUnreachableError] = {}

    def fetch(file: str) -> str | None:
        try:
            return hub.fetch(repository, file)
        except hub.HubUnreachableError as error:
            if file not in (_MAP_NAME, _ADDED_TOKENS_NAME):
                raise
            unanswered[file] = error
            return None

    main = next(filter(None, map(fetch, MAIN_NAMES)), None)
    if main is None:
        raise _no_main_file_error(f'The model "{repository}"')
    paths = map_all(fetch, _CONFIG_NAMES, len(_CONFIG_NAMES))
    fetched = dict(zip(_CONFIG_NAMES, paths, strict=True))
    files = _read(repository, main, {name: path for name, path in fetched.items() if path})
    for name, error in sorted(unanswered.items()):
        _check_dispensable(files, name, error)
    return files


def _check_dispensable(files: TokenizerFiles, name: str, error: hub.HubUnreachableError) -> None:
    """Decide whether to go on without knowing if one of the two older config files exists.

    A cache that was filled for work without a network often has no record of them.
    """
    if "added_tokens_decoder" in files.config and files.named_token("eos"):
        return  # the config file has replaced both, and transformers reads neither
    if error.status not in (None, 404):
        raise error
    warn(
        f'The Hugging Face cache does not say whether "{files.name}" has {name}. If it does, '
        "the special tokens that it names are not used. To be sure, run once with access to the "
        "Hub."
    )


def _read(name: str, main_path: str, config_paths: dict[str, str]) -> TokenizerFiles:
    def read_config(file_name: str, shape: Any) -> dict[str, Any]:
        values = _read_json(config_paths[file_name], shape) if file_name in config_paths else {}
        return {key: value for key, value in values.items() if value is not None}

    config = read_config(CONFIG_NAME, dict[str, Any])
    special_map = read_config(_MAP_NAME, dict[str, Any])
    if "added_tokens_decoder" in config:  # transformers then reads neither of the older files
        theirs = config
    else:
        theirs = config | special_map
        if config.get("additional_special_tokens"):  # the one key for which the config file wins
            theirs["additional_special_tokens"] = config["additional_special_tokens"]
        if ids := read_config(_ADDED_TOKENS_NAME, dict[str, int]):
            theirs["added_tokens_decoder"] = {str(ids[token]): {"content": token} for token in ids}
    files = TokenizerFiles(name, _read_bytes(main_path), special_map | config, theirs)
    their_end = TokenizerFiles(name, b"", theirs).named_token("eos")
    if their_end not in (None, files.named_token("eos")):
        warn(
            f'The config files of {name} name two end tokens. feedline takes "'
            f'{files.named_token("eos")}" from {CONFIG_NAME}, and transformers "{their_end}" from '
            f"{_MAP_NAME}. Correct one of them."
        )
    return files


def _read_json(path: str, shape: Any) -> Any:
    try:
        return msgspec.json.decode(_read_bytes(path), type=shape)
    except (ValueError, RecursionError) as error:
        raise FeedlineError(f"{path} is not a valid JSON object: {error}") from None


def _read_bytes(path: str) -> bytes:
    return storage.read_bytes(path).removeprefix(codecs.BOM_UTF8)
