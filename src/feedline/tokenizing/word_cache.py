"""Each distinct word encoded once, for tokenizers that never look across white space (T5, BERT).

A text's ids are then its words' ids end to end. That holds if (1) every normalizer works on single
characters or graphemes, and leaves space, tab and line ends white, (2) the pre-tokenizer cuts
there, and (3) no grapheme spans the cut. `fits` checks the first two. A text with a word that could
break the third, or with an added token, goes to the reference.
"""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, gather, offsets_of
from feedline.tokenizing import unigram
from feedline.tokenizing.engine import Engine, batches_of, blanked, steps_of, token_finder
from feedline.tokenizing.reference import JsonReference

_BY_CHARACTER = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
_SQUEEZE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_CUTTING = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_MAX_WORDS = 1_200_000
_MAX_IDS = 12_000_000
_BATCH_CHARACTERS = 5 << 20  # a whole block
_LEARNT_BYTES = 1 << 19  # of new words at a time, which keeps the search in the cache


def fits(reference: JsonReference) -> bool:
    normalizers = steps_of(reference.spec["normalizer"])
    cutters = steps_of(reference.spec["pre_tokenizer"])
    marks = [step for step in cutters if step["type"] == "Metaspace"]
    kinds = [step["type"] for step in cutters]
    if kinds == ["Metaspace"]:
        cuts = normalizers[-1:] == [_SQUEEZE] and marks[0]["split"]
    else:
        cuts = bool(kinds) and kinds[0] in _CUTTING and kinds[1:] in ([], ["Metaspace"])
    normalizer = reference.library.normalizer
    white = [normalizer.normalize_str(f"x{c}x") for c in " \t\n\r"] if normalizer else []
    return (
        cuts
        and all(step["type"] in {*_BY_CHARACTER, "Precompiled"} or step == _SQUEEZE
                for step in normalizers)
        and all(mark["prepend_scheme"] == "always" for mark in marks)
        and all(len(text) == 3 and text[1] in (" " if _keeps_spaces(reference) else " \t\n\r")
                for text in white)
        and not (normalizers and any(token["normalized"] for token in reference.matched_tokens))
    )  # fmt: skip


def _keeps_spaces(reference: JsonReference) -> bool:
    """Flan-T5 has no step that drops white space: it squeezes each run into one word mark."""
    return bool(steps_of(reference.spec["pre_tokenizer"])[0]["type"] == "Metaspace")


class WordCache(Engine):
    name = "word cache"

    def __init__(self, reference: JsonReference) -> None:
        super().__init__(reference)
        self._spelling_tokens = token_finder(reference.matched_tokens)
        self._normalizer = reference.library.normalizer
        self._last_space = reference.encode([" "])[0] if _keeps_spaces(reference) else None
        self._mark = steps_of(reference.spec["pre_tokenizer"])[-1].get("replacement")
        self._lattice = unigram.Lattice(reference) if unigram.fits(reference) else None
        self._forget()

    def encode(self, texts: Sequence[str]) -> Ragged:
        return Ragged.joined(list(map(self._encode_batch, batches_of(texts, _BATCH_CHARACTERS))))

    def _forget(self) -> None:
        self._numbers: dict[bytes, int] = defaultdict(itertools.count(1).__next__, {b"": 0})
        self._ids = np.zeros(0, np.int32)
        self._offsets = np.zeros(2, np.int64)
        self._unsafe = np.zeros(1, bool)
        self._word_bytes = 0

    def _encode_batch(self, texts: Sequence[str]) -> Ragged:
        if len(self._numbers) > _MAX_WORDS or max(len(self._ids), self._word_bytes // 3) > _MAX_IDS:
            self._forget()
        # Arrow also cuts at these two, which normalizers delete.
        doubtful = {n for n, text in enumerate(texts) if "\v" in text or "\f" in text}
        doubtful |= self._spelling_tokens(texts)
        words, uses, bounds = _split(blanked(texts, list(doubtful)))
        known = len(self._numbers)
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        self._learn(list(itertools.compress(words, (numbers >= known).tolist())))
        starts = self._offsets[numbers]
        lengths = (self._offsets[numbers + 1] - starts).take(uses)
        unsafe = np.flatnonzero(self._unsafe[numbers].take(uses))
        for row in set((bounds.searchsorted(unsafe, "right") - 1).tolist()):
            lengths[bounds[row] : bounds[row + 1]] = 0
            doubtful.add(row)
        sizes = np.diff(offsets_of(lengths)[bounds])
        result = Ragged(gather(self._ids, starts.take(uses), lengths), sizes)
        if self._last_space:
            rows = [n for n, text in enumerate(texts) if text[-1:] in (" ", "\t", "\n", "\r")]
            rows = [row for row in rows if row not in doubtful]
            result = result.wrapped(np.array(rows, np.int64), self._last_space)
        return self._mend(result, texts, sorted(doubtful))

    def _learn(self, words: list[bytes]) -> None:
        if not words:
            return
        parts = [self._encode_words(batch) for batch in batches_of(words, _LEARNT_BYTES)]
        new = Ragged.joined([ids for ids, _ in parts])
        self._offsets = np.append(self._offsets, len(self._ids) + offsets_of(new.lengths)[1:])
        self._ids = np.append(self._ids, new.ids)
        self._unsafe = np.concatenate([self._unsafe, *(unsafe for _, unsafe in parts)])
        self._word_bytes += sum(map(len, words))

    def _encode_words(self, words: Sequence[bytes]) -> tuple[Ragged, NDArray[np.bool_]]:
        """Their ids, and which of them are unsafe."""
        if self._lattice:
            new, rest = self._lattice.encode(words)
        else:
            new, rest = Ragged.of([()] * len(words)), list(range(len(words)))
        texts = [words[number].decode() for number in rest]
        unsafe = np.zeros(len(words), bool)
        unsafe[rest] = list(map(self._is_unsafe, texts))
        return new.extended(np.array(rest, np.int64), Engine.encode(self, texts)), unsafe

    def _is_unsafe(self, word: str) -> bool:
        if self._last_space is not None:
            normal = self._normalizer.normalize_str(word)
            if not normal or normal[0] == self._mark or normal[-1] == " ":
                return True
        return not word.isascii() and (_may_extend(word[0]) or _may_prepend(word[-1]))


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
