import itertools

import numpy as np
import pytest
import torch
from support.t5 import padded_batch, tiny_config, whole_network

from feedline import FeedlineError
from feedline.models.bias import attention_bias, relative_buckets
from feedline.models.dropout import Dropout
from feedline.models.t5 import T5
from feedline.order.hashing import subkeys

POSITIONS = ("relative", "learned_absolute")
KINDS = list(itertools.product(POSITIONS, POSITIONS, (False, True)))


def model_of(encoder, decoder, cross, **changes):
    config = tiny_config(encoder, decoder, (2, 2), cross_attention_bias=cross, **changes)
    return T5(whole_network(config))


def test_buckets_are_those_of_megatron_and_the_paper():
    offsets = torch.tensor([-200, -100, -20, -8, -7, -1, 0, 1, 7, 8, 20, 100])
    both_ways = [15, 15, 10, 8, 7, 1, 0, 17, 23, 24, 26, 31]
    assert relative_buckets(offsets, True, 32, 128).tolist() == both_ways
    assert relative_buckets(offsets, False, 32, 128).tolist() == [31, 30, 17, 8, 7, 1, *[0] * 6]


def test_the_cross_attention_bias_is_bidirectional_in_key_minus_query():
    network = whole_network(tiny_config(cross_attention_bias=True))
    table, visible = network.decoder.cross_bias, torch.ones(1, 1, 1, 11, dtype=torch.bool)
    bias = attention_bias(network.config, visible, table, range(2, 7), 11, bidirectional=True)
    for query, key in itertools.product(range(2, 7), range(11)):
        bucket = relative_buckets(torch.tensor(key - query), True, 8, 9)
        assert torch.equal(bias[0, :, query - 2, key], table[bucket])


@pytest.mark.parametrize(("encoder", "decoder", "cross"), KINDS)
def test_padding_and_later_targets_change_no_logit(encoder, decoder, cross):
    model, batch = model_of(encoder, decoder, cross), padded_batch(0)
    logits = model(batch["encoder_tokens"], batch["decoder_tokens"], batch["encoder_mask"])
    for row, length in enumerate(batch["encoder_mask"].sum(1)):
        alone = model(batch["encoder_tokens"][[row], :length], batch["decoder_tokens"][[row], :4])
        torch.testing.assert_close(alone[0], logits[row, :4], atol=1e-12, rtol=0)


@pytest.mark.parametrize(("encoder", "decoder", "cross"), KINDS)
def test_generation_picks_what_teacher_forcing_ranks_first(encoder, decoder, cross):
    # An untied head, or the model would repeat its input token for ever.
    model = model_of(encoder, decoder, cross, tied_head=False, eos_id=28)
    batch = padded_batch(1)
    tokens, mask = batch["encoder_tokens"], batch["encoder_mask"]
    generated = model.generate(tokens, mask, max_new_tokens=10)
    forced = model(tokens, np.pad(generated[:, :-1], ((0, 0), (1, 0))), mask).argmax(-1)
    after_end = (generated == 28).cumsum(1) - (generated == 28).long() > 0
    assert torch.equal(generated, forced.masked_fill(after_end, 0))
    assert len(generated.unique()) > 3


def test_generation_stops_at_the_end_token_and_at_the_last_learned_position():
    tokens = padded_batch(1)["encoder_tokens"][:1]
    endless = model_of("relative", "learned_absolute", False, tied_head=False, eos_id=99)
    generated = endless.generate(tokens, max_new_tokens=50)[0].tolist()
    assert len(generated) == 12
    ending = model_of("relative", "learned_absolute", False, tied_head=False, eos_id=generated[3])
    assert ending.generate(tokens)[0].tolist() == generated[: generated.index(generated[3]) + 1]


def test_a_row_of_nothing_but_padding_gives_finite_logits():
    model = model_of("relative", "relative", True)
    assert model([[0, 0]], [[0]], [[False, False]]).isfinite().all()


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        ([1, 2], None, r"shape \[2\]"),
        ([[1, 2], [3]], None, "padded to one length"),
        ("text", None, "must be numbers"),
        ([[29]], None, "from 0 to 28"),
        ([[1.5]], None, "whole numbers"),
        ([[1] * 13], None, "learned 12 positions"),
        ([[1, 2]], [[1]], "one flag a token"),
    ],
)
def test_tokens_that_the_model_cannot_take_are_refused(tokens, mask, message):
    with pytest.raises(FeedlineError, match=message):
        model_of("learned_absolute", "relative", False).encode(tokens, mask)


def test_dropout_is_unbiased_and_depends_on_row_and_place_only():
    keys, ones = subkeys(1, np.arange(4)), torch.ones(4, 3, 10_001, requires_grad=True)
    dropped = Dropout(0.25, keys).at("here")(ones)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.007)
    assert torch.equal(Dropout(0.25, keys[2:]).at("here")(ones[2:]), dropped[2:])
    for other in (Dropout(0.25, keys).at("there")(ones), dropped.roll(1, 0), dropped.roll(1, 2)):
        both = ((dropped == 0) & (other == 0)).float().mean().item()
        assert both == pytest.approx(0.25**2, abs=0.004)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)
