"""The libraries whose ids are the truth: `tokenizers`, `sentencepiece` and `tiktoken`."""

import os

from feedline.tokenizing.files import TokenizerFiles, find_tokenizer
from feedline.tokenizing.reference import rank_files
from feedline.tokenizing.reference.interface import Reference, Template
from feedline.tokenizing.reference.with_sentencepiece import SentencePieceReference
from feedline.tokenizing.reference.with_tiktoken import TiktokenReference
from feedline.tokenizing.reference.with_tokenizers import JsonReference

__all__ = ["Reference", "Template", "load_tokenizer", "open_reference"]


def open_reference(
    files: TokenizerFiles, match_special: bool = False, end_token: str | None = None
) -> Reference:
    """The file's content tells its format.

    Text that spells a special token stays text, unless `match_special`. In a tokenizer.json,
    `end_token` counts as special too.
    """
    if encoding := rank_files.read_encoding(files.content, files.name):
        return TiktokenReference(files, encoding, match_special)
    if files.is_json:
        return JsonReference(files, match_special, end_token)
    return SentencePieceReference(files, match_special)


def load_tokenizer(name_or_path: str | os.PathLike[str], base: str | None = None) -> Reference:
    """`base` is the folder of the recipe that names it."""
    return open_reference(find_tokenizer(name_or_path, base))
