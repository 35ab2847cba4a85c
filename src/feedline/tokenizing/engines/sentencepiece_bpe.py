"""BPE in SentencePiece's style on gigatoken: Llama 2, Mistral and Gemma.

Such a model has no split pattern. It merges characters over the whole text, with "▁" for a space,
and spells an unknown character in byte tokens.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from feedline.tokenizing.added_tokens import AddedToken
from feedline.tokenizing.engines.cuts import AT_SPACE, BEFORE_SPACE, LETTER, Cuts
from feedline.tokenizing.engines.interface import SpellingFinder, UnsupportedError
from feedline.tokenizing.engines.with_gigatoken import (
    GigatokenEngine,
    check_plain_bpe,
    from_json,
    gigatoken_json,
)
from feedline.tokenizing.reference import Reference
from feedline.tokenizing.reference.with_sentencepiece import SentencePieceReference
from feedline.tokenizing.reference.with_tokenizers import JsonReference
from feedline.tokenizing.tokenizer_json.spec import steps_of

_BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
_PREPEND = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_SPANS_WORDS = re.compile(f"{LETTER}▁")


class _SentencePieceBpe(GigatokenEngine):
    def __init__(self, reference: Reference, withheld_tokens: Sequence[AddedToken]) -> None:
        super().__init__(reference)
        # A token may be matched after spaces have become marks, and with a mark put in front.
        spellings = {token.content.replace("▁", " ").lstrip(" ") for token in withheld_tokens}
        if "" in spellings:
            raise UnsupportedError("it matches an added token of spaces in an unusual way")
        if any(" " in spelling for spelling in spellings):
            spellings.add("▁")
        self._token_finder = SpellingFinder(spellings)

    def _find_doubtful(self, texts: Sequence[str]) -> set[int]:
        return self._token_finder.find(texts)

    def _choose_cuts(self, vocab: dict[str, int], tokens: list[AddedToken], cuts: Cuts) -> None:
        if not _SPANS_WORDS.search("\n".join(vocab)):
            self.cuts = cuts.sparing(tokens)


class SentencePieceJsonBpe(_SentencePieceBpe):
    """From a tokenizer.json."""

    def __init__(self, reference: JsonReference) -> None:
        self._model = reference.spec.model
        self._vocab = check_plain_bpe(self._model, reference.vocab_size)
        if self._model.ignore_merges:
            raise UnsupportedError("it has ignore_merges, but does not work on bytes")
        self._normalizers = steps_of(reference.spec.normalizer)
        self._metaspace = self._read_pre_tokenizer(steps_of(reference.spec.pre_tokenizer))
        # Gemma's runs of line feeds are added tokens. Where a mark goes in front of the text, the
        # rules for what follows an added token are intricate, and we leave them to the reference.
        self._given_tokens = []
        if self._normalizers == [_MARK_SPACES]:
            tokens = reference.matched_tokens
            self._given_tokens = [t for t in tokens if t.is_plain and not t.normalized]
        given = set(self._given_tokens)
        super().__init__(reference, [t for t in reference.matched_tokens if t not in given])
        cuts = AT_SPACE if _PREPEND in self._normalizers else BEFORE_SPACE
        self._choose_cuts(self._vocab, reference.matched_tokens, cuts)

    def _read_pre_tokenizer(self, steps: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Its Metaspace step, if that marks the spaces. Otherwise a normalizer must."""
        if steps and steps[0].get("replacement") == "▁" and not self._normalizers:
            return {key: steps[0][key] for key in ("type", "prepend_scheme", "split")}
        if self._normalizers not in ([_PREPEND, _MARK_SPACES], [_MARK_SPACES]):
            raise UnsupportedError("its normalizer does more than to mark the spaces")
        # Gemma splits at spaces, of which none is left.
        if steps and (steps[0].get("pattern") != {"String": " "} or steps[0].get("invert")):
            raise UnsupportedError(f"it has this use of the pre-tokenizer {steps[0]['type']}")
        return None

    def _build(self) -> Any:
        return from_json(self._json)

    @cached_property
    def _json(self) -> bytes:
        byte_like = {token for token in self._vocab if token.startswith("<0x")}
        in_merges = not byte_like.isdisjoint(itertools.chain.from_iterable(self._model.pairs))
        unused = byte_like and not self._model.byte_fallback
        if in_merges or unused or not byte_like <= set(_BYTE_TOKENS):
            raise UnsupportedError("it uses tokens such as <0x0A> in an unusual way")
        model = {
            "vocab": self._with_placeholders(self._vocab, _BYTE_TOKENS),
            "merges": self._model.pairs,
            "byte_fallback": True,
        }
        return gigatoken_json(model, self._given_tokens, self._normalizers, self._metaspace)


