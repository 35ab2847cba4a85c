"""A packed batch of chats teaches a model exactly what its conversations do one by one."""

import random

import pytest
import torch
from support import chats
from support.chats import assistant, user
from support.commands import run, sentences
from transformers import LlamaConfig, LlamaForCausalLM

import feedline

LENGTH = 384


def conversations(count):
    draw = random.Random(0)
    texts = iter(sentences(6 * count, longest=4))
    for _ in range(count):
        roles = [user, assistant] * draw.randint(1, 3)
        yield {"messages": [role(next(texts)) for role in roles]}


def with_gradients(model, loss):
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def one_by_one(model, tokenizer, records, template):
    """The mean loss of all answers' tokens, from transformers' own template and mask."""
    total = 0
    count = 0
    for record in records:
        ids, mask = map(torch.tensor, chats.by_transformers(tokenizer, record, template))
        logits = model(input_ids=ids[None]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
        total += (losses * mask[1:]).sum()
        count += mask[1:].sum()
    return with_gradients(model, total / count)


def packed(model, batch, **bounds):
    logits = model(input_ids=batch["tokens"], use_cache=False, **bounds).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
    return with_gradients(model, (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum())


def mask_from(cu_seqlens):
    """A position sees those before it in its own piece. (rows, 1, L, L)"""
    places = torch.arange(LENGTH)
    piece = (places[None, :, None] >= cu_seqlens[:, None, :]).sum(-1)
    return ((piece[:, :, None] == piece[:, None, :]) & (places[:, None] >= places))[:, None]


@pytest.mark.parametrize("template", ["llama3", "llama3_training"])
def test_loss_and_gradients_equal_those_of_the_conversations_one_by_one(tmp_path, template):
    folder = chats.write_tokenizer(tmp_path / "model", "Llama 3", chats.template_text(template))
    records = list(conversations(12))
    path = chats.write_jsonl(tmp_path / "chats.jsonl", records)
    prefix = tmp_path / "data"
    run(
        "prepare",
        path,
        "-o",
        prefix,
        "--tokenizer",
        folder,
        "--chat",
        "--pack",
        LENGTH,
        "--workers",
        1,
    )
    rows = prefix.with_suffix(".bin").stat().st_size // (2 * LENGTH)
    assert rows <= len(records) // 2
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f'[data]\nseq_length = {LENGTH}\nbatch_size = {rows}\nsources.chats = {{ path = "data" }}\n'
    )
    batch = {key: torch.tensor(value) for key, value in feedline.Loader(recipe).batch(0).items()}

    tokenizer = chats.load_with_transformers(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.3, **sizes
    )
    model = LlamaForCausalLM(config).double()
    expected = one_by_one(model, tokenizer, records, chats.template_text("llama3_training"))

    def agreeing(**bounds):
        pairs = zip(packed(model, batch, **bounds), expected, strict=True)
        return [torch.allclose(ours, theirs, rtol=1e-4, atol=1e-6) for ours, theirs in pairs]

    assert all(agreeing(position_ids=batch["position_ids"]))
    assert all(agreeing(attention_mask=mask_from(batch["cu_seqlens"])))
    assert not any(agreeing())
