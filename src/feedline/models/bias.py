"""What attention adds to its scores: a mask, and T5's learned bias for each relative position.

Shapes: B rows, H heads, Q queries, K keys.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from feedline.models.config import T5Config

_HIDDEN_SCORE = -1e9  # finite, so that a row of nothing but padding gives numbers, not NaN
_ROW_ALIGNMENT = 16  # fused attention copies a bias unless its rows start at multiples of this


def relative_buckets(offset: Tensor, bidirectional: bool, buckets: int, distance: int) -> Tensor:
    """The bucket of each key-minus-query offset: exact when near, logarithmic up to `distance`."""
    if bidirectional:
        buckets //= 2  # for each direction
        first_bucket = (offset > 0) * buckets
        gap = offset.abs()
    else:
        first_bucket = torch.zeros_like(offset)
        gap = (-offset).clamp(min=0)
    exact = buckets // 2
    # In float32 and in this order, so that the boundaries fall where pretrained models have them.
    spread = torch.log(gap.clamp(min=exact).float() / exact) / math.log(distance / exact)
    far = exact + (spread * (buckets - exact)).long()
    return first_bucket + torch.where(gap < exact, gap, far.clamp(max=buckets - 1))


def attention_bias(
    config: T5Config,
    visible: Tensor | None,
    table: Tensor | None,
    queries: range,
    keys: int,
    bidirectional: bool,
) -> Tensor | None:
    """A tensor that broadcasts to [B, H, Q, K], or None if there is nothing to add.

    `visible` broadcasts to [B, 1, Q, K], and None hides no key. `table` is [buckets, H], or None
    where the model has no relative bias. `queries` are the queries' positions.
    """
    mask = None if visible is None else torch.where(visible, 0.0, _HIDDEN_SCORE)
    if table is None:
        return mask
    # Each offset is looked up once; a query's row is then a window of that list.
    offsets = torch.arange(1 - queries.stop, keys - queries.start)
    buckets = relative_buckets(offsets, bidirectional, config.buckets, config.max_distance)
    # They are computed on the CPU, since a GPU's logarithm may put a boundary elsewhere.
    by_offset = functional.embedding(buckets.to(table.device, non_blocking=True), table).T
    relative = by_offset.contiguous().unfold(1, keys, 1).flip(1).contiguous()  # [H, Q, K]
    return relative[None] if mask is None else mask + relative


def for_fused_attention(bias: Tensor | None, hidden_state: Tensor) -> Tensor | None:
    """On a GPU, the bias in the type and layout that each layer would otherwise copy it to."""
    if bias is None or bias.is_cpu:
        return bias
    autocasts = bias.is_cuda and torch.is_autocast_enabled("cuda")
    bias = bias.to(torch.get_autocast_dtype("cuda") if autocasts else hidden_state.dtype)
    keys = bias.shape[-1]
    if spare := -keys % _ROW_ALIGNMENT:
        return functional.pad(bias, (0, spare))[..., :keys]
    return bias
