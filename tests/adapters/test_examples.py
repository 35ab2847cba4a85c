import ast
import json
import runpy
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed.checkpoint as dcp
from support import adapters, toy_rl
from support.commands import run
from support.scripts import EXAMPLES, run_example

from feedline import Loader

TORCHTITAN = Path(sys.prefix, "torchtitan")


def test_the_fine_tuning_example_lowers_the_held_out_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = toy_rl.write_model(tmp_path / "model")
    Path("template.jinja").write_text(adapters.TEMPLATE)
    turns = [{"role": "user", "content": "1+2"}, {"role": "assistant", "content": "3"}]
    toy_rl.write_rows("chats.jsonl", [{"messages": turns}] * 200)
    toy_rl.write_rows("text.jsonl", [{"text": "0123456789"}] * 100)
    common = "--tokenizer", model, "--pack", 32, "--workers", 1
    chat = "--chat", "--chat-template", "template.jinja"
    run("prepare", "chats.jsonl", "-o", "data/chats", *common, *chat)
    run("prepare", "text.jsonl", "-o", "data/text", *common)
    recipe = (EXAMPLES / "finetune_chats.toml").read_text()
    Path("recipe.toml").write_text(recipe.replace("512", "32"))
    monkeypatch.setattr(sys, "argv", [])

    run_example("finetune_chats.py", "printed", "recipe.toml", model)

    [checkpoint] = Path("runs/chats").glob("checkpoint-*")
    before = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"][0]
    after = ast.literal_eval(Path("printed").read_text().splitlines()[-1])
    for key in ("eval_chats_loss", "eval_text_loss"):
        assert after[key] < before[key] - 0.05
    assert Path("runs/chats/model.safetensors").exists()


@pytest.mark.skipif(not TORCHTITAN.exists(), reason="`make test` unpacks torchtitan")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchtitan_builds_the_dataloader_and_checkpoints_it(make_recipe, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TORCHTITAN)
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.config import TrainingConfig

    with_recipe = runpy.run_path(str(EXAMPLES / "torchtitan_data.py"))["with_recipe"]
    recipe = tmp_path / "recipe.toml"
    table = "[data]\nseq_length = 12\nbatch_size = 8\neod_id = 0\nreset_position_ids = true\n"

    def build(more):
        recipe.write_text(table + more)
        config = with_recipe(SimpleNamespace(training=TrainingConfig()), recipe)
        assert (config.training.global_batch_size, config.training.seq_len) == (8, 12)
        return config.dataloader.build(  # with the arguments that its Trainer passes
            dp_world_size=1,
            dp_rank=0,
            tokenizer=None,
            seq_len=12,
            local_batch_size=4,
            snapshot_every_n_steps=None,
        )

    first = build('sources.up.path = "up"')
    assert isinstance(first, BaseDataLoader)
    list(islice(first, 4))
    dcp.save({"dataloader": first}, checkpoint_id=tmp_path / "saved")
    state = Loader(recipe).state_dict(step=2)
    resumed = build('sources.up.path = "up"\nsources.down.path = "down"')
    dcp.load({"dataloader": resumed}, checkpoint_id=tmp_path / "saved")
    expected = Loader(recipe)
    expected.load_state_dict(state)
    inputs, labels = next(iter(resumed))
    served = {"tokens": inputs["input"], "position_ids": inputs["positions"], "labels": labels}
    for key, rows in served.items():
        assert rows.tolist() == expected.batch(2)[key][:4].tolist()
    with pytest.raises(ValueError, match="one batch size"):
        build('sources.up.path = "up"\nschedule = [{ step = 5, batch_size = 16 }]')
