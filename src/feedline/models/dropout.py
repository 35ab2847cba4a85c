"""Dropout whose masks are a function of the rows' keys and of the place in the model.

No earlier random state is involved. So a resumed run has the masks of an unbroken one, and a
checkpointed layer has the same masks when it is computed a second time.

On a CPU each row's mask comes from its own key, and is the same whichever rank or microbatch the
row falls in. On a GPU that would take a kernel for each row, and rule out fused attention. There
the microbatch's first key seeds the GPU's generator, and torch's own kernels draw the masks.
"""

import math
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feedline.order.hashing import derive_key, mix64

_LEVELS = 1 << 16  # of the int16 that is drawn for each element


@dataclass(frozen=True)
class Dropout:
    rate: float = 0.0
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))  # [rows]
    places: tuple[str, ...] = ()  # from the outermost, such as a layer, inwards

    def at(self, place: str) -> "Dropout":
        """Independent masks for the same rows."""
        if not self.rate:
            return self
        return Dropout(self.rate, self.keys, (*self.places, place))

    def __call__(self, x: Tensor) -> Tensor:
        if not self.rate:
            return x
        if x.is_cpu:
            return self._drop_by_row(x)
        self.seed_gpu(x.device)
        dropped, _mask = torch.native_dropout(x, self.rate, train=True)
        return dropped

    def seed_gpu(self, device: torch.device) -> None:
        """Make the next kernel that draws random numbers draw this place's. Launches nothing."""
        if self.rate and device.type == "cuda":
            seed = derive_key(int(self.keys[0]), *self.places)
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def _drop_by_row(self, x: Tensor) -> Tensor:
        dropped_levels = round(self.rate * _LEVELS)
        if not dropped_levels:
            return x
        keep = self._draw_int16(x.shape) >= dropped_levels - _LEVELS // 2
        scale = _LEVELS / (_LEVELS - dropped_levels)
        return cast(Tensor, _ApplyMask.apply(x, keep, scale))  # type: ignore[no-untyped-call]

    def _draw_int16(self, shape: torch.Size) -> Tensor:
        """Uniform numbers, four from each draw of 64 bits, as drawing is the slow part."""
        keys = self.keys
        for place in self.places:
            keys = mix64(keys ^ np.uint64(derive_key(place)))
        row_size = math.prod(shape[1:])
        bits = torch.empty(shape[0], math.ceil(row_size / 4), dtype=torch.int64)
        generator = torch.Generator()
        for row, key in zip(bits, keys.tolist(), strict=True):
            row.random_(-(1 << 63), None, generator=generator.manual_seed(key))
        return bits.view(torch.int16)[:, :row_size].view(shape)


class _ApplyMask(torch.autograd.Function):
    """x * keep * scale, holding one byte an element for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        context.save_for_backward(keep)
        context.scale = scale
        return keep.view(torch.uint8).to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (keep,) = context.saved_tensors
        masked = keep.view(torch.uint8).to(gradient.dtype).mul_(gradient)
        return masked.mul_(context.scale), None, None


NO_DROPOUT = Dropout()
