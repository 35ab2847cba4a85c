"""gigatoken, for the byte-level BPE configurations on which it was tested to be exact.

It never sees an added token, text that a normalizer would change, or a character that is newer than
the reference's Unicode tables: it knows a later version, and splits such text differently.
"""

import resource
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from feedline.arrays import Ragged, offsets_of
from feedline.tokenizing.engine import Engine, blanked, steps_of, token_finder
from feedline.tokenizing.reference import JsonReference

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_SPLIT = LLAMA3_SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")

_GROWTH_BYTES = 112 << 20  # of gigatoken's word cache, which has no bound of its own
_UNSEEN, _KNOWN, _NEW = 0, 1, 2


def fits(reference: JsonReference) -> bool:
    from tokenizers.pre_tokenizers import ByteLevel

    model, normalizers = reference.spec["model"], steps_of(reference.spec["normalizer"])
    *splits, last = steps_of(reference.spec["pre_tokenizer"]) or [{"type": None}]
    tested_splits = [
        [{"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}]
        for regex in (LLAMA3_SPLIT, QWEN2_SPLIT)
    ]
    untested = "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"
    return (
        model["type"] == "BPE"
        and not any(map(model.get, untested))
        and all(symbol in model["vocab"] for symbol in ByteLevel.alphabet())
        and normalizers in ([], [{"type": "NFC"}])
        and last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and (not splits if last["use_regex"] else splits in tested_splits)
        and all(unicodedata.is_normalized("NFC", t["content"]) for t in reference.matched_tokens)
    )


class FastBpe(Engine):
    name = "gigatoken"

    def __init__(self, reference: JsonReference) -> None:
        from tokenizers import Regex
        from tokenizers.pre_tokenizers import Split

        super().__init__(reference)
        steps = steps_of(reference.spec["pre_tokenizer"])
        cutter = {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else steps[0]
        bare: dict[str, Any] = {"added_tokens": [], "normalizer": None, "pre_tokenizer": cutter}
        bare["model"] = _reachable(reference.spec["model"])
        self._spec = msgspec.json.encode(reference.spec | bare)
        self._composes = bool(steps_of(reference.spec["normalizer"]))
        self._spelling_tokens = token_finder(reference.matched_tokens)
        self._drop_unassigned = Split(Regex(r"\p{Cn}"), "removed").pre_tokenize_str
        self._characters = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)
        self._backend = self._build()
        self._baseline_bytes = 0

    def encode(self, texts: Sequence[str]) -> Ragged:
        doubtful = sorted(self._spelling_tokens(texts) | self._with_odd_characters(texts))
        layout = self._backend.encode_batch(blanked(texts, doubtful), parallel=False).layout
        lengths = np.diff(layout.offsets.data).astype(np.int64, copy=False)
        result = Ragged(np.asarray(layout.content.data).view(np.int32), lengths)
        self._bound_cache()
        return self._mend(result, texts, doubtful)

    def _build(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer.from_json(self._spec)

    def _bound_cache(self) -> None:
        """Building anew is the only way to empty the cache."""
        resident = _resident_bytes()
        self._baseline_bytes = self._baseline_bytes or resident
        if resident > self._baseline_bytes + _GROWTH_BYTES:
            self._backend = None
            self._backend = self._build()
            self._baseline_bytes = 0

    def _with_odd_characters(self, texts: Sequence[str]) -> set[int]:
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        chosen = [texts[number] for number in numbers]
        points = np.frombuffer("".join(chosen).encode("utf-32-le"), "<u4")
        places = np.flatnonzero(points > 127)
        points = points[places]
        for point in set(points[self._characters[points] == _UNSEEN].tolist()):
            known = unicodedata.category(chr(point)) != "Cn" and self._drop_unassigned(chr(point))
            self._characters[point] = _KNOWN if known else _NEW
        offsets = offsets_of(np.array(list(map(len, chosen)), np.int64))
        rows = offsets.searchsorted(places[self._characters[points] == _NEW], "right") - 1
        odd = {numbers[row] for row in rows.tolist()}
        if self._composes:
            odd.update(n for n in numbers if not unicodedata.is_normalized("NFC", texts[n]))
        return odd


def _reachable(model: dict[str, Any]) -> dict[str, Any]:
    """Without the tokens that are not written in the bytes' alphabet.

    The reference never gives a token such as a plain " ". gigatoken takes it for its "Ġ".
    """
    from tokenizers.pre_tokenizers import ByteLevel

    spells = frozenset(ByteLevel.alphabet()).issuperset
    vocab = {token: id_ for token, id_ in model["vocab"].items() if token and spells(token)}
    merges = [pair for pair in model["merges"] if pair[0] in vocab and pair[1] in vocab]
    return model | {"vocab": vocab, "merges": merges}


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError:  # macOS, where only the peak is known
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
