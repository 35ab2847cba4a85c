"""The example recipes, on small stand-ins for their data."""

import shutil
from pathlib import Path

import pytest
from support.training import metrics, train, write_counting

from feedline.runs.files import open_recipe
from feedline.training.planning import plan_training

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("launched", "replicas"), [(None, 1), (16, 4)])
def test_the_pretraining_recipe_plans_four_stages_on_any_launch(tmp_path, launched, replicas):
    for name in ("web", "books"):
        write_counting(tmp_path / "data" / name, 1)
    recipe = shutil.copy(EXAMPLES / "pretrain_t5.toml", tmp_path)
    layout = plan_training(
        open_recipe(recipe, ["data.tokenizer=google-t5/t5-small"]), launched
    ).layout
    assert (len(layout.stages), layout.replicas) == (4, replicas)


def test_the_fine_tuning_recipe_trains_t5_small(tmp_path):
    (tmp_path / "data").mkdir()
    line = '{"question": "What is 3 + 4?", "answer": "It is 7."}\n'
    (tmp_path / "data" / "gsm8k.jsonl").write_text(line * 20)
    short = ("data.seq_length=16", "data.target_length=8", "data.batch_size=2", "train.steps=3")
    train(shutil.copy(EXAMPLES / "finetune_t5.toml", tmp_path), *short)
    lines = metrics(tmp_path / "runs" / "finetune")
    shutil.rmtree(tmp_path / "runs")  # 700 MB
    assert lines[-1]["valid_loss/gsm8k"] < lines[0]["loss"] / 2 < 4
