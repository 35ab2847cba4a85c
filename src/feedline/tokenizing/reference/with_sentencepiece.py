"""A SentencePiece model, run by `sentencepiece`."""

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from feedline.arrays import Ragged
from feedline.errors import FeedlineError
from feedline.tokenizing.added_tokens import AddedToken, declared_tokens
from feedline.tokenizing.files import MODEL_NAME, TokenizerFiles
from feedline.tokenizing.reference.interface import Reference

# The protobuf message `normalizer_spec { add_dummy_prefix: false }`. Appended to a model, it
# overrides that field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceReference(Reference):
    """It has a template only where a tokenizer_config.json beside it asks for one."""

    library_name = "sentencepiece"

    def __init__(
        self, files: TokenizerFiles, match_special: bool = False, read_declared_tokens: bool = True
    ) -> None:
        super().__init__(files)
        self._processor = _load(files.content, files.name)
        self._piece_count = int(self._processor.get_piece_size())
        self.declared_tokens = self._new_tokens() if read_declared_tokens else []
        self._declared = {token.content: token for token in self.declared_tokens}
        self.vocab_size = self._piece_count + len(self.declared_tokens)
        self.eos_id = self._id_of_role("eos")
        self.unk_id = int(self._processor.unk_id())
        self.pad_id = self._id_of_role("pad")
        self.template = self._template_from_config(self._id_of_role("bos"))
        roles = {files.named_token(role) for role in ("bos", "eos", "pad")}
        self.special_tokens = []  # `sentencepiece` cannot be asked to find its control pieces
        self.matched_tokens = [
            token
            for token in self.declared_tokens
            if match_special or not (token.special or token.content in roles)
        ]

    def encode_flat(self, texts: Sequence[str]) -> Ragged:
        encode = self._encode_around_tokens if self.matched_tokens else self._processor.encode
        return Ragged.of([encode(text) for text in texts])

    def normalize(self, text: str) -> str:
        """The text as the model sees it, with "▁" for each space."""
        return str(self._processor.normalize(text))

    def ordinary_pieces(self) -> dict[str, float] | None:
        """With their scores: all but control, byte and unknown pieces. None if any is unused."""
        processor = self._processor
        ids = list(range(self._piece_count))
        if any(processor.is_unused(ids)):
            return None
        kinds = processor.is_control(ids), processor.is_byte(ids), processor.is_unknown(ids)
        ids = [id_ for id_, *is_of_kind in zip(ids, *kinds, strict=True) if not any(is_of_kind)]
        return dict(zip(processor.id_to_piece(ids), processor.get_score(ids), strict=True))

    def decode(self, ids: Iterable[int]) -> str:
        known = [int(id_) for id_ in ids if 0 <= id_ < self.vocab_size]
        parts: list[str] = []
        for is_markup, group in itertools.groupby(known, self._is_markup):
            if is_markup:
                parts += map(self.token, group)
            else:
                parts.append(self._processor.decode(list(group)))
        return "".join(parts)

    def token_id(self, token: str) -> int | None:
        if token in self._declared:
            return self._declared[token].id
        return self._piece_id(token)

    def token(self, token_id: int) -> str:
        if token_id >= self._piece_count:
            return self.declared_tokens[token_id - self._piece_count].content
        return str(self._processor.id_to_piece(token_id))

    def save(self, folder: str) -> None:
        config = self._template_as_config()
        if self.declared_tokens and self._is_legacy:
            config["legacy"] = True
        self._save(folder, MODEL_NAME, config)

    def without_declared_tokens(self) -> Reference:
        return SentencePieceReference(self.files, read_declared_tokens=False)

    def _vocabulary(self) -> object:
        pieces = self._processor.id_to_piece(list(range(self._piece_count)))
        return [*pieces, *self._declared]

    def _piece_id(self, token: str) -> int | None:
        found = int(self._processor.piece_to_id(token))  # the unknown token's, if there is none
        return found if self._processor.id_to_piece(found) == token else None

    def _id_of_role(self, role: str) -> int | None:
        if name := self.files.named_token(role):
            return self.token_id(name)
        found = int(getattr(self._processor, f"{role}_id")())
        return found if found >= 0 else None

    def _is_markup(self, token_id: int) -> bool:
        return token_id >= self._piece_count or bool(self._processor.is_control(token_id))

    def _new_tokens(self) -> list[AddedToken]:
        """The declared tokens that are no pieces of the model. They take the ids after those."""
        config = self.files.declarations
        tokens = declared_tokens(config, self.name)
        sentinel_count = config.get("extra_ids")
        if sentinel_count is None and str(config.get("tokenizer_class")).startswith("T5Tokenizer"):
            sentinel_count = sum(token.content.startswith("<extra_id_") for token in tokens)
        if isinstance(sentinel_count, int):
            # T5's class puts its sentinels first, and counts them down.
            numbers = reversed(range(min(sentinel_count, 1 << 16)))
            sentinels = [AddedToken(content=f"<extra_id_{n}>", special=True) for n in numbers]
            names = {token.content for token in sentinels}
            tokens = sentinels + [token for token in tokens if token.content not in names]
        new = [token for token in tokens if self._piece_id(token.content) is None]
        return [replace(token, id=self._piece_count + place) for place, token in enumerate(new)]

    def _encode_around_tokens(self, text: str) -> list[int]:
        """As transformers does: find the declared tokens, and encode the text between them."""
        ids: list[int] = []
        for place, part in enumerate(self._token_pattern.split(text)):
            if place % 2:
                found = self._declared.get(part) or self._declared[part.strip()]
                ids.append(found.id)
            elif place == 0 or self._starts_a_word(part):
                ids += self._processor.encode(part)
            else:
                ids += self._processor_without_prefix.encode(part)
        return ids

    def _starts_a_word(self, text_after_token: str) -> bool:
        """Whether the model's "▁" goes in front of text that follows a declared token."""
        strips_spaces = self.normalize(" a") == self.normalize("a")
        return strips_spaces or (self._is_legacy and not text_after_token.startswith(" "))

    @property
    def _is_legacy(self) -> bool:
        return bool(self.files.config.get("legacy"))

    @cached_property
    def _token_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.matched_tokens, key=lambda token: -len(token.content))
        return re.compile("(" + "|".join(map(_as_pattern, longest_first)) + ")")

    @cached_property
    def _processor_without_prefix(self) -> Any:
        return _load(self.files.content + _NO_DUMMY_PREFIX, self.name)


def _as_pattern(token: AddedToken) -> str:
    pattern = re.escape(token.content)
    if token.single_word:
        pattern = rf"(?<!\w){pattern}(?!\w)"
    if token.content == token.content.strip():
        if token.lstrip:
            pattern = rf"(?<!\s)\s*{pattern}|{pattern}"
        if token.rstrip:
            pattern = rf"(?:{pattern})\s*"
    return pattern


def _load(content: bytes, name: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(content)
    except (RuntimeError, OSError, ValueError):
        raise FeedlineError(
            f"{name} is neither a tokenizer.json nor a SentencePiece model, nor a rank file of "
            "tiktoken or tekken."
        ) from None
    return processor
