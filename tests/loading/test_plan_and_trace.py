"""`plan` and `trace` as commands, checked against the input files and the Loader's own batches."""

import json
import random
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support.counting import resumed, take
from tokenizers import Tokenizer, models, pre_tokenizers

from feedline import FeedlineError, Loader
from feedline.cli import main
from feedline.runs.files import open_recipe, write_data_state, write_run

LINES = {"a": 30, "b": 20, "code": 12}
HOSTILE = "\x1b[2J\u202e[bold]"
# Each word names its file and line, so that a token tells where it came from.
WORDS = [
    "</s>",
    "<unk>",
    HOSTILE,
    *(f"{f}:{n + 1}" for f, lines in LINES.items() for n in range(lines)),
]


def save_tokenizer(folder, words):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """web is a shuffled merge of two shuffled datasets. Line 3 is blank and line 5 is empty."""
    folder, rng = tmp_path_factory.mktemp("prepared"), random.Random(0)
    save_tokenizer(folder / "words", WORDS)
    save_tokenizer(folder / "other", WORDS[::-1])
    for name, count in LINES.items():
        texts = [f"{name}:{n + 1} " * rng.choice([1, 2, 5, 20]) for n in range(count)]
        texts[4], texts[6] = "", texts[6] + HOSTILE
        lines = [json.dumps({"text": text}) for text in texts]
        lines[2] = ""
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    for command in [
        *(f"prepare {name}.jsonl -o {name} --tokenizer words --shuffle" for name in LINES),
        "prepare code.jsonl -o alien --tokenizer other",
        "merge a b -o web --shuffle",
    ]:
        argv = [sys.executable, "-m", "feedline", *command.split(), "--workers", "1"]
        subprocess.run(argv, cwd=folder, check=True)
    return folder


