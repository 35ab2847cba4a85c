"""Two ranks with accumulation are killed, and one goes on with other weights and a new source."""

import json
import signal

import pytest
import torch
from support import adapters, toy_rl
from support.commands import run
from support.loopback import run_ranks

from feedline import Loader

SAVED_AT, KILLED_AT, STEPS = 3, 4, 6

RECIPE = """
[data]
seq_length = 24
batch_size = 8
reset_position_ids = true
sources.chats = {{ path = "chats", weight = {chats} }}
sources.text = {{ path = "text", weight = 2 }}
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Packed chats, packed text and plain text, with a recipe for before and after the kill."""
    folder = tmp_path_factory.mktemp("data")
    tokenizer = toy_rl.write_model(folder / "tokenizer")
    (folder / "template.jinja").write_text(adapters.TEMPLATE)
    turns = [
        [{"role": "user", "content": f"{n}+{n**2}"}, {"role": "assistant", "content": f"{n**3}"}]
        for n in range(60)
    ]
    toy_rl.write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in turns])
    toy_rl.write_rows(folder / "text.jsonl", [{"text": str(7 ** (n % 17))} for n in range(60)])
    chat = "--chat", "--chat-template", folder / "template.jinja"
    jobs = [
        ("chats", "chats", *chat, "--pack", 24),
        ("text", "text", "--pack", 24),
        ("text", "new"),
    ]
    for rows, name, *options in jobs:
        common = "-o", folder / name, "--tokenizer", tokenizer, "--workers", 1
        run("prepare", folder / f"{rows}.jsonl", *common, *options)
    (folder / "before.toml").write_text(RECIPE.format(chats=3))
    new_source = 'sources.new = { path = "new", weight = 1 }'
    (folder / "after.toml").write_text(RECIPE.format(chats=1) + new_source)
    return folder


@pytest.fixture(scope="module")
def by_hand(data):
    """Each step's batch, loss and gradient in one process that runs each document by itself."""
    model = adapters.new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=adapters.LR)
    before = Loader(data / "before.toml")
    after = Loader(data / "after.toml")
    after.load_state_dict(before.state_dict(step=SAVED_AT))
    steps = []
    for step in range(STEPS):
        batch = (before if step < SAVED_AT else after).batch(step)
        loss = adapters.mean_loss(model, batch)
        loss.backward()
        steps.append((batch, loss.item(), adapters.gradient(model.parameters())))
        optimizer.step()
        optimizer.zero_grad()
    first = steps[0][0]
    assert len(set(first["loss_mask"].reshape(4, -1).sum(axis=1))) > 2  # of each microbatch
    assert first["position_ids"][:, 1:].min() == 0
    return steps


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("kind", ["fsdp", "trainer", "lightning", "accelerate"])
def test_a_killed_run_goes_on_as_one_process_would(data, by_hand, tmp_path, kind):
    adapters.new_model().save_pretrained(tmp_path / "model")
    first = kind, data / "before.toml", tmp_path, STEPS, KILLED_AT
    assert run_ranks(2, adapters.train_watched, *first) == [-signal.SIGKILL] * 2
    second = kind, data / "after.toml", tmp_path, STEPS, None
    assert run_ranks(1, adapters.train_watched, *second) == [0]

    own, other = lines(tmp_path / "updates-0"), lines(tmp_path / "updates-1")
    updates = [*zip(own[:SAVED_AT], other, strict=False), *zip(own[KILLED_AT:])]
    for ranks, (batch, loss, gradient) in zip(updates, by_hand, strict=True):
        assert sum(rank["microbatches"] for rank in ranks) == 4
        assert [row for rank in ranks for row in rank["rows"]] == batch["tokens"].tolist()
        tokens = sum(rank["tokens"] for rank in ranks)
        assert sum(rank["loss"] for rank in ranks) / tokens == pytest.approx(loss, abs=1e-4)
        torch.testing.assert_close(torch.tensor(ranks[0]["gradient"]), gradient, atol=1e-4, rtol=0)

    losses = [loss for _, loss, _ in by_hand]
    if kind == "trainer":
        state = json.loads((tmp_path / f"run/checkpoint-{STEPS}/trainer_state.json").read_text())
        assert [logs["loss"] for logs in state["log_history"]] == pytest.approx(losses, abs=1e-4)
    if kind in ("fsdp", "accelerate"):
        printed = [line.split() for line in (tmp_path / "printed").read_text().splitlines()]
        latest = {int(words[1]): float(words[3]) for words in printed}
        assert list(latest.values()) == pytest.approx(losses, abs=1e-4)
    else:
        assert "new" in run("plan", tmp_path / "run").out
        for step in (1, STEPS - 1):
            rows = toy_rl.trace_step(tmp_path / "run", step)["rows"]
            assert [row["sample"] for row in rows] == by_hand[step][0]["sample"].tolist()


def test_two_ranks_validate_each_source_as_one_process_would(make_recipe, tmp_path):
    assert run_ranks(2, adapters.validate_in_both_trainers, make_recipe(), tmp_path) == [0, 0]
