"""Cutting a model's layers into pipeline stages of nearly equal load.

A stage's load is its share of the model's compute or of its parameters, whichever is larger: the
slowest stage sets the pace, and the largest decides whether the model fits.
"""

import itertools
from dataclasses import dataclass

from feedline.models.config import T5Config


def possible_splits(config: T5Config, stage_count: int) -> range:
    """The numbers of encoder stages that leave every stage a layer."""
    fewest = max(1, stage_count - config.decoder.layers)
    most = min(stage_count - 1, config.encoder.layers)
    return range(fewest, most + 1)


def balanced_stages(
    config: T5Config, stage_count: int, split_rank: int | None, seq_length: int, target_length: int
) -> tuple[range, ...]:
    """Each stage's layers. `split_rank`, the number of encoder stages, is chosen if it is None."""
    if stage_count == 1:
        return (range(config.depth),)
    loads = _Loads(config, seq_length, target_length)
    encoder = range(config.encoder.layers)
    decoder = range(config.encoder.layers, config.depth)
    splits = possible_splits(config, stage_count) if split_rank is None else [split_rank]
    choices = [
        (*loads.cut(encoder, split), *loads.cut(decoder, stage_count - split)) for split in splits
    ]
    return min(choices, key=lambda stages: max(map(loads.of, stages)))


@dataclass(frozen=True)
class _Costs:
    """Of each kind of part of a model, in multiplications for one row or in parameters."""

    encoder_layer: int
    decoder_layer: int
    vocabulary_matrix: int  # the word embeddings, or the head

    def share(self, config: T5Config, stage: range, vocabulary_matrices: int) -> float:
        in_encoder = stage.start < config.encoder.layers
        layer = self.encoder_layer if in_encoder else self.decoder_layer
        whole_model = (
            config.encoder.layers * self.encoder_layer
            + config.decoder.layers * self.decoder_layer
            + self.vocabulary_matrix
        )
        return (len(stage) * layer + vocabulary_matrices * self.vocabulary_matrix) / whole_model


class _Loads:
    def __init__(self, config: T5Config, seq_length: int, target_length: int) -> None:
        self._config = config
        attention_width = config.heads * config.d_head
        projection = config.d_model * attention_width  # one of an attention's four
        feed_forward = config.d_model * config.d_ff * (2 if config.activation == "relu" else 3)
        vocabulary_matrix = config.d_model * config.vocab_size
        self._parameters = _Costs(
            encoder_layer=4 * projection + feed_forward,
            decoder_layer=8 * projection + feed_forward,
            vocabulary_matrix=vocabulary_matrix,
        )
        per_input_token = 4 * projection + feed_forward + 2 * attention_width * seq_length
        attended_by_decoder = seq_length + target_length
        per_target_token = 6 * projection + feed_forward + 2 * attention_width * attended_by_decoder
        cross_keys_and_values = 2 * seq_length * projection
        self._compute = _Costs(
            encoder_layer=seq_length * per_input_token,
            decoder_layer=target_length * per_target_token + cross_keys_and_values,
            vocabulary_matrix=target_length * vocabulary_matrix,
        )

    def of(self, stage: range) -> float:
        config = self._config
        has_head = int(stage.stop == config.depth)
        has_embeddings = int(stage.start in (0, config.encoder.layers))
        matrices = max(has_embeddings, has_head) if config.tied_head else has_embeddings + has_head
        # Looking embeddings up costs no compute to speak of.
        compute = self._compute.share(config, stage, has_head)
        return max(compute, self._parameters.share(config, stage, matrices))

    def cut(self, layers: range, stage_count: int) -> list[range]:
        """Start with a layer a stage, and give each further one to the stage that minds least."""
        sizes = [1] * stage_count

        def load_if_grown(stage: int) -> float:
            size = sizes[stage] + 1
            if stage == 0:
                start = layers.start
            elif stage == stage_count - 1:
                start = layers.stop - size
            else:  # an inner stage holds no vocabulary matrix, and costs the same anywhere inside
                start = layers.stop - size - 1
            return self.of(range(start, start + size))

        for _ in range(len(layers) - stage_count):
            sizes[min(range(stage_count), key=load_if_grown)] += 1
        bounds = itertools.accumulate(sizes, initial=layers.start)
        return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
