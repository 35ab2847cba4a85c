"""Running this rank's stages over the microbatches of one batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feedline.models.network import Network
from feedline.ranks.world import World
from feedline.training.arithmetic import Arithmetic
from feedline.training.layout import BatchShape, ParallelLayout
from feedline.training.stage import Stage

Batch = Mapping[str, Any]

_INPUT_DTYPES = {
    "encoder_tokens": torch.int64,
    "encoder_mask": torch.bool,
    "decoder_tokens": torch.int64,
    "labels": torch.int64,
    "loss_mask": torch.bool,
}


class Pipeline:
    """Both passes return each row's summed loss on the rank of the last stage, and else zeros."""

    def __init__(
        self,
        network: Network,
        layout: ParallelLayout,
        batch_shape: BatchShape,
        arithmetic: Arithmetic,
        world: World,
    ) -> None:
        self._config = network.config
        self._layout = layout
        self._batch_shape = batch_shape
        self._device = world.device
        self._arithmetic = arithmetic
        self._dtype = arithmetic.dtype
        self._position = layout.position_of(world.rank)
        self._stages = [
            Stage(network, layout.stages[number], arithmetic)
            for number in layout.stages_at(self._position)
        ]
        self.has_loss = self._stages[-1].is_last
        self._schedule = None
        if layout.pipeline > 1:
            pipelines = [
                world.subgroup([layout.rank(each, replica) for each in range(layout.pipeline)])
                for replica in range(layout.replicas)
            ]
            self._schedule = self._build_schedule(pipelines[layout.replica_of(world.rank)].handle)

    def backward(self, batch: Batch, dropout_keys: NDArray[np.uint64], loss_scale: float) -> Tensor:
        """Add to the gradients those of `loss_scale` times the summed loss."""
        with self._arithmetic.gpu_settings(self._device):
            return self._run(batch, dropout_keys, loss_scale)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        with self._arithmetic.gpu_settings(self._device):
            return self._run(batch, np.zeros(len(batch["labels"]), np.uint64), loss_scale=None)

    def _run(
        self, batch: Batch, dropout_keys: NDArray[np.uint64], loss_scale: float | None
    ) -> Tensor:
        """Without a `loss_scale` there is no dropout and no backward pass."""
        inputs = {
            key: torch.as_tensor(batch[key]).to(dtype).to(self._device, non_blocking=True)
            for key, dtype in _INPUT_DTYPES.items()
        }
        inputs["dropout_keys"] = torch.from_numpy(dropout_keys.view(np.int64))
        tokens = inputs.pop("encoder_tokens")
        for stage in self._stages:
            stage.training = loss_scale is not None
            stage.batch_has_padding = not batch["encoder_mask"].all()
        if self._schedule is None:
            return self._run_alone(tokens, inputs, loss_scale)
        # The schedule's loss is the dot product of the rows' losses with this "target".
        row_scales = tokens.new_full((len(tokens),), loss_scale or 0.0, dtype=self._dtype)
        first_stage_inputs = [tokens] if self._position == 0 else []
        run = self._schedule.eval if loss_scale is None else self._schedule.step
        # The outputs are one number a row, so keeping them costs nothing.
        row_losses: Tensor | None = run(*first_stage_inputs, target=row_scales, **inputs)
        return torch.zeros_like(row_scales) if row_losses is None else row_losses.detach()

    def _run_alone(
        self, tokens: Tensor, inputs: dict[str, Tensor], loss_scale: float | None
    ) -> Tensor:
        """One stage holds the whole model, and needs no schedule."""
        (stage,) = self._stages
        microbatch_size = len(tokens) // self._layout.microbatches
        all_losses = []
        for start in range(0, len(tokens), microbatch_size):
            rows = slice(start, start + microbatch_size)
            row_losses = stage(tokens[rows], **{key: value[rows] for key, value in inputs.items()})
            if loss_scale is not None:
                (row_losses.sum() * loss_scale).backward()
            all_losses.append(row_losses.detach())
        return torch.cat(all_losses)

    def _build_schedule(self, process_group: Any) -> Any:
        from torch.distributed import pipelining

        layout = self._layout
        stages: list[Any] = [
            pipelining.PipelineStage(
                stage,
                number,
                len(layout.stages),
                self._device,
                input_args=self._activations_before(layout.stages[number].start),
                output_args=self._activations_before(layout.stages[number].stop),
                group=process_group,
            )
            for number, stage in zip(layout.stages_at(self._position), self._stages, strict=True)
        ]
        # The rows' scales already hold the global token count; torch's scaling would divide again.
        options: dict[str, Any] = {"loss_fn": torch.dot, "scale_grads": False}
        if layout.schedule == "interleaved":
            return pipelining.ScheduleInterleaved1F1B(stages, layout.microbatches, **options)
        if layout.schedule == "gpipe":
            return pipelining.ScheduleGPipe(stages[0], layout.microbatches, **options)
        return pipelining.Schedule1F1B(stages[0], layout.microbatches, **options)

    def _activations_before(self, layer: int) -> tuple[Tensor, ...]:
        """Stand-ins for what a microbatch is just before `layer`.

        Without them torch would infer the shapes by running the stages on uninitialised memory.
        """
        config = self._config
        shape = self._batch_shape
        rows = shape.batch_size // self._layout.replicas // self._layout.microbatches

        def floats(*sizes: int) -> Tensor:
            return torch.empty(rows, *sizes, dtype=self._dtype, device="meta", requires_grad=True)

        if layer == 0:
            return (torch.empty(rows, shape.seq_length, dtype=torch.int64, device="meta"),)
        if layer == config.depth:
            return (floats(),)
        encoder_state = floats(shape.seq_length, config.d_model)
        if layer <= config.encoder.layers:
            return (encoder_state,)
        return floats(shape.target_length, config.d_model), encoder_state
