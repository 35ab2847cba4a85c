"""Each distinct word encoded once, for tokenizers that never look across white space (T5, BERT).

A text's ids are then its words' ids end to end. That holds if (1) every normalizer works on single
characters or graphemes, and leaves space, tab and line ends white, (2) the pre-tokenizer splits
there, and (3) no grapheme spans the split. `_check_splits_at_white_space` checks the first two. A
text with a word that could break the third, or with an added token, is in doubt.
"""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, gather, offsets_of
from feedline.tokenizing.engines import unigram, wordpiece
from feedline.tokenizing.engines.cuts import BEFORE_WHITE_SPACE
from feedline.tokenizing.engines.interface import (
    FastEngine,
    SpellingFinder,
    UnsupportedError,
    batches_of,
    blanked,
)
from feedline.tokenizing.reference.with_tokenizers import JsonReference
from feedline.tokenizing.tokenizer_json.library import Probe, is_rewrite
from feedline.tokenizing.tokenizer_json.spec import steps_of

_BY_GRAPHEME = {"BertNormalizer", "Lowercase", "Precompiled", "StripAccents"}
_BY_GRAPHEME |= {"NFC", "NFD", "NFKC", "NFKD"}
_SQUEEZE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_SPLITTING = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_WHITE_SPACE = (" ", "\t", "\n", "\r")
_MAX_WORDS = 1_200_000
_MAX_IDS = 12_000_000
_BATCH_CHARACTERS = 5 << 20  # a whole block
_LEARNT_BYTES = 1 << 19  # of new words at a time, which keeps the search in the processor's cache


