"""T5's parameters, and the passes through any consecutive layers of it.

A `Network` may hold only some layers. It then holds exactly the tables that those layers read,
under the names that they have in the whole model, and gives them the same initial values. A table
is a parameter that is looked up: word embeddings, learned positions, or relative biases.

Shapes: B rows, S input tokens, T target tokens, H heads, D = d_model. A mask is [B, S] and true
for real tokens; None says that all are real.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from feedline.models.bias import attention_bias, for_fused_attention
from feedline.models.config import SideName, T5Config
from feedline.models.dropout import NO_DROPOUT, Dropout
from feedline.models.layers import KeyValueCache, Layer, Norm, PassInputs
from feedline.order.hashing import derive_key


def _table_if(needed: bool, rows: int, columns: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(rows, columns)) if needed else None


def _look_up(table: Tensor, tokens: Tensor) -> Tensor:
    # Where gradients add up in a dense buffer, a sparse one saves zeroing and adding a whole
    # table for each microbatch. Only on a CPU is that sum deterministic.
    return functional.embedding(tokens, table, sparse=table.is_cpu and table.grad is not None)


def _visible_keys(mask: Tensor | None) -> Tensor | None:
    """[B, S] to [B, 1, 1, S]."""
    return None if mask is None else mask[:, None, None]


class Stack(nn.Module):
    """Some or all layers of one side, numbered within it."""

    def __init__(self, config: T5Config, name: SideName, numbers: Collection[int]) -> None:
        super().__init__()
        self.name = name
        self.side = config.side(name)
        has_layers = len(numbers) > 0
        is_relative = self.side.positions == "relative"
        has_cross_bias = name == "decoder" and config.cross_attention_bias
        self.positions = _table_if(
            not is_relative and 0 in numbers, self.side.max_length or 0, config.d_model
        )
        self.bias = _table_if(is_relative and has_layers, config.buckets, config.heads)
        self.cross_bias = _table_if(has_cross_bias and has_layers, config.buckets, config.heads)
        self.layers = nn.ModuleDict({str(n): Layer(config, name, n) for n in sorted(numbers)})
        self.norm = Norm(config) if self.side.layers - 1 in numbers else None

    def embed(self, table: Tensor, tokens: Tensor, dropout: Dropout, start: int = 0) -> Tensor:
        x = _look_up(table, tokens)
        if self.positions is not None:
            x = x + self.positions[start : start + tokens.shape[1]]
        return dropout.at(f"{self.name}.input")(x)

    def run(self, x: Tensor, numbers: range, inputs: PassInputs, recompute: bool) -> Tensor:
        for number in numbers:
            layer = self.layers[str(number)]
            if recompute and torch.is_grad_enabled():
                x = checkpoint(layer, x, inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x, inputs)
        if self.norm is not None and numbers.stop == self.side.layers:
            x = inputs.dropout.at(f"{self.name}.output")(self.norm(x))
        return x


class Network(nn.Module):
    """`layers` are numbered through the model, the encoder's first. Values start unset."""

    def __init__(self, config: T5Config, layers: Collection[int]) -> None:
        super().__init__()
        self.config = config
        first_of_decoder = config.encoder.layers
        has_head = config.depth - 1 in layers
        embeds = 0 in layers or first_of_decoder in layers or (has_head and config.tied_head)
        encoder_layers = [n for n in layers if n < first_of_decoder]
        decoder_layers = [n - first_of_decoder for n in layers if n >= first_of_decoder]
        self.embedding = _table_if(embeds, config.vocab_size, config.d_model)
        self.encoder = Stack(config, "encoder", encoder_layers)
        self.decoder = Stack(config, "decoder", decoder_layers)
        self.head = _table_if(has_head and not config.tied_head, config.vocab_size, config.d_model)

    def run_encoder(
        self,
        x: Tensor,
        mask: Tensor | None,
        numbers: range,
        dropout: Dropout = NO_DROPOUT,
        recompute: bool = False,
    ) -> Tensor:
        """[B, S, D] from the same, or from tokens [B, S] if `numbers` starts at 0."""
        stack = self.encoder
        if numbers.start == 0:
            assert self.embedding is not None
            x = stack.embed(self.embedding, x, dropout)
        length = x.shape[1]
        bias = attention_bias(
            self.config, _visible_keys(mask), stack.bias, range(length), length, bidirectional=True
        )
        return stack.run(x, numbers, PassInputs(dropout, for_fused_attention(bias, x)), recompute)

    def run_decoder(
        self,
        x: Tensor,
        encoder_output: Tensor,
        mask: Tensor | None,
        numbers: range,
        dropout: Dropout = NO_DROPOUT,
        recompute: bool = False,
        cache: KeyValueCache | None = None,
        start: int = 0,
    ) -> Tensor:
        """[B, T, D] from the same, or from tokens [B, T]. `cache` has `start` earlier tokens."""
        stack = self.decoder
        if numbers.start == 0:
            assert self.embedding is not None
            x = stack.embed(self.embedding, x, dropout, start)
        queries = range(start, start + x.shape[1])
        all_keys = torch.ones(1, 1, len(queries), queries.stop, dtype=torch.bool, device=x.device)
        bias = attention_bias(
            self.config,
            all_keys.tril(start),
            stack.bias,
            queries,
            queries.stop,
            bidirectional=False,
        )
        cross_bias = attention_bias(
            self.config,
            _visible_keys(mask),
            stack.cross_bias,
            queries,
            encoder_output.shape[1],
            bidirectional=True,
        )
        inputs = PassInputs(
            dropout=dropout,
            bias=for_fused_attention(bias, x),
            encoder_output=encoder_output,
            cross_bias=for_fused_attention(cross_bias, x),
            cache=cache,
        )
        return stack.run(x, numbers, inputs, recompute)

    def logits(self, x: Tensor) -> Tensor:
        table = self.embedding if self.head is None else self.head
        assert table is not None
        if self.config.scaled_head:
            x = x * self.config.d_model**-0.5
        return functional.linear(x, table)

    @torch.no_grad()
    def fill(self, value_of: Callable[[str, torch.Size], Tensor]) -> None:
        for name, parameter in self.named_parameters():
            parameter.copy_(value_of(name, parameter.shape))


def initial_value(config: T5Config, seed: int, name: str, shape: torch.Size) -> Tensor:
    """T5's initialisation. Each parameter has a random stream of its own, keyed by its name."""
    kind = name.rpartition(".")[2]
    if kind == "weight":
        return torch.ones(shape)
    if kind in ("embedding", "positions"):
        fan_in = 1
    elif kind in ("bias", "cross_bias"):
        fan_in = config.d_model
    else:
        fan_in = shape[1] * (config.d_head if kind == "q" else 1)
    generator = torch.Generator().manual_seed(derive_key(seed, "weights", name))
    return torch.empty(shape).normal_(std=fan_in**-0.5, generator=generator)
