"""Pairs of texts, encoded to fixed shapes.

An input or a target is its text's ids and the end token. One that is too long loses the end of its
text and keeps the end token, as with transformers' T5 tokenizer; the loss is counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.loading.objectives.protocol import Arrays
from feedline.loading.objectives.vocabulary import Vocabulary
from feedline.loading.step_rows import StepRows
from feedline.order.permutation import Ints

if TYPE_CHECKING:
    from feedline.tokenizing.truncating import TruncatingEncoder


class _Encoded(NamedTuple):
    tokens: Ints  # (rows, length), padded
    mask: NDArray[np.bool_]  # (rows, length): True but for the padding
    cut: Ints  # (rows,): how many tokens did not fit


@dataclass(frozen=True)
class Seq2seq:
    vocabulary: Vocabulary
    seq_length: int
    target_length: int

    def settings(self) -> dict[str, Any]:
        return {"target_length": self.target_length, "tokenizer": self.vocabulary.tokenizer.digest}

    def arrays(self, samples: Sequence[tuple[str, str]], rows: StepRows) -> Arrays:
        inputs = self._encode([text for text, _ in samples], self.seq_length)
        targets = self._encode([text for _, text in samples], self.target_length)
        return {
            "encoder_tokens": inputs.tokens,
            "encoder_mask": inputs.mask,
            "decoder_tokens": self.vocabulary.decoder_inputs(targets.tokens),
            "labels": targets.tokens,
            "loss_mask": targets.mask.astype(np.float32),
            "input_cut": inputs.cut,
            "target_cut": targets.cut,
        }

    @cached_property
    def _encoder(self) -> "TruncatingEncoder":
        from feedline.tokenizing.truncating import TruncatingEncoder  # causal data needs none

        return TruncatingEncoder(self.vocabulary.tokenizer)

    def _encode(self, texts: list[str], length: int) -> _Encoded:
        encoded = self._encoder.encode(texts, length - 1)
        counts = np.array([text.full_length for text in encoded], np.int64)
        kept = np.minimum(counts, length - 1)
        tokens = np.full((len(texts), length), self.vocabulary.pad_id, np.int64)
        for row, text, count in zip(tokens, encoded, kept, strict=True):
            row[:count] = text.first_ids
            row[count] = self.vocabulary.eos_id
        return _Encoded(tokens, np.arange(length) <= kept[:, None], counts - kept)