class WordCache(FastEngine):
    name = "word cache"

    def __init__(self, reference: JsonReference) -> None:
        super().__init__(reference)
        self._json_reference = reference
        reference.encode([""])  # the library checks the components before we look into them
        splitters = steps_of(reference.spec.pre_tokenizer)
        # Flan-T5 has no step that drops white space: it squeezes each run into one word mark.
        self._keeps_spaces = [step["type"] for step in splitters] == ["Metaspace"]
        self._normalizer = Probe(reference.spec.normalizer)
        self._check_splits_at_white_space()
        self._mark = splitters[-1].get("replacement")
        self.cuts = BEFORE_WHITE_SPACE.sparing(reference.matched_tokens)
        # Arrow also splits at the last two, which normalizers delete.
        contents = [token.content for token in reference.matched_tokens]
        self._finder = SpellingFinder([*contents, "\v", "\f"])
        self._search: unigram.UnigramSearch | wordpiece.WordPieceSearch | None = None

    def load(self) -> None:
        if unigram.fits(self._json_reference):
            self._search = unigram.UnigramSearch(self._json_reference)
        elif wordpiece.fits(self._json_reference):
            self._search = wordpiece.WordPieceSearch(self._json_reference)
        elif is_rewrite() and self._json_reference.spec.model.type != "Unigram":
            raise UnsupportedError("tokenizers 1.x has a word cache of its own")
        self._final_space_ids = self.reference.encode([" "])[0] if self._keeps_spaces else []
        self._forget()

    def _check_splits_at_white_space(self) -> None:
        reference = self._json_reference
        normalizers = steps_of(reference.spec.normalizer)
        splitters = steps_of(reference.spec.pre_tokenizer)
        kinds = [step["type"] for step in splitters]
        if self._keeps_spaces:
            splits = normalizers[-1:] == [_SQUEEZE_SPACES] and splitters[0]["split"]
        else:
            splits = bool(kinds) and kinds[0] in _SPLITTING and kinds[1:] in ([], ["Metaspace"])
        if not splits or splitters[-1].get("prepend_scheme", "always") != "always":
            raise UnsupportedError("it is not BPE, and its tokens may depend on the words nearby")
        for step in normalizers:
            if step["type"] not in _BY_GRAPHEME and step != _SQUEEZE_SPACES:
                raise UnsupportedError(f"it has this use of the normalizer {step['type']}")
        allowed = ["x x"] if self._keeps_spaces else [f"x{white}x" for white in _WHITE_SPACE]
        found = self._normalizer.apply([f"x{white}x" for white in _WHITE_SPACE])
        if not set(found) <= set(allowed):
            raise UnsupportedError("its normalizer changes white space")
        if normalizers and any(token.normalized for token in reference.matched_tokens):
            raise UnsupportedError("it looks for added tokens in the normalized text")

    def _forget(self) -> None:
        """Empty the cache. Word number 0 is the empty word."""
        self._numbers: dict[bytes, int] = defaultdict(itertools.count(1).__next__, {b"": 0})
        self._ids = np.zeros(0, np.int32)
        self._offsets = np.zeros(2, np.int64)
        self._is_unsafe = np.zeros(1, bool)
        self._word_bytes = 0

    def _encode_certain(self, texts: Sequence[str]) -> tuple[Ragged, list[int]]:
        parts = []
        doubtful: list[int] = []
        first_number = 0
        for batch in batches_of(texts, _BATCH_CHARACTERS):
            ids, doubtful_in_batch = self._encode_batch(batch)
            parts.append(ids)
            doubtful += [first_number + number for number in sorted(doubtful_in_batch)]
            first_number += len(batch)
        return Ragged.joined(parts), doubtful

    def _encode_batch(self, texts: Sequence[str]) -> tuple[Ragged, set[int]]:
        if len(self._numbers) > _MAX_WORDS or max(len(self._ids), self._word_bytes // 3) > _MAX_IDS:
            self._forget()
        doubtful = self._finder.find(texts)
        words, uses, bounds = _split(blanked(texts, doubtful))
        known_count = len(self._numbers)
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        self._learn(list(itertools.compress(words, (numbers >= known_count).tolist())))

        starts = self._offsets[numbers]
        lengths = (self._offsets[numbers + 1] - starts).take(uses)
        is_unsafe = self._is_unsafe[numbers]
        if is_unsafe.any():
            for row in Ragged(uses, np.diff(bounds)).rows_where(is_unsafe.take(uses)):
                lengths[bounds[row] : bounds[row + 1]] = 0
                doubtful.add(row)
        text_lengths = np.diff(offsets_of(lengths)[bounds])
        result = Ragged(gather(self._ids, starts.take(uses), lengths), text_lengths)
        if self._final_space_ids:
            rows = [row for row, text in enumerate(texts) if text.endswith(_WHITE_SPACE)]
            rows = [row for row in rows if row not in doubtful]
            result = result.wrapped(np.array(rows, np.int64), self._final_space_ids)
        return result, doubtful

    def _learn(self, words: list[bytes]) -> None:
        if not words:
            return
        parts = [self._encode_words(batch) for batch in batches_of(words, _LEARNT_BYTES)]
        new = Ragged.joined([ids for ids, _ in parts])
        self._offsets = np.append(self._offsets, len(self._ids) + offsets_of(new.lengths)[1:])
        self._ids = np.append(self._ids, new.ids)
        self._is_unsafe = np.concatenate([self._is_unsafe, *(unsafe for _, unsafe in parts)])
        self._word_bytes += sum(map(len, words))

    def _encode_words(self, words: Sequence[bytes]) -> tuple[Ragged, NDArray[np.bool_]]:
        """Their ids, and which of them are unsafe: may be encoded otherwise within a text."""
        if self._search:
            ids, rest = self._search.encode(words)
        else:
            ids = Ragged.of([()] * len(words))
            rest = list(range(len(words)))
        texts = [words[number].decode() for number in rest]
        is_unsafe = np.zeros(len(words), bool)
        is_unsafe[rest] = list(map(_may_join_a_space, texts))
        if self._keeps_spaces:
            for number, normal in zip(rest, self._normalizer.apply(texts), strict=True):
                if not normal or normal[0] == self._mark or normal[-1] == " ":
                    is_unsafe[number] = True
        return ids.extended(np.array(rest, np.int64), self._encode_by_reference(texts)), is_unsafe


def _split(texts: Sequence[str]) -> tuple[list[bytes], NDArray[np.int64], NDArray[np.int32]]:
    """The distinct words, every word as its number among them, and where each text's words start.

    White space at a text's edge gives an empty word.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    # Through buffers both ways, because pyarrow's conversions import pandas.
    encoded = list(map(str.encode, texts))
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    rows = pc.ascii_split_whitespace(pa.Array.from_buffers(pa.large_string(), len(texts), buffers))
    coded = rows.values.view(pa.large_binary()).dictionary_encode()
    uses = np.frombuffer(coded.indices.buffers()[1], np.int32, len(coded))
    bounds = np.frombuffer(rows.offsets.buffers()[1], np.int32, len(texts) + 1)
    _, ends, content = coded.dictionary.buffers()
    ends = np.frombuffer(ends, np.int64, len(coded.dictionary) + 1)
    spaced = np.insert(np.frombuffer(content, np.uint8, ends[-1]), ends[1:-1], ord(" "))
    return spaced.tobytes().split(b" "), uses.astype(np.int64), bounds


def _may_join_a_space(word: str) -> bool:
    """Whether a grapheme could span the white space before the word or after it."""
    return not word.isascii() and (_may_extend(word[0]) or _may_prepend(word[-1]))


def _may_extend(character: str) -> bool:
    """True of every character that joins the grapheme before it, and of a few more."""
    return not character.isascii() and (
        unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf", "Cn")
        or character in "\u0e33\u0eb3\uff9e\uff9f"
        or "\U0001f3fb" <= character <= "\U0001f3ff"
    )


def _may_prepend(character: str) -> bool:
    """True of every character that joins the grapheme after it, and of a few more."""
    return (
        unicodedata.category(character) in ("Cf", "Cn")
        or character == "\u0d4e"
        or "\U00011000" <= character <= "\U00011fff"
    )
