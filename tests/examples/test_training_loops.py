import json
import re

import numpy as np
import pytest
import torch
from support import toy_rl
from support.loopback import run_ranks
from support.scripts import EXAMPLES, run_example
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

import feedline

RECIPE = """
[data]
seq_length = 12
batch_size = 8
eod_id = 0
eod_mask_loss = true
blend = "1 up 3 down"
"""


@pytest.fixture
def recipe(tmp_path):
    """Documents that count, of uneven lengths, so that the ranks' masks differ."""
    for name, stride in {"up": 1, "down": -1}.items():
        with feedline.TokenWriter(tmp_path / name, dtype="uint16") as writer:
            for number in range(200):
                writer.add_document([*(1 + (number + stride * np.arange(number % 9 + 1)) % 15), 0])
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path / "recipe.toml"


def loss_by_hand(logits_of, batch):
    tokens, labels, mask = (torch.tensor(batch[key]) for key in ("tokens", "labels", "loss_mask"))
    assert torch.equal(tokens[:, 1:], labels[:, :-1]) and not mask.all()
    return cross_entropy(logits_of(tokens)[mask == 1], labels[mask == 1])


def test_the_ddp_loop_resumed_on_more_ranks_equals_one_plain_process(recipe, tmp_path):
    log = tmp_path / "log"
    for ranks, steps in [(2, 3), (4, 6)]:
        arguments = recipe, tmp_path / "saved.pt", "--steps", steps, "--vocab-size", 16
        assert run_ranks(ranks, run_example, "ddp_loop.py", log, *arguments) == [0] * ranks

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(16, 32), torch.nn.Linear(32, 16))
    optimizer, loader = torch.optim.AdamW(model.parameters(), lr=1e-2), feedline.Loader(recipe)
    printed = [line.split() for line in log.read_text().splitlines()]
    assert [int(words[1]) for words in printed] == list(range(6))
    for step, words in enumerate(printed):
        loss = loss_by_hand(model, loader.batch(step))
        assert float(words[3]) == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainers_loss_is_the_one_computed_by_hand_also_after_a_resume(recipe, tmp_path, ranks):
    start, run = toy_rl.write_model(tmp_path / "model"), tmp_path / "run"
    for steps in (2, 3):
        arguments = tmp_path / "log", recipe, start, run, "--steps", steps
        assert run_ranks(ranks, run_example, "hf_trainer.py", *arguments) == [0] * ranks

    logs = json.loads((run / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    for step, folder in [(0, start), (2, run / "checkpoint-2")]:
        model = AutoModelForCausalLM.from_pretrained(folder)
        batch = feedline.Loader(recipe).batch(step)
        loss = loss_by_hand(lambda tokens, model=model: model(tokens).logits, batch)
        assert logs[step]["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.fixture
def run_page():
    """Runs a page's Python blocks, in order, and gives the names that they define."""
    names = {}

    def run(page):
        text = (EXAMPLES.parent / "docs" / page).read_text()
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
        return names

    yield run
    names.clear()  # left to the garbage collector, each DataLoader worker takes 5 s to stop


def test_the_code_on_the_integrations_page_runs(run_page, recipe, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    recipe.write_text(RECIPE + 'split = "8,1,1"')
    provider = run_page("integrations.md")["train_valid_test_datasets_provider"]
    train, valid, test = provider([800, 800, 0])
    assert (len(train), len(valid), test) == (800, 800, None)
    assert train[8 * 5 + 3]["tokens"].tolist() == list(
        feedline.Loader(recipe).batch(5)["tokens"][3]
    )
    assert valid[799]["loss_mask"].any()
    one_pass = provider([800, None, 0])[1]  # as under --full-validation
    valid_batches = feedline.Loader(recipe, split="valid")
    assert len(one_pass) == sum((batch["sample"] >= 0).sum() for batch in valid_batches)


def test_the_code_on_the_samplers_page_runs(run_page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("books.json", "calls.json"):
        toy_rl.write_rows(name, [{"audio_filepath": "a.wav", "duration": 2}])
    paths = set(run_page("sampler.md")["batch"]["audio_filepath"])
    assert paths == {str(tmp_path / "a.wav"), "/audio/calls/a.wav"}
