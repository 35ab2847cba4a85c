"""What `train` and `rl` both promise about their output_dir. Every test runs over both."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import commands, toy_rl
from support.commands import files_in
from support.training import write_project

from feedline import FeedlineError
from feedline.runs.files import open_recipe
from feedline.runs.folder import open_run, start_writing

RL_RECIPE = """
[rl]
model = "model"
steps = 1
prompts_per_step = 2
generations = 2
output_dir = "run"
sources.a = { path = "a*.jsonl", reward = "exact" }
trl.max_completion_length = 1
"""


@dataclass
class Project:
    kind: str
    recipe: Path
    run: Path

    def words(self, steps, source=None):
        return [self.kind, source or self.recipe, "--set", f"{self.kind}.steps={steps}"]

    def train(self, steps, source=None):
        return commands.run(*self.words(steps, source))

    def refusal(self, steps, *more):
        return commands.refusal(*self.words(steps), *more)


def write_recipe(kind, folder):
    folder.mkdir(exist_ok=True)
    if kind == "train":
        write_project(folder)
    else:
        toy_rl.write_model(folder / "model")
        toy_rl.write_rows(folder / "a.jsonl", toy_rl.task_rows("copy"))
        (folder / "recipe.toml").write_text(RL_RECIPE)
    return Project(kind, folder / "recipe.toml", folder / "run")


@pytest.fixture(params=["train", "rl"])
def project(request, tmp_path):
    return write_recipe(request.param, tmp_path)


def saved_steps(run):
    return sorted(int(folder.name.removeprefix("step-")) for folder in run.glob("checkpoints/*"))


def logged_steps(run):
    return [line["step"] for line in toy_rl.read_metrics(run)]


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "checkpoints/step-00005000/model.pth", "data_state.json"]
)
def test_another_programs_output_is_refused_and_kept(project, name):
    (project.run / name).parent.mkdir(parents=True)
    (project.run / name).write_text('{"step": 1}\n')
    assert "Choose another output_dir" in project.refusal(1)
    assert files_in(project.run) == {name: b'{"step": 1}\n'}


@pytest.mark.parametrize("name", ["rows.json", "saving/notes.txt"])
def test_rl_keeps_another_programs_files_under_the_names_that_only_it_uses(tmp_path, name):
    project = write_recipe("rl", tmp_path)
    (project.run / name).parent.mkdir(parents=True)
    (project.run / name).write_text("mine")
    assert "would destroy" in project.refusal(1)
    assert files_in(project.run) == {name: b"mine"}


def test_other_files_in_the_folder_stay_and_no_lock_is_left(project):
    (project.run / "checkpoints/best").mkdir(parents=True)
    for name in ("README.md", "checkpoints/best/model.pth"):
        (project.run / name).write_text("mine")
    project.train(1)
    files = files_in(project.run)
    assert files["README.md"] == files["checkpoints/best/model.pth"] == b"mine"
    assert not [name for name in files if "lock" in name]


def test_a_run_of_the_other_command_is_refused_and_kept(project):
    other = {"train": "rl", "rl": "train"}[project.kind]
    project.run.mkdir()
    run_file = json.dumps({"version": 1, "kind": other, "folder": "/", "tables": {}})
    (project.run / "run.json").write_text(run_file)
    assert f"holds a run of `feedline {other}`" in project.refusal(1)
    assert files_in(project.run) == {"run.json": run_file.encode()}


def test_a_second_run_is_kept_out_while_the_first_writes(project):
    first = open_run(open_recipe(project.recipe), project.kind)
    with start_writing(first, 0, {}) as writer:
        writer.metrics.write({"step": 0})
        before = files_in(project.run)
        assert "Another run is writing" in project.refusal(1)
        assert files_in(project.run) == before
    project.train(1)
    assert saved_steps(project.run) == [1]


def test_a_run_that_was_overtaken_while_it_started_changes_nothing(project):
    slow = open_run(open_recipe(project.recipe), project.kind)
    project.train(1)
    before = files_in(project.run)
    with (
        pytest.raises(FeedlineError, match="while this one was starting"),
        start_writing(slow, 0, {}),
    ):
        pass
    assert files_in(project.run) == before


def test_a_copy_of_a_runs_folder_resumes_in_the_copy(project):
    project.train(1)
    before = files_in(project.run)
    branch = shutil.copytree(project.run, project.run.parent / "branch")
    project.train(2, source=branch)
    assert files_in(project.run) == before
    assert saved_steps(branch) == [1, 2]
    assert logged_steps(branch) == [0, 1]


def test_what_a_killed_run_wrote_past_its_checkpoint_is_cleared_away(project):
    project.train(1)
    (project.run / "checkpoints/step-00000007").mkdir()
    (project.run / "checkpoints/step-00000007/half.safetensors").write_bytes(b"half")
    with (project.run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1}\n{"step": 2}\n{"step": 3, "lo')
    project.train(2)
    assert saved_steps(project.run) == [1, 2]
    assert logged_steps(project.run) == [0, 1]


def test_an_output_that_cannot_be_written_is_refused_before_training_starts(project):
    (project.recipe.parent / "file").write_text("")
    message = project.refusal(1, "--set", f"{project.kind}.output_dir=file/run")
    assert message.startswith("feedline: ")  # and not with the model's description
    assert str(project.recipe.parent / "file") in message


def test_control_characters_in_the_folders_name_are_shown_escaped(project):
    ending = commands.run(*project.words(1), "--set", f'{project.kind}.output_dir="\\u001b[31m"')
    assert "\\x1b[31m/checkpoints/step-00000001" in ending.out
    assert "\x1b" not in ending.out + ending.err


def test_an_rl_recipes_folder_is_never_taken_for_a_glob(tmp_path):
    project = write_recipe("rl", tmp_path / "exp[1]")
    (tmp_path / "exp1").mkdir()
    toy_rl.write_rows(tmp_path / "exp1/a.jsonl", toy_rl.task_rows("add"))
    project.train(1)
    (read,) = json.loads((project.run / "rows.json").read_text())["sources"]["a"]["files"]
    assert read == {"file": str(tmp_path / "exp[1]/a.jsonl"), "runs": [[1, 10]]}


def test_a_model_found_only_in_the_working_directory_is_used_with_a_warning(
    project, tmp_path, monkeypatch
):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    if project.kind == "train":
        project.train(1)
        project.run.rename(elsewhere / "model")
        data, _, rest = project.recipe.read_text().partition("[model]")
        train = rest[rest.index("[train]") :]
        project.recipe.write_text(f'{data}[model]\npretrained = "model"\n{train}')
    else:
        (tmp_path / "model").rename(elsewhere / "model")
    monkeypatch.chdir(elsewhere)
    with pytest.warns(UserWarning, match="model is not beside the recipe"):
        project.train(1)
    assert saved_steps(project.run) == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
@pytest.mark.parametrize("largest_file", [1500, 20_000], ids=["metrics", "checkpoint"])
def test_a_write_that_fails_names_its_file_and_the_run_then_resumes(project, largest_file):
    """A limit on a file's size stands for a full disk: both make a write fail half-way."""
    import resource

    project.train(1)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, usual[1]))
    try:
        message = project.refusal(12)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "Traceback" not in message
    assert str(project.run) in message.partition("feedline: ")[2]
    project.train(2)
    assert logged_steps(project.run) == [0, 1]
