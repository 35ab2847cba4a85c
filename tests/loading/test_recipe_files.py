"""Recipes as users save them, and the files that their paths lead to."""

import json
from pathlib import Path

import pytest
from support.counting import write_tokens
from support.training import write_tokenizer

from feedline import FeedlineError, Loader

HEAD = "[data]\nseq_length = 2\nbatch_size = 1\n"
PAIRS = 'objective = "seq2seq"\ntokenizer = "words"\ntarget_length = 2\n'


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["exp[1]", "exp?", "exp*"])
def test_the_recipes_folder_is_no_part_of_a_glob(name, monkeypatch):
    for folder, token in [(Path(name), 4), (Path("exp1"), 7)]:
        write_tokenizer(folder / "words")
        write_tokens(folder / "web", [[token] * 3])
        (folder / "web.jsonl").write_text(json.dumps({"input": f"w{token - 3}", "target": ""}))
    for path in ("w*", "web"):
        Path(name, "r.toml").write_text(f'{HEAD}blend = "{path}"')
        assert Loader(f"{name}/r.toml").batch(1)["tokens"].tolist() == [[4, 4]]
        assert Loader(f"{name}/r.toml").state_dict()["sources"]["0"]["size"] == 1
    Path(name, "r.toml").write_text(f'{HEAD}{PAIRS}blend = "*.jsonl"')
    assert Loader(f"{name}/r.toml").batch(1)["encoder_tokens"].tolist() == [[4, 1]]
    monkeypatch.chdir(name)
    loader = Loader({"data": {"seq_length": 2, "batch_size": 1, "blend": "w*"}})
    assert loader.batch(1)["tokens"].tolist() == [[4, 4]]


def test_a_tokenizer_from_the_working_directory_is_used_with_a_warning(recwarn):
    write_tokenizer(Path("words"))
    Path("exp").mkdir()
    Path("exp/pairs.jsonl").write_text('{"input": "w1", "target": "w2"}')
    Path("exp/r.toml").write_text(f'{HEAD}{PAIRS}blend = "pairs.jsonl"')
    assert next(Loader("exp/r.toml"))["encoder_tokens"].tolist() == [[4, 1]]
    assert "working directory" in str(recwarn.pop(UserWarning).message)
    write_tokenizer(Path("exp/words"), words=["w1"])
    assert next(Loader("exp/r.toml"))["encoder_tokens"].tolist() == [[3, 1]]
    assert not [warning for warning in recwarn if "working directory" in str(warning.message)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_recipe_reads_alike_in_every_form_of_unicode(line_end):
    write_tokens("wéb", [[1, 2, 3]])
    text = f'{HEAD}blend = "wéb"\n'.replace("\n", line_end)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        for mark in ("", "\ufeff"):
            Path("r.toml").write_bytes((mark + text).encode(encoding))
            assert next(Loader("r.toml"))["tokens"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b'blend = "w\xe9b"', "line 4: not valid UTF-8"),
        (b"seed = " + b"9" * 5000, "thousands of digits"),
        (b'blend = """\n0.7 web pile\n0.3 code stack\n"""', 'third column.*"pile"'),
        (b'blend = [0.7, "web", 1000]', 'third column.*"1000"'),
    ],
    ids=["Latin-1", "huge number", "blend with names", "blend with counts"],
)
def test_a_fault_in_the_text_is_named(ending, message):
    Path("r.toml").write_bytes(HEAD.encode() + ending)
    with pytest.raises(FeedlineError, match=message):
        Loader("r.toml")
