"""Texts to documents: the engine's ids, checked by sample, inside the template."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged, offsets_of
from feedline.errors import FeedlineError, InputError, printable
from feedline.tokenizing import fast_bpe, word_cache
from feedline.tokenizing.engine import Engine
from feedline.tokenizing.reference import JsonReference, Reference, Template

_FIRST_SAMPLE_CHARACTERS = 30_000  # of a worker's first block
_SAMPLE_CHARACTERS = 2000
_SAMPLE_EVERY = 4  # blocks; the reference is a hundred times slower than gigatoken


def choose_engine(reference: Reference, choice: str = "auto") -> Engine:
    if choice == "auto" and isinstance(reference, JsonReference):
        if fast_bpe.fits(reference):
            try:
                return fast_bpe.FastBpe(reference)
            except (ImportError, ValueError, RuntimeError):  # no wheel here, or it refuses the file
                return Engine(reference)
        if word_cache.fits(reference):
            return word_cache.WordCache(reference)
    return Engine(reference)


def choose_eod(reference: Reference, no_eod: bool, eod_token: str | None) -> int | None:
    if no_eod:
        if eod_token is not None:
            raise FeedlineError("--no-eod and --eod-token contradict each other. Give one of them.")
        return None
    if eod_token is not None:
        found = reference.token_id(eod_token)
        ids = reference.encode([eod_token])[0] if found is None else [found]
        if len(ids) != 1 or (found is None and reference.decode(ids) != eod_token):
            raise FeedlineError(
                f'--eod-token "{printable(eod_token)}" is not one token of {reference.name}.'
            )
        return ids[0]
    if reference.eos_id is None:
        last = reference.template.suffix[-1:]
        example = f' "{reference.token(last[0])}"' if last else " TEXT"
        raise FeedlineError(
            f"The tokenizer {reference.name} names no end token. Choose one with "
            f"--eod-token{example}, or give --no-eod."
        )
    return reference.eos_id


class Encoded(NamedTuple):
    sequences: Ragged
    counts: NDArray[np.int64]  # of sequences, for each record


def assemble(
    result: Ragged,
    counts: NDArray[np.int64],
    template: Template,
    eod_id: int | None,
    as_megatron: bool,
) -> Encoded:
    """A record is `counts[i]` rows in a row. A sequence without tokens is dropped.

    Megatron puts the template around each sequence, and the end token after it in any case.
    """
    prefix, suffix = template
    if as_megatron:
        rows = np.arange(len(result.lengths))
        result = result.wrapped(rows, prefix, at_end=False).wrapped(rows, suffix)
        prefix = suffix = ()
    if eod_id is not None and suffix[-1:] != (eod_id,):
        suffix = (*suffix, eod_id)
    filled = result.lengths > 0
    counts = np.diff(offsets_of(filled)[offsets_of(counts)])
    result, bounds = Ragged(result.ids, result.lengths[filled]), offsets_of(counts[counts > 0])
    result = result.wrapped(bounds[:-1], prefix, at_end=False).wrapped(bounds[1:] - 1, suffix)
    return Encoded(result, counts)


@dataclass
class Encoder:
    engine: Engine
    eod_id: int | None
    as_megatron: bool = False
    _blocks: int = 0

    def encode(self, texts: Sequence[str], counts: NDArray[np.int64]) -> Encoded:
        result = self.engine.encode(texts)
        if type(self.engine) is not Engine and texts:
            if self._blocks % _SAMPLE_EVERY == 0:
                self._check(texts, result)
            self._blocks += 1
        template = self.engine.reference.template
        return assemble(result, counts, template, self.eod_id, self.as_megatron)

    def _check(self, texts: Sequence[str], result: Ragged) -> None:
        budget = _SAMPLE_CHARACTERS if self._blocks else _FIRST_SAMPLE_CHARACTERS
        first = zlib.crc32(texts[0][:100].encode()) % len(texts)
        for step in range(len(texts)):
            number = (first + step) % len(texts)
            text = texts[number][: 4 * budget]
            whole = len(text) == len(texts[number])
            ids = result.row(number) if whole else self.engine.encode([text]).row(0)
            if [ids] != self.engine.reference.encode([text]):
                raise InputError(
                    f"The engine {self.engine.name} gave other ids than the reference for the "
                    f'text that begins "{printable(text[:80])}". Nothing was published. '
                    "Run again with --engine reference, and please report this."
                )
            if (budget := budget - len(text) - 50) <= 0:
                return
