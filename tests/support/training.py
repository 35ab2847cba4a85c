"""Tiny corpora and recipes for whole runs."""

import collections
import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

import feedline
from feedline import storage
from feedline.cli import _app
from feedline.cli.progress import TerminalReporter
from feedline.runs.files import open_recipe
from feedline.training import launcher

WORDS = [f"w{number}" for number in range(40)]
FIRST_WORD = 3  # after <pad>, </s> and <unk>

RECIPE = """
[data]
objective = "span_corruption"
tokenizer = "tokenizer"
seq_length = 16
batch_size = 8
split = "90,10"
sources.up = { path = "up", weight = 3 }
sources.down = { path = "down", weight = 1 }

[model]
d_model = 16
heads = 2
dropout = 0.1
encoder.layers = 3
decoder.layers = 3

[train]
steps = 6
lr = 0.01
warmup_steps = 2
weight_decay = 0.1
eval_every = 3
eval_steps = 2
output_dir = "run"
"""


def write_tokenizer(folder, sentinels=0, words=WORDS):
    special = ["<pad>", "</s>", "<unk>"]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(special + words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special + [f"<extra_id_{n}>" for n in reversed(range(sentinels))])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>", "pad_token": "<pad>"}')
    return folder


def write_counting(prefix, stride):
    """Documents that count through the words, which a model can learn."""
    with feedline.TokenWriter(prefix, dtype="uint16") as writer:
        for document in range(200):
            words = (document * 7 + stride * place for place in range(20 + document % 9))
            writer.add_document([FIRST_WORD + word % len(WORDS) for word in words] + [1])


def write_pairs(path, count=80):
    """The target is the input's first word, twice."""
    chance = random.Random(0)
    inputs = [chance.choices(WORDS[:4], k=chance.randint(1, 9)) for _ in range(count)]
    records = ({"input": " ".join(words), "target": f"{words[0]} {words[0]}"} for words in inputs)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_project(folder):
    """The path of a recipe that runs."""
    write_tokenizer(folder / "tokenizer")
    write_counting(folder / "up", 1)
    write_counting(folder / "down", -1)
    (folder / "recipe.toml").write_text(RECIPE)
    return folder / "recipe.toml"


def train(recipe, *settings):
    return launcher.train(open_recipe(recipe, settings), TerminalReporter())


def drawn(run, step):
    """The rows of each source in a step of a run, as `feedline trace` finds them."""
    result = CliRunner().invoke(_app(), ["trace", str(run), "--step", str(step), "--json"])
    assert result.exit_code == 0, result.exception
    return collections.Counter(row["source"] for row in json.loads(result.stdout)["rows"])


def metrics(run):
    """The lines of a run's metrics, without the timings."""
    lines = map(json.loads, storage.read_bytes(f"{run}/metrics.jsonl").splitlines())
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]
