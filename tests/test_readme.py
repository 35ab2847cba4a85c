"""The manual's commands and code, as written, and the links between the pages."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support.commands import FEEDLINE, jsonl, run, sentences
from support.counting import write_counting

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_goes_from_text_to_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("web", "code")):
        Path(name).mkdir()
        Path(name, "0.jsonl").write_bytes(jsonl(sentences(300, seed)))
    Path("recipe.toml").write_text(*blocks("README.md", "toml"))
    lines = "".join(blocks("README.md", "sh")).splitlines()
    printed = {}
    for program, *words in map(shlex.split, lines):
        if program == "feedline":
            done = subprocess.run([*FEEDLINE, *words], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed[words[0]] = done.stdout
    assert "code/0.jsonl" in printed["trace"]
    assert len(Path("runs/t5/metrics.jsonl").read_text().splitlines()) == 15
    assert Path("models/t5/model.safetensors").exists()
    exec(*blocks("README.md", "python"), names := {})
    assert names["batch"]["tokens"].shape == (4, 512)
    assert next(names["resumed"])["step"] == 1


def test_the_code_on_the_preparing_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/preparing.md", "python"), names := {})
    assert names["tokens"][2].tolist() == [10]


def test_the_code_on_the_loading_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("web", "code"):
        write_counting(f"data/{name}", [3000] * 100)
    Path("recipe.toml").write_text(*blocks("docs/loading.md", "toml"))
    exec("".join(blocks("docs/loading.md", "python")), names := {})
    assert names["later"]["tokens"].shape == (32, 2048)
    assert names["real"].sum() == 2
    assert names["state"]["step"] == 2


def test_the_code_on_the_mixing_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("math.jsonl").write_bytes(jsonl(sentences(50)))
    exec("".join(blocks("docs/mixing.md", "python")), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_on_a_page_has_the_flags_that_it_is_given(page):
    code = "\n".join(re.findall(r"```.*?```|`.*?`", page.read_text(), re.DOTALL))
    code = code.replace("\\\n", " ")
    for command, rest in re.findall(r"\bfeedline ([a-z][a-z-]+)([^|#\n]*)", code):
        known = re.findall(r"--[\w-]+", run(command, "--help").out)
        assert set(re.findall(r"--[\w-]+", rest)) <= set(known), command + rest


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_every_source_file_that_the_architecture_page_names_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?!src/|tests/|benchmarks/)[a-z_/]+(?:\.py|/))`", page)
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / "src/feedline" / path).exists()] == []