@pytest.fixture
def cli(prepared, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the datasets, and returns its output, parsed if it is JSON."""
    shutil.copytree(prepared, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")

    def run(command, fails=False):
        monkeypatch.setattr(sys, "argv", ["feedline", *command.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        output, run.errors = capsys.readouterr()
        assert bool(ending.value.code) == fails, run.errors
        return run.errors if fails else json.loads(output) if "--json" in command else output

    return run


def recipe(sources, keys="", batch_size=4):
    tables = "".join(
        f"[data.sources.{name}]\npath = {json.dumps(path)}\nweight = {weight}\n"
        for name, (path, weight) in sources.items()
    )
    Path("r.toml").write_text(
        f"[data]\nseq_length = 6\nbatch_size = {batch_size}\n{keys}\n{tables}"
    )
    return "r.toml"


BOTH = {"code": ("code", 1), "web": ("web", 3)}


def check(trace, batch, sources):
    """The traced lines are exactly those that the row's tokens name, in order."""
    assert (trace["version"], trace["step"]) == (1, batch["step"])
    assert [(row["source"], row["epoch"], row["sample"]) for row in trace["rows"]] == [
        (sources[n], *rest)
        for n, *rest in zip(batch["source"], batch["epoch"], batch["sample"], strict=True)
    ]
    for row, tokens, labels in zip(trace["rows"], batch["tokens"], batch["labels"], strict=True):
        words = [WORDS[token] for token in tokens + labels[-1:]]
        traced = [f"{Path(entry['file']).stem}:{entry['line']}" for entry in row["documents"]]
        named = list(dict.fromkeys(word for word in words if ":" in word))
        assert traced[":" not in words[0] :] == named  # a document's last tokens name nothing
        assert row["text"].split() == words


@pytest.mark.parametrize(
    "keys", ["", 'shuffle = "block"\nblock_size = 3\nlanes = 2', 'split = "3,1"']
)
def test_trace_is_right_through_shuffle_merge_and_joined_prefixes(cli, keys):
    loader = Loader(recipe({"joined": (["b", "code", "a"], 1), "web": ("web", 1)}, keys, 64))
    for step in (0, 1, 2, 10**9):
        batch = {k: v if k == "step" else v.tolist() for k, v in loader.batch(step).items()}
        check(cli(f"trace r.toml --step {step} --json"), batch, loader.sources)


def test_trace_reads_from_s3(cli, s3):
    s3.upload(Path.cwd())
    local = take(Loader(recipe(BOTH)), 3)[2]
    reverse = cli("trace r.toml --file b.jsonl --line 9 --json")
    s3.put("r.toml", Path("r.toml").read_bytes())
    trace = cli(f"trace {s3.url}/r.toml --step 2 --json")
    check(trace, local, ["code", "web"])
    assert trace["rows"][0]["documents"][0]["dataset"] == f"{s3.url}/web"
    assert cli(f"trace {s3.url}/r.toml --file b.jsonl --line 9 --json") == reverse


@pytest.fixture
def changed_run(cli):
    """A run in which code leaves, b joins, and weights and batch size change: (batch, names)."""
    Path("mine.py").write_text("def choose(c): return c.share({'b': 1 + c.step % 3, 'web': 2})")
    steps, state = [], Loader(recipe(BOTH)).state_dict()
    for sources, keys, size in [
        (BOTH, "skip_steps = [[2, 4]]", 4),
        ({"web": ("web", 1)}, "", 6),
        ({"b": ("b", 1), "web": ("web", 1)}, 'policy = "mine.py:choose"', 5),
    ]:
        loader = resumed(recipe(sources, keys, size), state)
        steps += [(batch, loader.sources) for batch in take(loader, 12)]
        state = loader.state_dict()
    write_run("run", "train", open_recipe("r.toml"))
    write_data_state("run", state)
    Path("mine.py").write_text("raise SystemExit('looking must run no code')")
    return steps


@pytest.mark.parametrize("place", ["run", "r.toml --state run/data_state.json"])
def test_trace_follows_changes_mid_run(cli, changed_run, place):
    for batch, sources in changed_run[::3]:
        check(cli(f"trace {place} --step {batch['step']} --json"), batch, sources)
    cli(f"trace {place} --step 2")
    assert "skip_steps" in cli.errors
    assert "step 38 is not known" in cli(f"trace {place} --step 38", fails=True)


def test_a_step_past_the_saved_state_is_marked_as_a_forecast(cli):
    write_data_state(".", Loader(recipe(BOTH)).state_dict(step=5))
    for step, marked in [(4, False), (5, True)]:
        cli(f"trace r.toml --state data_state.json --step {step}")
        assert ("may not have reached" in cli.errors) == marked


def test_a_run_with_no_steps_has_a_plan_and_no_plot(cli):
    path = Path(recipe({"code": ("code", 1)}, batch_size=1000))
    path.write_text(path.read_text().replace("weight =", "max_epochs = 1\nweight ="))
    assert cli("plan r.toml --json")["steps"] == 0
    assert "nothing to plot" in cli("plan r.toml --plot plan.png", fails=True)


def test_the_reverse_lists_exactly_the_steps_whose_trace_holds_the_line(cli, changed_run):
    seen = defaultdict(set)
    for batch, _ in changed_run:
        for row in cli(f"trace run --step {batch['step']} --json")["rows"]:
            for entry in row["documents"]:
                seen[Path(entry["file"]).name, entry["line"]].add(batch["step"])
    for file in ("b.jsonl", "code.jsonl"):
        for line in range(1, 14):
            found = cli(f"trace run --file {file} --line {line} --json")["steps"]
            assert found == sorted(seen[file, line])
    steps = " ".join(str(step) for step in sorted(seen["b.jsonl", 9]) if step < 30)
    assert steps
    assert cli("trace run --file b.jsonl --line 9 --steps 30").endswith(f"in steps {steps}\n")
    assert "in no step" in cli("trace run --file b.jsonl --line 3")
    assert "blank" in cli.errors


def test_both_ways_of_tracing_follow_a_change_of_length(cli):
    steps = []
    state = Loader(recipe(BOTH)).state_dict()
    for sources, length in [(BOTH, 6), ({"web": ("web", 1)}, 11), (BOTH, 6)]:
        settings = [f"data.seq_length={length}", "data.on_new_length=restart"]
        phase = open_recipe(recipe(sources), settings)
        loader = resumed(phase, state)
        steps += [(batch, loader.sources) for batch in take(loader, 7)]
        state = loader.state_dict()
    write_run("run", "train", phase)
    write_data_state("run", state)
    for batch, sources in steps[::4]:
        check(cli(f"trace run --step {batch['step']} --json"), batch, sources)
    seen = defaultdict(set)
    for batch, _ in steps:
        for row in cli(f"trace run --step {batch['step']} --json")["rows"]:
            for entry in row["documents"]:
                seen[Path(entry["file"]).name, entry["line"]].add(batch["step"])
    for file in ("b.jsonl", "code.jsonl"):
        for line in range(6, 12):
            found = cli(f"trace run --file {file} --line {line} --json")["steps"]
            assert found == sorted(seen[file, line])


def test_a_source_for_validation_only_must_have_the_tokenizer_of_training(cli):
    path = Path(recipe(BOTH))
    path.write_text(path.read_text() + '[data.sources.held]\nvalid_path = "alien"')
    with pytest.raises(FeedlineError, match="different tokenizers"):
        Loader(path, split="valid")
    path.write_text(path.read_text().replace("alien", "b"))
    assert next(Loader(path, split="valid"))["tokens"].shape == (4, 6)


def test_a_dropped_source_that_has_changed_is_left_out_and_not_misread(cli, changed_run):
    for suffix in (".bin", ".idx"):
        shutil.copy(f"a{suffix}", f"code{suffix}")
    shutil.rmtree("code.meta")
    rows = cli("trace run --step 0 --json")["rows"]
    assert {(row["source"], bool(row["documents"])) for row in rows} == {
        ("code", False),
        ("web", True),
    }
    assert "weight 0" in cli.errors


def test_a_recipe_whose_run_has_started_points_to_the_run(cli):
    recipe(BOTH, '[train]\nsteps = 7\noutput_dir = "run"')
    write_run("run", "train", open_recipe("r.toml"))
    assert cli("plan r.toml --json")["steps"] == 7
    assert f"give {Path.cwd()}/run" in cli.errors


def test_a_dataset_without_origins_gives_document_numbers_and_asks_for_a_tokenizer(cli):
    recipe({"web": ("web", 1)})
    known = cli("trace r.toml --step 1 --json")["rows"]
    shutil.rmtree("web.meta")
    assert cli("trace r.toml --step 1 --json")["rows"] == [
        row
        | {"text": None, "documents": [d | {"file": None, "line": None} for d in row["documents"]]}
        for row in known
    ]
    assert "set tokenizer" in cli.errors
    assert "No dataset records" in cli("trace r.toml --file a.jsonl --line 1", fails=True)
    recipe({"web": ("web", 1)}, 'tokenizer = "words"')
    assert known[0]["text"].split()[0] in cli("trace r.toml --step 1")


def test_text_pairs_are_traced_to_their_lines_and_back(cli):
    rows = [json.dumps({"input": f"a:{n}", "target": "b:1"}) for n in range(2, 12)]
    Path("pairs.jsonl").write_text("\n" + "\n".join(rows))
    keys = 'objective = "seq2seq"\ntokenizer = "words"\ntarget_length = 3'
    batches = take(Loader(recipe({"pairs": ("pairs.jsonl", 1)}, keys)), 8)
    words = [[WORDS[row[0]] for row in batch["encoder_tokens"]] for batch in batches]
    rows = cli("trace r.toml --step 3 --json")["rows"]
    assert (
        [row["text"] for row in rows]
        == [f"a:{r['documents'][0]['line']}" for r in rows]
        == words[3]
    )
    found = cli("trace r.toml --file pairs.jsonl --line 7 --steps 8 --json")["steps"]
    assert found == [step for step in range(8) if "a:7" in words[step]]


def test_users_text_cannot_steer_the_terminal(cli):
    recipe({'"co\\u001bde"': ("code", 1)}, batch_size=32)
    for command in ("trace r.toml --step 0", "plan r.toml --steps 99"):
        output = cli(command)
        assert output.replace("\n", "").isprintable()
        assert "co\\x1bde" in output
    assert "\\x1b[2J\\u202e[bold]" in cli("trace r.toml --step 0")


def test_a_plan_counts_what_the_loader_then_serves(cli):
    keys = "skip_steps = [[5, 8]]\nschedule = [{ step = 20, weights = { code = 0.9, web = 0.1 } }]"
    loader = Loader(recipe(BOTH, keys))
    served = Counter(loader.sources[n] for batch in take(loader, 47) for n in batch["source"])
    plan = cli("plan r.toml --steps 50 --json --plot plan.svg")
    drawn = loader.state_dict()["drawn"]
    for source in plan["sources"]:
        count, size = (
            served[source["name"]],
            (Path(f"{source['name']}.bin").stat().st_size // 2 - 1) // 6,
        )
        assert (source["size"], source["samples"], source["tokens"]) == (size, count, 6 * count)
        assert (source["share"], source["epochs"]) == (count / 188, drawn[source["name"]] / size)
    assert [warning.split()[0] for warning in plan["warnings"]] == ['"code"']
    assert f"{served['web'] / 188:.2%}" in cli("plan r.toml --steps 50")
    assert all(
        f"<!-- {word} -->" in Path("plan.svg").read_text() for word in ("share", "epochs", "web")
    )


def test_a_plan_of_a_run_counts_its_past_and_says_what_it_assumes(cli, changed_run):
    served = Counter(sources[n] for batch, sources in changed_run for n in batch["source"])
    plan = cli("plan run --json")
    assert {source["name"]: source["samples"] for source in plan["sources"]} == served
    assert "From step 38 on" in cli("plan run --steps 100")


def test_an_rl_run_is_planned_and_traced_both_ways(cli):
    shutil.copytree(Path(__file__).parents[1] / "stored/rl_run", "run")
    rows = [cli(f"trace run --step {step} --json")["rows"] for step in range(2)]
    plan = cli("plan run --json")["sources"]
    assert {s["name"]: s["samples"] for s in plan} == Counter(
        r["source"] for r in rows[0] + rows[1]
    )
    line = "--file {file} --line {line}".format(**rows[1][0]["documents"][0])
    assert cli(f"trace run {line} --json")["steps"] == [1]
    assert cli(f"trace run {line} --steps 1 --json")["steps"] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trace r.toml", "either --step"),
        ("trace r.toml --step 1 --line 2", "either --step"),
        ("trace r.toml --step 99999999999999999999", "at most"),
        ("trace r.toml --file c0de.jsonl --line 1", "code.jsonl"),
        ("trace r.toml --file a.jsonl --line 1 --steps 1000000000000", "smaller --steps"),
        ("trace r.toml --step 1 --state r.toml", "not valid JSON"),
        ("trace words --step 1", "neither a recipe nor a run"),
        ("plan missing.toml", "No such file"),
        ("plan r.toml --plot plan.doc", ".png"),
    ],
)
def test_mistakes_get_a_message(cli, command, message):
    recipe(BOTH)
    assert message in cli(command, fails=True)


