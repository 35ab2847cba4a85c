"""The tokenizers that Megatron builds from bare vocabularies, as files that we can store."""

from collections.abc import Sequence
from typing import Any

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.tokenizing import patterns
from feedline.tokenizing.added_tokens import AddedToken
from feedline.tokenizing.files import TokenizerFiles
from feedline.tokenizing.reference.rank_files import is_bare_rank_list

TIKTOKEN_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": patterns.TEKKEN,
}
_BERT_SPECIAL_TOKENS = ["[UNK]", "[SEP]", "[CLS]", "[PAD]", "[MASK]"]
_TIKTOKEN_DEFAULTS = {
    "pattern": TIKTOKEN_PATTERNS["v2"],
    "default_vocab_size": 1 << 17,
    "default_num_special_tokens": 1000,
}
_TIKTOKEN_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")


def sentencepiece_files(path: str) -> TokenizerFiles:
    """Megatron reads no config file beside the model."""
    return TokenizerFiles(storage.absolute(path), storage.read_bytes(path), {})


def gpt2_files(vocab_path: str, merges_path: str) -> TokenizerFiles:
    try:
        vocab = msgspec.json.decode(storage.read_bytes(vocab_path), type=dict[str, int])
    except (ValueError, RecursionError) as error:
        raise FeedlineError(f"The vocabulary {vocab_path} cannot be read: {error}") from None
    merges = []
    for number, line in enumerate(_read_lines(merges_path), 1):
        if line.startswith("#version"):
            continue
        merges.append(line.split(" "))
        if len(merges[-1]) != 2:
            raise FeedlineError(f"{merges_path}, line {number:,}: a merge must be two tokens.")

    def byte_level(add_prefix_space: bool, trim_offsets: bool) -> dict[str, Any]:
        options = {"add_prefix_space": add_prefix_space, "trim_offsets": trim_offsets}
        return {"type": "ByteLevel", **options, "use_regex": True}

    return _as_files(
        vocab_path,
        added_tokens=_special_tokens(["<|endoftext|>"], vocab),
        normalizer=None,
        pre_tokenizer=byte_level(False, True),
        post_processor=byte_level(True, False),
        decoder=byte_level(True, True),
        model={
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "",
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": False,
            "vocab": _in_order_of_ids(vocab),
            "merges": merges,
        },
    )


def bert_files(vocab_path: str, lowercase: bool) -> TokenizerFiles:
    """Megatron gives the cased form T5's hundred sentinels."""
    vocab = {line.rstrip(): number for number, line in enumerate(_read_lines(vocab_path))}
    for token in ("[SEP]", "[CLS]"):
        if token not in vocab:
            raise FeedlineError(f"The vocabulary {vocab_path} cannot be read: it has no {token}.")
    special = [token for token in _BERT_SPECIAL_TOKENS if token in vocab]
    if not lowercase:
        special += [f"<extra_id_{number}>" for number in range(100)]
    return _as_files(
        vocab_path,
        added_tokens=_special_tokens(special, vocab),
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={
            "type": "BertProcessing",
            "sep": ["[SEP]", vocab["[SEP]"]],
            "cls": ["[CLS]", vocab["[CLS]"]],
        },
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        model={
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": _in_order_of_ids(vocab),
        },
    )


def tiktoken_files(
    path: str,
    *,
    pattern: str | None,
    vocab_size: int | None,
    special_count: int | None,
    special_tokens: Sequence[str] | None,
) -> TokenizerFiles:
    """TikTokenizer, as a tekken.json. What is None comes from the file, or is Megatron's default.

    Megatron reads only the `vocab` list of such a file. We take the whole file too.
    """
    content = storage.read_bytes(path)
    try:
        if is_bare_rank_list(content):
            tekken: dict[str, Any] = {"config": _TIKTOKEN_DEFAULTS, "vocab": msgspec.Raw(content)}
            special_tokens = special_tokens or _TIKTOKEN_SPECIAL_TOKENS
        else:
            tekken = dict[str, Any](msgspec.json.decode(content, type=dict[str, msgspec.Raw]))
            tekken["config"] = msgspec.json.decode(tekken["config"], type=dict[str, Any])
    except (KeyError, ValueError, RecursionError):
        raise FeedlineError(
            f"{path} is neither a tekken.json nor the list of its tokens, which TikTokenizer "
            "needs. Other tokenizers are read by --tokenizer-type HuggingFaceTokenizer."
        ) from None
    given = {
        "pattern": pattern and TIKTOKEN_PATTERNS[pattern],
        "default_vocab_size": vocab_size,
        "default_num_special_tokens": special_count,
    }
    tekken["config"] = tekken["config"] | {key: value for key, value in given.items() if value}
    if special_tokens:
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(special_tokens)
        ]
    return TokenizerFiles(storage.absolute(path), msgspec.json.encode(tekken), {})


def _read_lines(path: str) -> list[str]:
    try:
        text = storage.read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FeedlineError(f"The vocabulary {path} cannot be read: {error}") from None
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n") if text]


def _in_order_of_ids(vocab: dict[str, int]) -> dict[str, int]:
    return dict(sorted(vocab.items(), key=lambda entry: entry[1]))


def _special_tokens(contents: list[str], vocab: dict[str, int]) -> list[AddedToken]:
    new = [content for content in contents if content not in vocab]
    ids = vocab | {content: len(vocab) + place for place, content in enumerate(new)}
    tokens = [AddedToken(id=ids[content], content=content, special=True) for content in contents]
    return sorted(tokens, key=lambda token: token.id)


def _as_files(vocab_path: str, **components: Any) -> TokenizerFiles:
    """Byte for byte what tokenizers 0.23 writes, because the file is stored with the dataset."""
    spec = {"version": "1.0", "truncation": None, "padding": None, **components}
    return TokenizerFiles(storage.absolute(vocab_path), msgspec.json.encode(spec), {})
