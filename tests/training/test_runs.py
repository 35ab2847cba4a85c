"""Whole runs, from the recipe to the files that they leave."""

import collections
import json
import math
import re
import shutil

import pytest
import torch
from support import commands
from support.training import WORDS, drawn, metrics, train, write_pairs, write_tokenizer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import feedline
from feedline import FeedlineError

SEQ2SEQ = (
    "data.objective=seq2seq",
    "data.seq_length=8",
    "data.target_length=4",
    'data.sources={ pairs = { path = "pairs.jsonl" } }',
)


def test_the_loss_falls_on_four_stages_and_tensorboard_has_the_same_numbers(recipe, run):
    train(recipe, "parallel.pipeline=4", "train.steps=30", "train.eval_every=20")
    lines = metrics(run)
    assert [line["step"] for line in lines] == list(range(30))
    assert [line["step"] for line in lines if "valid_loss" in line] == [19, 29]
    assert lines[-1]["valid_loss"] < 0.7 * lines[0]["loss"]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    losses = [line["loss"] for line in lines]
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses)


@torch.no_grad()
def test_validation_is_each_sources_loss_on_its_first_samples_without_dropout(recipe, run):
    train(recipe, "parallel.pipeline=2", "parallel.data_parallel=2")
    model, losses = feedline.load_model(run), collections.defaultdict(list)
    for batch in (loader := feedline.Loader(recipe, split="valid")):
        logits = model(batch["encoder_tokens"], batch["decoder_tokens"])
        for row, sample in enumerate(batch["sample"]):
            if 0 <= sample < 16:
                loss = torch.nn.functional.cross_entropy(
                    logits[row], torch.tensor(batch["labels"][row])
                )
                losses[loader.sources[batch["source"][row]]].append(loss.item())
    assert len(loader) > 4
    for name in ("up", "down"):
        assert metrics(run)[-1][f"valid_loss/{name}"] == pytest.approx(sum(losses[name]) / 16)


def test_a_policy_sees_the_validation_losses(recipe, run):
    (recipe.parent / "policy.py").write_text(
        "def choose(context):\n"
        "    return {'up': 0, 'down': 8} if 'up' in context.feedback else {'up': 8, 'down': 0}\n"
    )
    sources = 'data.sources={ up = { path = "up" }, down = { path = "down" } }'
    train(recipe, sources, "data.policy=policy.py:choose", "parallel.pipeline=2")
    assert [drawn(run, step) for step in (2, 3)] == [{"up": 8}, {"down": 8}]


def test_a_model_learns_pairs_from_pretrained_weights_and_counts_the_cut_rows(recipe, run):
    write_pairs(recipe.parent / "pairs.jsonl")
    train(recipe, *SEQ2SEQ, "train.output_dir=base", "train.steps=60", "model.dropout=0")
    recipe.write_text(pretrained_from("base", recipe))
    train(recipe, *SEQ2SEQ, "train.steps=40", "train.lr=0.003", "parallel.pipeline=2")
    assert metrics(run)[0]["loss"] < 0.2 * metrics(recipe.parent / "base")[0]["loss"]
    assert feedline.load_model(run).generate([[4, 3, 6, 1]]).tolist() == [[4, 4, 1]]
    loader = feedline.Loader(run)
    cut = [int((loader.batch(step)["input_cut"] > 0).sum()) for step in range(40)]
    assert [line["truncated/inputs"] for line in metrics(run)] == cut
    assert any(cut)