def test_other_tokenizers_are_refused_in_a_mix_in_the_recipe_and_on_resume(cli):
    state = Loader(recipe(BOTH)).state_dict()
    with pytest.raises(FeedlineError, match=r"different tokenizers: .*alien.*web"):
        Loader(recipe({"alien": ("alien", 1), "web": ("web", 1)}))
    with pytest.raises(FeedlineError, match="not that of the data"):
        Loader(recipe(BOTH, 'tokenizer = "other"'))
    with pytest.raises(FeedlineError, match="another tokenizer"):
        resumed(recipe({"alien": ("alien", 1)}), state)


def test_the_end_token_comes_from_the_datasets(cli):
    batch = next(Loader(recipe(BOTH, "eod_mask_loss = true", 32)))
    assert (batch["loss_mask"] == (batch["tokens"] != 0)).all()
    assert not batch["loss_mask"].all()
    with pytest.raises(FeedlineError, match="end tokens differ"):
        Loader(recipe(BOTH, "eod_mask_loss = true\neod_id = 1"))


def test_an_rl_run_is_searched_as_far_as_asked_and_gets_the_remarks(cli):
    shutil.copytree(Path(__file__).parents[1] / "stored/rl_run", "run")
    run = json.loads(Path("run/run.json").read_text())
    run["tables"]["rl"].pop("policy", None)  # so that steps past the state are known
    Path("run/run.json").write_text(json.dumps(run))
    traces = [cli(f"trace run --step {step} --json") for step in range(15)]
    assert "may not have reached step 14" in cli.errors
    wanted = traces[0]["rows"][0]["documents"]
    holding = [t["step"] for t in traces if any(row["documents"] == wanted for row in t["rows"])]
    assert holding[-1] > 2
    line = "--file {file} --line {line}".format(**wanted[0])
    assert cli(f"trace run {line} --steps 15 --json")["steps"] == holding
    assert "Searched steps 0 to 14" in cli.errors
    cli("trace run --file a.jsonl --line 999")
    assert "No training sample holds that line" in cli.errors


def test_a_warning_escapes_the_name_of_a_source(cli):
    name = '"\\u001b[31mred"'
    steps = [f"{{step = {n}, weights = {{{name} = {1 + n % 2}, web = 99}}}}" for n in range(400)]
    recipe({name: ("code", 1), "web": ("web", 99)}, f"schedule = [{','.join(steps)}]")
    with pytest.warns(UserWarning, match=r'gives "\\x1b\[31mred"'):
        cli("plan r.toml")
