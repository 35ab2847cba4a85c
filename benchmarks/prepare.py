"""`feedline prepare` beside other ways to tokenize, as whole processes.

Usage: python benchmarks/prepare.py [peers] [families] [gigabyte] [hard] [big]

Without names it runs all but `big`, which has 10 GB of input and needs 15 GB of disk. The peers
need `make bench-env`.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from harness import (
    FEEDLINE,
    PEERS,
    TOKENIZERS_1,
    WORK,
    corpus,
    race,
    table,
    tokenizer_file,
    with_path,
)

# isort: split
from support.families import FAMILIES

OUT = WORK / "prepared"
UNDER_1 = with_path(TOKENIZERS_1)


def random_text(name, megabytes, letters, gap):
    """Random words, none of which comes twice."""
    path = WORK / f"{name}.jsonl"
    if not path.exists():
        draw, alphabet = np.random.default_rng(0), np.array(list(letters))
        with path.open("w", encoding="utf-8") as file:
            while file.tell() < megabytes * 10**6:
                grid = alphabet[draw.integers(len(alphabet), size=(100, 3000))]
                grid[:, :: gap or 3000] = " "
                for text in grid.view("U3000")[:, 0]:
                    file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    return path


def prepare(family, *words):
    end = ["--no-eod"] if family.startswith("BERT") else []
    tokenizer = ["--tokenizer", tokenizer_file(family), *end]
    return [*FEEDLINE, "prepare", "-o", OUT / "data", *tokenizer, *words]


def peer(name, family, path):
    script = Path(__file__).with_name("peer_preparers.py")
    return [sys.executable, script, name, tokenizer_file(family), path, OUT]


def show(groups, rounds):
    rows = []
    for work, commands in groups.items():
        rows += [(work, *result) for result in race(commands, OUT, rounds)]
    table(("Work", "Command", "Seconds", "Time / first", "Peak MB"), rows)


def peers():
    docs = corpus("docs")

    def ours(family):
        return {
            "prepare": prepare(family, docs),
            "prepare, under tokenizers 1.0": [*UNDER_1, *prepare(family, docs)],
        }

    def rewrite(family):
        return {"tokenizers 1.0": [*UNDER_1, *peer("tokenizers", family, docs)]}

    mistral = "Mistral v1, tokenizer.model"
    groups = {
        "GPT-2, docs": ours("GPT-2")
        | {"gigatoken": peer("gigatoken", "GPT-2", docs)}
        | rewrite("GPT-2")
        | {"tiktoken": peer("tiktoken", "GPT-2", docs)},
        "Mistral, docs": {
            "prepare": prepare(mistral, docs),
            "sentencepiece": peer("sentencepiece", mistral, docs),
        },
        "T5, docs": ours("T5") | rewrite("T5"),
        "BERT, docs": ours("BERT uncased") | rewrite("BERT uncased"),
    }
    show(groups, rounds=3)
    datatrove = [*with_path(PEERS), *peer("datatrove", "GPT-2", docs)]
    show({"GPT-2, docs": {"prepare": prepare("GPT-2", docs), "datatrove": datatrove}}, rounds=1)


def families():
    docs = corpus("docs")
    names = [name for name in FAMILIES if "T5" not in name and "BERT" not in name]
    earlier = race({name: prepare(name, docs) for name in names}, OUT, rounds=2)
    later = race({name: [*UNDER_1, *prepare(name, docs)] for name in names}, OUT, rounds=2)
    rows = [
        (*old[:3], *new[1:3], max(old[3], new[3])) for old, new in zip(earlier, later, strict=True)
    ]
    table(("Tokenizer", "0.23: seconds", "/ GPT-2", "1.0: seconds", "/ GPT-2", "Peak MB"), rows)


def gigabyte():
    path = corpus("docs-1g")
    commands = {
        "gigatoken": peer("gigatoken", "GPT-2", path),
        "prepare": prepare("GPT-2", path),
        "prepare --shuffle": prepare("GPT-2", path, "--shuffle"),
    }
    show({"GPT-2, docs-1g": commands}, rounds=3)


def hard():
    """Text on which a cache of words gains nothing."""
    distinct = random_text("distinct-words", 300, "abcdefghijklmnopqrstuvwxyz", gap=10)
    unspaced = random_text("unspaced", 30, map(chr, range(0x4E00, 0x5E00)), gap=None)
    groups = {
        "T5, 30 MB without spaces": {
            "prepare --engine reference": prepare("T5", unspaced, "--engine", "reference"),
            "prepare": prepare("T5", unspaced),
        },
        "GPT-2, 300 MB of distinct words": {"prepare": prepare("GPT-2", distinct)},
        "T5, 300 MB of distinct words": {"prepare": prepare("T5", distinct)},
    }
    show(groups, rounds=1)
    show({"": {"feedline --help": [*FEEDLINE, "--help"]}}, rounds=9)


def big():
    show({"GPT-2, 10 x docs-1g": {"prepare": prepare("GPT-2", *[corpus("docs-1g")] * 10)}}, 1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, families, gigabyte, hard, big)}
    for name in sys.argv[1:] or list(parts)[:-1]:
        parts[name]()
    shutil.rmtree(OUT, ignore_errors=True)
