import contextlib
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import toy_rl
from support.gym_server import gym_server
from support.scripts import EXAMPLES
from support.toy_rl import steps_with, trace_step

from feedline import FeedlineError
from feedline.cli import main

STORED = Path(__file__).parents[1] / "stored/rl_run"


@pytest.fixture
def feedline(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["feedline", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert not end.value.code, printed.err
        return printed.out

    return command


def test_the_example_recipe_runs_with_a_gym_server_and_a_schedule(feedline, model, tmp_path):
    recipe, run = shutil.copy(EXAMPLES / "grpo.toml", tmp_path), tmp_path / "runs/grpo"
    toy_rl.write_rows(tmp_path / "gsm8k.jsonl", toy_rl.task_rows("copy"))
    toy_rl.write_rows(tmp_path / "gym.jsonl", toy_rl.task_rows("add", "gym"))
    with gym_server(lambda *_: (200, {"reward": 0.25})) as server:
        settings = [
            f"model={model}",
            "trl.max_completion_length=2",
            f"sources.gym.reward={server.url}",
            "sources.gym.valid_path=gym.jsonl",
            "schedule=[{step = 1, weights = {gym = 1}}]",
        ]
        options = [f"--set=rl.{setting}" for setting in settings]
        assert feedline("rl", recipe, *options) == f"{run}/checkpoints/step-00000002\n"
    assert server.requests.count("/verify") == 3 * 4 + 25
    lines = toy_rl.read_metrics(run)
    assert [(line["prompts/gym"], line["reward/gym"]) for line in lines] == [(1, 0.25), (2, 0.25)]

    rows = json.loads(feedline("trace", run, "--step", 1, "--json"))["rows"]
    questions = [toy_rl.TASKS["add"][row["documents"][0]["line"] - 1][0] for row in rows]
    assert [row["text"] for row in rows] == questions
    feedline("plot", run, "-o", tmp_path / "curves.svg")
    picture = (tmp_path / "curves.svg").read_text()
    for label in ("reward", "valid_reward", "prompts", "epochs", "gsm8k", "gym"):
        assert f"<!-- {label} -->" in picture


def test_a_recipe_is_traced_and_planned_as_it_then_runs(feedline, model, tmp_path):
    rows = toy_rl.task_rows("copy")
    toy_rl.write_rows(tmp_path / "a.jsonl", [{"question": "1" * 99, "answer": "1"}, *rows])
    (recipe := tmp_path / "recipe.toml").write_text(
        f"[rl]\nmodel = '{model}'\nsteps = 4\nprompts_per_step = 5\noutput_dir = 'run'\n"
        "generations = 2\nsources.a.path = 'a.jsonl'\ntrl.max_completion_length = 1"
    )
    questions = [["trace", "--step", 3], ["trace", "--file", "a.jsonl", "--line", 4], ["plan"]]
    foreseen = [feedline(*question, recipe, "--json") for question in questions]
    feedline("rl", recipe)
    assert [feedline(*question, tmp_path / "run", "--json") for question in questions] == foreseen
    assert len(json.loads(foreseen[1])["steps"]) == 2


def test_damage_to_the_list_of_rows_never_gives_a_traceback(tmp_path):
    run, rng = shutil.copytree(STORED, tmp_path / "run"), random.Random(0)
    whole, refused = (run / "rows.json").read_text(), 0
    for _ in range(150):
        place = rng.randrange(len(whole))
        damage = rng.choice(["", "0", "-1", "9" * 19, "null", "[]", '"', "\\u0000"])
        (run / "rows.json").write_text(whole[:place] + damage + whole[place + 1 :])
        refused += 1
        with contextlib.suppress(FeedlineError):
            assert len(trace_step(str(run), 1)["rows"]) == 4
            assert set(steps_with(str(run), "a.jsonl", 2)) <= {0, 1}
            refused -= 1
    assert 0 < refused < 150


def test_the_stored_run_is_traced_without_torch():
    code = (
        "import json, sys; sys.modules['torch'] = sys.modules['transformers'] = None;"
        "from feedline.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "trace", STORED, "--step", "1", "--json"]
    rows = json.loads(subprocess.check_output(command))["rows"]
    places = [(row["source"], row["documents"][0]["line"]) for row in rows]
    assert places == [("a", 2), ("b", 11), ("a", 5), ("b", 4)]


@pytest.mark.parametrize("name", ["rows.json", "checkpoints/step-00000002/checkpoint.json"])
def test_the_stored_run_is_recognised_and_a_newer_one_refused(tmp_path, monkeypatch, model, name):
    shutil.copytree(STORED, tmp_path / "run")
    (tmp_path / "model").symlink_to(model)
    monkeypatch.chdir(tmp_path)
    tables = json.loads((STORED / "run.json").read_text())["tables"]
    toy_rl.write_rows("a.jsonl", toy_rl.task_rows("copy"))
    toy_rl.write_rows("b.jsonl", toy_rl.task_rows("add"))
    assert toy_rl.run_tables(tables).endswith("step-00000002")
    path = tmp_path / "run" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(FeedlineError, match="Upgrade feedline"):
        toy_rl.run_tables(tables)


@pytest.mark.parametrize(
    "use", ["from feedline.cli import main; main()", "from feedline import MixerGRPOTrainer"]
)
def test_without_the_extra_it_says_what_to_install(use):
    code = f"import sys; sys.modules['torch'] = None; {use}"
    done = subprocess.run([sys.executable, "-c", code, "rl", "r.toml"], capture_output=True)
    assert done.returncode == 1
    assert b'pip install ".[rl]"' in done.stderr
