"""Counting what a training step would ask of a GPU, on a machine without one.

The step runs on torch's "meta" device, whose tensors have shapes and no values. The model treats
it as it does a GPU. An operation is one call that would launch a kernel, so views and allocations
are left out. A wait is anything that would stop the host until the GPU has caught up.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from feedline.ranks.world import World
from feedline.recipe.training import ParallelTable, TrainTable
from feedline.training.layout import plan_layout
from feedline.training.learner import Learner

aten = torch.ops.aten
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view")
_SHAPED_BY_VALUES = ("nonzero", "masked_select", "masked_scatter", "index")


@dataclass
class Counts:
    operations: int = 0
    waits: int = 0
    waits_in_microbatches: int = 0


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        inputs = [value for value in tree_leaves(args) if isinstance(value, torch.Tensor)]
        reads_gpu = any(tensor.is_meta for tensor in inputs)
        if reads_gpu and name == "_local_scalar_dense":
            self.counts.waits += 1
            return 1.0
        result = function(*args, **kwargs)
        outputs = [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
        if not reads_gpu and not any(tensor.is_meta for tensor in outputs):
            return result
        is_blocking_upload = name == "_to_copy" and not reads_gpu and not kwargs.get("non_blocking")
        if is_blocking_upload or name in _SHAPED_BY_VALUES:
            self.counts.waits += 1
        if not function.is_view and not name.startswith(_NO_KERNEL):
            self.counts.operations += 1
        return result


class _FusedAttention(TorchFunctionMode):
    """The kernel that a GPU takes for a bias. The meta device would spell it out in many steps."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        queries, keys, values = args
        bias = kwargs["attn_mask"]
        if bias is not None:
            bias = bias.expand(*queries.shape[:3], keys.shape[2])
        fused = aten._scaled_dot_product_efficient_attention
        return fused(queries, keys, values, bias, True, kwargs["dropout_p"], scale=1.0)[0]


def random_batch(shape, vocab_size, padded=False, seed=0):
    """With `padded`, a row's real tokens are from half to all of its length."""
    random = np.random.default_rng(seed)

    def mask(length):
        real = random.integers(length // 2 if padded else length, length + 1, (shape.batch_size, 1))
        return np.arange(length) < real

    labels = random.integers(2, vocab_size, (shape.batch_size, shape.target_length))
    return {
        "encoder_tokens": random.integers(2, vocab_size, (shape.batch_size, shape.seq_length)),
        "encoder_mask": mask(shape.seq_length),
        "decoder_tokens": np.pad(labels[:, :-1], ((0, 0), (1, 0))),
        "labels": labels,
        "loss_mask": mask(shape.target_length).astype(np.float32),
    }


def count_step(config, shape, microbatches=1, padded=False):
    """Of one whole step in fp32, the optimizer's update included."""
    layout = plan_layout(ParallelTable(microbatches=microbatches), config, shape)
    train = TrainTable(steps=1, output_dir="unused")
    learner = Learner(config, layout, shape, train, 0, World(device=torch.device("meta")))
    counter = Counter()
    run_microbatches = learner.pipeline.backward

    def counting_backward(*arguments):
        before = counter.counts.waits
        losses = run_microbatches(*arguments)
        counter.counts.waits_in_microbatches += counter.counts.waits - before
        return losses

    learner.pipeline.backward = counting_backward
    batch = random_batch(shape, config.vocab_size, padded)
    with _FusedAttention(), counter:
        learner.update(learner.compute_gradients(batch, 0), 0)
    return counter.counts