class _ConvertedModel(msgspec.Struct):
    vocab: dict[str, int]
    merges: list[tuple[str, str]]


class _Converted(msgspec.Struct):
    """gigatoken's reading of a SentencePiece model. Control pieces are `special` tokens in it."""

    model: _ConvertedModel
    added_tokens: list[AddedToken]
    normalizer: dict[str, Any]


class ModelFileBpe(_SentencePieceBpe):
    """From a SentencePiece model.

    gigatoken's own loader differs from sentencepiece in three ways, so we take only its merges. It
    finds control pieces such as `<s>` in text, it puts a mark after each user-defined piece, and
    it normalizes in its own way.
    """

    def __init__(self, reference: SentencePieceReference) -> None:
        super().__init__(reference, reference.matched_tokens)
        self._sentencepiece = reference
        self._converted = _convert(reference.files.content)
        self._user_pieces = [token for token in self._converted.added_tokens if not token.special]
        normalizers = steps_of(self._converted.normalizer)
        self._only_marks_spaces = normalizers in ([_PREPEND, _MARK_SPACES], [_MARK_SPACES])
        self._prefix = " " if _PREPEND in normalizers else ""
        if self._only_marks_spaces:
            tokens = [*self._user_pieces, *reference.matched_tokens]
            cuts = AT_SPACE if self._prefix else BEFORE_SPACE
            self._choose_cuts(self._converted.model.vocab, tokens, cuts)

    def _prepared(self, texts: Sequence[str]) -> Sequence[str]:
        """Normalized, but with spaces for the marks, which is gigatoken's fast path."""
        if self._only_marks_spaces:
            texts = [text and self._prefix + text for text in texts]
        else:
            texts = [self._sentencepiece.normalize(text) for text in texts]
        return [text.replace("▁", " ") for text in texts]

    def load(self) -> None:
        super().load()
        runs = self._runs_with_tied_merges()
        if self.encode(runs).rows() != self.reference.encode(runs):
            raise UnsupportedError("gigatoken breaks ties between its pieces otherwise")

    def _build(self) -> Any:
        return from_json(self._json)

    @cached_property
    def _merged_pieces(self) -> dict[str, float]:
        """The pieces that merging can start from or give, with their scores."""
        user_pieces = {token.content for token in self._user_pieces}
        ordinary = self._sentencepiece.ordinary_pieces()
        if ordinary is None:
            raise UnsupportedError("it has pieces that are marked as unused")
        pieces = {piece: score for piece, score in ordinary.items() if piece not in user_pieces}
        if not set("".join(pieces)) <= pieces.keys() | user_pieces:
            raise UnsupportedError("one of its pieces holds a character that is no piece itself")
        return pieces

    @cached_property
    def _json(self) -> bytes:
        pieces = self._merged_pieces
        all_ids = self._converted.model.vocab
        vocab = {piece: all_ids[piece] for piece in (*pieces, *_BYTE_TOKENS)}
        merges = [
            (left, right)
            for left, right in self._converted.model.merges
            if left in pieces and right in pieces and left + right in pieces
        ]
        model = {"vocab": vocab, "merges": merges, "byte_fallback": True}
        if any(" " in token.content for token in self._user_pieces):
            raise UnsupportedError("one of its user-defined pieces holds a space")
        tokens = [
            AddedToken(id=token.id, content=token.content.replace("▁", " "))
            for token in self._user_pieces
        ]
        return gigatoken_json(model, tokens, [_MARK_SPACES])

    def _runs_with_tied_merges(self) -> list[str]:
        """Texts that show whether gigatoken makes the same choice among merges of equal score.

        sentencepiece takes the leftmost, and gigatoken goes by its list. Trained pieces never tie.
        Runs of spaces that were added later do, and every length of such a run can be tried.
        """
        by_score = defaultdict(list)
        for piece, score in self._merged_pieces.items():
            if len(piece) > 1:
                by_score[score].append(piece)
        tied = [piece for pieces in by_score.values() if len(pieces) > 1 for piece in pieces]
        if any(len(set(piece)) > 1 for piece in tied):
            raise UnsupportedError("several of its pieces have the same score")
        lengths = range(1, 6 * max(map(len, tied), default=0))
        return [character * length for character in {p[0] for p in tied} for length in lengths]


def _convert(model_file: bytes) -> _Converted:
    try:
        from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

        return msgspec.json.decode(sentencepiece_to_tokenizer_json(model_file), type=_Converted)
    except ImportError:
        raise UnsupportedError("gigatoken is not installed") from None
    except ValueError:
        raise UnsupportedError(
            "it is not a BPE model with byte fallback; its tokenizer.json may have a fast engine"
        ) from None