def test_data_and_run_may_be_on_s3(recipe, run, s3):
    s3.upload(recipe.parent)
    remote = (f"{s3.url}/recipe.toml", "parallel.pipeline=2", "train.keep_checkpoints=1")
    train(*remote, "train.steps=3")
    train(*remote)
    train(recipe, "parallel.pipeline=2")
    assert metrics(f"{s3.url}/run") == metrics(run)
    kept = {key.split("/")[2] for key in s3.keys() if "checkpoints" in key}  # noqa: SIM118
    assert kept == {"step-00000006"}
    there, here = (feedline.load_model(folder).state_dict() for folder in (f"{s3.url}/run", run))
    torch.testing.assert_close(there, here, atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_trace_command(recipe, run):
    with pytest.raises(FeedlineError, match="the run stopped") as failure:
        train(recipe, "parallel.pipeline=2", "train.lr=1e30", "train.save_every=1")
    *good, bad = metrics(run)
    assert str(failure.value).endswith(f"feedline trace {run} --step {bad['step']}")
    assert None in (bad["loss"], bad["grad_norm"])
    assert all(math.isfinite(line["loss"]) for line in good)
    assert max(path.name for path in (run / "checkpoints").iterdir()).endswith(f"0{bad['step']}")
    assert drawn(run, bad["step"]) == {"up": 6, "down": 2}


def test_skipped_steps_are_not_trained_on_and_still_let_the_run_save(recipe, run):
    train(recipe, "data.skip_steps=[[2, 4]]", "train.save_every=3")
    assert [line["step"] for line in metrics(run)] == [0, 1, 4, 5]
    assert len(list((run / "checkpoints").iterdir())) == 2


def test_a_run_goes_on_at_a_new_length_and_its_plan_counts_the_tokens_of_both(recipe, run):
    def tokens(*arguments):
        plan = json.loads(commands.run("plan", *arguments, "--json").out)
        return sum(source["tokens"] for source in plan["sources"])

    train(recipe, "train.steps=2")
    before = drawn(run, 1)
    longer = ["data.seq_length=32", "train.steps=3"]
    with pytest.raises(FeedlineError, match="on_new_length"):
        train(recipe, *longer)
    train(recipe, *longer, "data.on_new_length=restart")
    assert [line["step"] for line in metrics(run)] == [0, 1, 2]
    assert drawn(run, 1) == before
    # With 15% noise in spans of 3, inputs of 16 and 32 tokens are made from 17 and 34.
    assert tokens(run) == 2 * 8 * 17 + 8 * 34


def test_a_run_ends_with_its_data_and_saves(recipe, run):
    ending = train(recipe, "data.sources.up.max_epochs=1", "train.steps=500")
    assert 30 < ending.steps == len(metrics(run)) < 50
    assert ending.checkpoint.endswith(f"0{ending.steps}")
    assert "valid_loss" in metrics(run)[-1]


def test_an_id_outside_the_vocabulary_on_one_replica_ends_all_with_its_message(recipe):
    with feedline.TokenWriter(recipe.parent / "down", dtype="uint16") as writer:
        for _ in range(10):
            writer.add_document([999] * 100)
    with pytest.raises(FeedlineError, match=r"token id 999.*\n  feedline trace"):
        train(recipe, "parallel.data_parallel=4")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.objective=causal", "trains a T5"),
        ("parallel.pipeline=7", "This would work: pipeline = 6"),
        ("model.vocab_size=50", "the data needs 143"),
        ("model.pretrained=x", "Remove from .model.: d_model"),
        ('model.encoder={ positions = "learned_absolute", max_length = 8 }', "8 learned positions"),
        ("train.warmup=3", 'Did you mean "warmup_steps"'),
        ("model.d_model=16777216", "does not fit in memory"),
    ],
)
def test_a_recipe_that_cannot_run_is_refused_and_leaves_nothing(recipe, run, setting, message):
    with pytest.raises(FeedlineError, match=message):
        train(recipe, setting)
    assert not run.exists()


def test_a_pipeline_that_runs_out_of_memory_gets_advice(recipe):
    write_pairs(recipe.parent / "pairs.jsonl")
    rows = ("data.seq_length=1000000", "data.batch_size=2")  # attention would take terabytes
    with pytest.raises(FeedlineError, match=r"^The model or a microbatch does not fit in memory"):
        train(recipe, *SEQ2SEQ, *rows, "parallel.pipeline=2")


@pytest.mark.parametrize(
    ("words", "message"),
    [([*WORDS, "more"], "has room for 143"), (["The", *WORDS[1:]], "other ids than")],
)
def test_data_of_another_tokenizer_does_not_fit_a_pretrained_model(recipe, words, message):
    train(recipe, "train.output_dir=base", "train.steps=1")
    write_tokenizer(recipe.parent / "tokenizer", words=words)
    recipe.write_text(pretrained_from("base", recipe))
    with pytest.raises(FeedlineError, match=message):
        train(recipe)


@pytest.mark.parametrize(("theirs", "ours"), [(100, 0), (0, 100)])
def test_sentinels_with_other_ids_than_the_pretrained_models_are_refused(recipe, theirs, ours):
    """T5's tokenizer.json numbers them downwards. Its spiece.model has none, so they go upwards."""
    write_tokenizer(recipe.parent / "tokenizer", sentinels=theirs)
    train(recipe, "train.output_dir=base", "train.steps=1")
    recipe.write_text(pretrained_from("base", recipe))
    train(recipe, "train.output_dir=same", "train.steps=1")
    write_tokenizer(recipe.parent / "tokenizer", sentinels=ours)
    with pytest.raises(FeedlineError, match=r"<extra_id_0> is id (43 .* 142|142 .* 43) "):
        train(recipe)


def test_a_bad_record_in_mid_run_names_the_setting_that_lets_the_run_go_on(recipe, run):
    write_pairs(path := recipe.parent / "pairs.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:20], '{"input": "w0"}\n', *lines[21:]]))
    settings = (*SEQ2SEQ, "data.shuffle=none", "train.save_every=1", "train.steps=4")
    with pytest.raises(FeedlineError, match=r"line 21: .* skip_steps = \[\[2, 3\]\]"):
        train(recipe, *settings)
    train(recipe, *settings, "data.skip_steps=[[2, 3]]")
    assert [line["step"] for line in metrics(run)] == [0, 1, 3]


def test_a_resume_needs_the_same_pretrained_setting_but_not_its_files(recipe, run):
    train(recipe, "train.output_dir=base", "train.steps=1")
    train(recipe, "train.output_dir=other", "train.steps=2")
    recipe.write_text(pretrained_from("./base", recipe))
    train(recipe, "train.output_dir=unbroken")
    train(recipe, "train.steps=3")
    with pytest.raises(FeedlineError, match=r'started from pretrained = "\./base"'):
        train(recipe, "model.pretrained=other")
    shutil.rmtree(recipe.parent / "base")
    train(recipe)
    assert metrics(run) == metrics(recipe.parent / "unbroken")


def test_a_run_without_validation_samples_says_so(recipe, capsys):
    train(recipe, "train.steps=1", "data.split=9999,1")
    assert "No validation" in capsys.readouterr().err


def pretrained_from(source, recipe):
    table = f'[model]\npretrained = "{source}"\n[train]'
    return re.sub(r"(?s)\[model\].*\[train\]", table, recipe.read_text())
