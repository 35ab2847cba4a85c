"""One T5 layer. Shapes: B rows, Q queries, K keys, H heads, D = d_model."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from feedline.models.config import SideName, T5Config
from feedline.models.dropout import Dropout

# Keys and values of earlier positions, for each attention, while generating.
KeyValueCache = dict["Attention", tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class PassInputs:
    """What all layers of a side share in one pass."""

    dropout: Dropout
    bias: Tensor | None  # broadcasts to [B, H, Q, Q]; masks are part of it
    encoder_output: Tensor | None = None  # [B, K, D], for the decoder
    cross_bias: Tensor | None = None  # broadcasts to [B, H, Q, K]
    cache: KeyValueCache | None = None


class Norm(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.d_model))
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    """Scores are not divided by sqrt(d_head): T5 folds that into the queries' initial scale."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        inner = config.heads * config.d_head
        self.heads = config.heads
        self.norm = Norm(config)
        self.q = nn.Parameter(torch.empty(inner, config.d_model))
        self.k = nn.Parameter(torch.empty(inner, config.d_model))
        self.v = nn.Parameter(torch.empty(inner, config.d_model))
        self.o = nn.Parameter(torch.empty(config.d_model, inner))

    def forward(
        self,
        x: Tensor,
        encoder_output: Tensor | None,  # None for self-attention
        bias: Tensor | None,
        dropout: Dropout,
        cache: KeyValueCache | None,
    ) -> Tensor:
        queries, keys, values = self._queries_keys_values(self.norm(x), encoder_output, cache)
        attend = _attend_plainly if x.is_cpu else _attend_fused
        mixed = attend(queries, keys, values, bias, dropout.at("weights"))
        return dropout(functional.linear(mixed.transpose(1, 2).flatten(2), self.o))

    def _queries_keys_values(
        self, x: Tensor, encoder_output: Tensor | None, cache: KeyValueCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        past = cache.get(self) if cache else None
        if encoder_output is None:
            queries, keys, values = self._project(x, self.q, self.k, self.v)
            if past:
                keys = torch.cat([past[0], keys], dim=2)
                values = torch.cat([past[1], values], dim=2)
        else:
            (queries,) = self._project(x, self.q)
            keys, values = past or self._project(encoder_output, self.k, self.v)
        if cache is not None:
            cache[self] = (keys, values)
        return queries, keys, values

    def _project(self, x: Tensor, *matrices: Tensor) -> list[Tensor]:
        """[B, length, D] to [B, H, length, d_head], by each matrix."""
        if x.is_cpu or len(matrices) == 1:
            outputs = [functional.linear(x, matrix) for matrix in matrices]
        else:  # one wide product takes a GPU fewer kernels
            outputs = list(functional.linear(x, torch.cat(matrices)).chunk(len(matrices), dim=-1))
        return [output.unflatten(-1, (self.heads, -1)).transpose(1, 2) for output in outputs]


def _attend_plainly(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, dropout: Dropout
) -> Tensor:
    """For a CPU, whose fused kernel can neither train a bias nor take our dropout masks."""
    scores = queries @ keys.mT
    if bias is not None:
        scores = scores + bias
    return dropout(torch.softmax(scores, dim=-1).to(values.dtype)) @ values


def _attend_fused(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, dropout: Dropout
) -> Tensor:
    dropout.seed_gpu(queries.device)
    return functional.scaled_dot_product_attention(
        queries, keys, values, attn_mask=bias, dropout_p=dropout.rate, scale=1.0
    )


class FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        shape = (config.d_ff, config.d_model)
        self.norm = Norm(config)
        self.gate = nn.Parameter(torch.empty(shape)) if config.activation == "gated_gelu" else None
        self.up = nn.Parameter(torch.empty(shape))
        self.down = nn.Parameter(torch.empty(shape[::-1]))

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        x = self.norm(x)
        inner = functional.linear(x, self.up)
        if self.gate is None:
            inner = functional.relu(inner)
        else:
            inner = inner * functional.gelu(functional.linear(x, self.gate), approximate="tanh")
        return dropout(functional.linear(dropout.at("inner")(inner), self.down))


class Layer(nn.Module):
    def __init__(self, config: T5Config, side: SideName, number: int) -> None:
        super().__init__()
        self.place = f"{side}.{number}"
        self.attention = Attention(config)
        self.cross_attention = Attention(config) if side == "decoder" else None
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, inputs: PassInputs) -> Tensor:
        dropout = inputs.dropout.at(self.place)
        x = x + self.attention(x, None, inputs.bias, dropout.at("attention"), inputs.cache)
        if self.cross_attention is not None:
            cross_dropout = dropout.at("cross_attention")
            x = x + self.cross_attention(
                x, inputs.encoder_output, inputs.cross_bias, cross_dropout, inputs.cache
            )
        return cast(Tensor, x + self.feed_forward(x, dropout.at("feed_forward")))
