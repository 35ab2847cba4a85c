"""Tiny models and batches, and one process's training written out in plain torch."""

import functools

import numpy as np
import torch

from feedline.models.config import Side, T5Config
from feedline.models.dropout import Dropout
from feedline.models.network import Network, initial_value
from feedline.order.hashing import derive_key, subkeys
from feedline.training.layout import BatchShape

SHAPES = BatchShape(batch_size=12, seq_length=11, target_length=7)
SEED = 5
T5_BASE = T5Config(
    vocab_size=32128,
    d_model=768,
    d_ff=3072,
    heads=12,
    d_head=64,
    encoder=Side(12),
    decoder=Side(12),
)


def tiny_config(encoder="relative", decoder="relative", layers=(4, 5), **changes):
    def side(depth, positions):
        return Side(depth, positions, None if positions == "relative" else 12)

    sizes = dict(vocab_size=29, d_model=8, d_ff=12, heads=2, d_head=3, buckets=8, max_distance=9)  # noqa: C408
    return T5Config(
        encoder=side(layers[0], encoder), decoder=side(layers[1], decoder), **sizes | changes
    )


def whole_network(config, dtype=torch.float64):
    network = Network(config, range(config.depth)).to(dtype)
    network.fill(functools.partial(initial_value, config, SEED))
    return network


def padded_batch(step, shapes=SHAPES):
    """Rows of very different lengths, so that microbatches and replicas differ in token count."""
    random, rows = np.random.default_rng(step), shapes.batch_size

    def mask(length):
        return np.arange(length) < np.sort(random.integers(1, length + 1, (rows, 1)), axis=0)

    labels = random.integers(2, 29, (rows, shapes.target_length))
    return {
        "encoder_tokens": random.integers(2, 29, (rows, shapes.seq_length)),
        "encoder_mask": mask(shapes.seq_length),
        "decoder_tokens": np.pad(labels[:, :-1], ((0, 0), (1, 0))),
        "labels": labels,
        "loss_mask": mask(shapes.target_length).astype(np.float32),
    }


def mean_loss(network, batch, step):
    """The whole batch in one pass: no stages, microbatches or buffers."""
    config, batch = network.config, {key: torch.as_tensor(value) for key, value in batch.items()}
    keys = subkeys(derive_key(SEED, "dropout", step), np.arange(len(batch["labels"])))
    dropout, mask = Dropout(config.dropout, keys), batch["encoder_mask"]
    x = network.run_encoder(batch["encoder_tokens"], mask, range(config.encoder.layers), dropout)
    x = network.run_decoder(batch["decoder_tokens"], x, mask, range(config.decoder.layers), dropout)
    labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
    return torch.nn.functional.cross_entropy(network.logits(x).flatten(0, 1), labels.flatten())
