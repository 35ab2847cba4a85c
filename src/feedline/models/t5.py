"""A whole T5 in one process, as users get it from `load_model`."""

from typing import Any

import torch
from torch import Tensor, nn

from feedline.errors import FeedlineError
from feedline.models.config import SideName
from feedline.models.layers import KeyValueCache
from feedline.models.network import Network


class T5(nn.Module):
    """A model for inference: it applies no dropout.

    Token ids are [rows, length], as tensors, arrays or lists. A mask has their shape and is true
    for real tokens; without one, all tokens are real. Put the padding on the right.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        self._config = network.config

    def forward(self, encoder_tokens: Any, decoder_tokens: Any, encoder_mask: Any = None) -> Tensor:
        """Logits [rows, target length, vocabulary] under teacher forcing."""
        encoded, mask = self._encode(encoder_tokens, encoder_mask)
        tokens = self._tokens(decoder_tokens, "decoder")
        if len(tokens) not in (1, len(encoded)) and len(encoded) > 1:
            raise FeedlineError(
                f"The encoder got {len(encoded)} rows, and the decoder {len(tokens)}. "
                "Give one target for each input."
            )
        layers = range(self._config.decoder.layers)
        return self._network.logits(self._network.run_decoder(tokens, encoded, mask, layers))

    def encode(self, tokens: Any, mask: Any = None) -> Tensor:
        """The encoder's output, [rows, length, d_model]."""
        return self._encode(tokens, mask)[0]

    @torch.no_grad()
    def generate(self, tokens: Any, mask: Any = None, *, max_new_tokens: int = 64) -> Tensor:
        """Greedy continuations, [rows, at most max_new_tokens], without the start token.

        A row is padded after its end token. A decoder with learned absolute positions stops at
        the last position that it has.
        """
        config = self._config
        network = self._network
        encoded, mask = self._encode(tokens, mask)
        layers = range(config.decoder.layers)
        cache: KeyValueCache = {}
        chosen = [torch.full((len(encoded), 1), config.pad_id, device=encoded.device)]
        ended = torch.zeros_like(chosen[0], dtype=torch.bool)
        for start in range(min(max_new_tokens, config.decoder.max_length or max_new_tokens)):
            x = network.run_decoder(chosen[-1], encoded, mask, layers, cache=cache, start=start)
            chosen.append(network.logits(x).argmax(-1).masked_fill(ended, config.pad_id))
            ended |= chosen[-1] == config.eos_id
            if ended.all():
                break
        return torch.cat(chosen, 1)[:, 1:]

    def _encode(self, tokens: Any, mask: Any) -> tuple[Tensor, Tensor]:
        ids = self._tokens(tokens, "encoder")
        real = (torch.ones_like(ids) if mask is None else self._matrix(mask, "The mask")).bool()
        if real.shape != ids.shape:
            raise FeedlineError(
                f"The mask has shape {list(real.shape)}, and the tokens {list(ids.shape)}. "
                "Give one flag a token."
            )
        return self._network.run_encoder(ids, real, range(self._config.encoder.layers)), real

    def _tokens(self, tokens: Any, side: SideName) -> Tensor:
        ids = self._matrix(tokens, f"The {side}'s tokens")
        size = self._config.vocab_size
        limit = self._config.side(side).max_length
        are_whole = not ids.is_floating_point()
        ids = ids.long()
        if not are_whole or (ids < 0).any() or (ids >= size).any():
            raise FeedlineError(
                f"The {side}'s tokens must be whole numbers from 0 to {size - 1:,}. "
                "Use the tokenizer that the model was trained with."
            )
        if limit is not None and ids.shape[1] > limit:
            raise FeedlineError(
                f"The {side} has learned {limit} positions, and got {ids.shape[1]} tokens a row. "
                "Shorten the rows."
            )
        return ids

    def _matrix(self, values: Any, what: str) -> Tensor:
        problem = f"{what} must be numbers of shape [rows, length], padded to one length."
        try:
            matrix = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError):
            raise FeedlineError(problem) from None
        if matrix.ndim != 2 or not matrix.numel():
            raise FeedlineError(f"{problem} Found shape {list(matrix.shape)}.")
        return matrix.to(next(self.parameters()).device)
