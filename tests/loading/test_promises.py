"""The order and the stored states as released. A failure here breaks every run in progress."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import documents_in, run
from support.counting import resumed, write_counting

from feedline import (
    FeedlineError,
    Loader,
    Mixer,
    ProportionalPolicy,
    RewardPolicy,
    SchedulePolicy,
    TemperaturePolicy,
)
from feedline.order.samples import SampleOrder

STORED = Path(__file__).parents[1] / "stored"
SOURCES = {"a": range(100), "b": range(30), "c": range(7)}
RULES = {
    "weights": {"weights": {"a": 0.6, "b": 0.33, "c": 0.07}},
    "tied weights": {"weights": {"a": 1, "b": 1, "c": 1}},
    "sizes": {},
    "proportional": {"weights": {"a": 1, "b": 1, "c": 9}, "policy": ProportionalPolicy()},
    "own policy": {"policy": lambda context: context.share({"a": 3, "b": context.step, "c": 1})},
    "quotas": {"quotas": {"a": 1, "b": 3, "c": 1}},
    "temperature": {"policy": TemperaturePolicy(2.5)},
    "schedule": {"policy": SchedulePolicy({3: {"a": 1, "c": 2}, 5: {"b": 4, "c": 3}})},
    "reward": {"policy": RewardPolicy()},
    "exhausted": {"weights": {"a": 2, "b": 1, "c": 3}, "max_epochs": 1, "when_exhausted": "share"},
}
MIXES = {
    "weights": "ababa aabca ababa ababa aabca ababa ababa aabca",
    "tied weights": "acbac abcab bcabc acbac abcab bcabc acbac abcab",
    "sizes": "aabaa aabca aabaa aabaa ababa aacaa aabaa ababa",
    "proportional": "aabaa aabca aabaa aabaa ababa aacaa aabaa ababa",
    "own policy": "aacaa aabca abcab abcab abcab babab babcb babab",
    "quotas": "babcb babcb babcb babcb babcb babcb babcb babcb",
    "temperature": "aabca abcab aabca abcab ababa abcab aabca abcab",
    "schedule": "aabaa aabca aabaa cacac ccacc bcbcb bcbcb bcbcb",
    "reward": "aabaa aabca aabaa aabaa aabaa aabca ababa abcab",
    "exhausted": "acbac cabcc acbac ababa aabaa ababa ababa aabaa",
}


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_counting("web", [50] * 400)
    write_counting("code", [30] * 90, 50_000)


@pytest.mark.parametrize(
    ("shuffle", "size", "first", "samples"),
    [
        ("full", 7, 0, [1, 3, 6, 5, 4, 2, 0, 5, 3, 1, 0, 4]),
        ("full", 33, 28, [28, 13, 5, 10, 2, 14, 30, 8, 26, 9, 32, 7]),
        (
            "full",
            65537,
            0,
            [19889, 35006, 55421, 43254, 3174, 26147, 3928, 57192, 34968, 11135, 62563, 64768],
        ),
        ("full", 10**12, 10**15, [532987960829, 951644853224, 103223362162, 810389080684]),
        ("block", 21, 0, [16, 3, 6, 18, 15, 7, 17, 13, 11, 19, 12, 8]),
        ("block", 1000000007, 10**15, [171800389, 302299015, 48702562, 965130929]),
        ("none", 7, 0, [0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4]),
    ],
)
def test_each_shuffle_keeps_its_order(shuffle, size, first, samples):
    order = SampleOrder({"web": size}, 1234, shuffle, block_size=4, lanes=3)
    positions = first + np.arange(len(samples))
    assert order.samples(np.zeros_like(positions), positions)[1].tolist() == samples


@pytest.mark.parametrize("rule", RULES)
def test_each_mixing_rule_keeps_its_rows(rule):
    mixer, steps = Mixer(SOURCES, 5, **RULES[rule]), []
    for step in range(8):
        steps.append("".join(draw.source for draw in next(mixer)))
        mixer.feedback({"a": step / 4, "b": 0.25})
    assert " ".join(steps) == MIXES[rule]


@pytest.mark.parametrize(
    ("shuffle", "step", "first_tokens"),
    [
        ("full", 0, [18170, 51218, 19074, 11670, 51984, 13602]),
        ("full", 10**9, [17714, 51880, 6806, 5758, 50570, 19764]),
        ("block", 0, [14918, 51542, 15086, 14972, 51558, 15108]),
        ("block", 10**9, [52180, 2462, 2350, 2534, 52176, 2432]),
        ("none", 0, [0, 50000, 2, 4, 50002, 6]),
        ("none", 10**9, [84, 51942, 86, 88, 51944, 90]),
    ],
)
def test_a_recipe_keeps_its_batches(datasets, shuffle, step, first_tokens):
    sources = {"web": {"path": "web", "weight": 0.7}, "code": {"path": "code", "weight": 0.3}}
    data = {"seq_length": 2, "batch_size": 6, "seed": 1234, "shuffle": shuffle, "sources": sources}
    assert Loader({"data": data}).batch(step)["tokens"][:, 0].tolist() == first_tokens


def test_a_mixer_keeps_its_items_and_refills():
    mixer = Mixer(SOURCES, 5, seed=1234, weights={"a": 2, "b": 1, "c": 2})
    draws = next(mixer) + mixer.refill("c", 6) + next(mixer)
    names = " ".join(f"{draw.source}{draw.index}" for draw in draws)
    assert names == "a25 c1 b22 a89 c3 c4 c6 c2 c0 c5 c1 a96 c3 b7 a62 c5"


def test_a_shuffled_merge_keeps_its_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_counting("a", [1] * 6)
    write_counting("b", [1] * 4, 6)
    run("merge", "a", "b", "-o", "out", "--shuffle", "--seed", 1234)
    assert [token for [[token]] in documents_in("out")] == [5, 4, 1, 0, 2, 8, 6, 7, 9, 3]


def test_a_stored_mixer_state_resumes():
    mixer = Mixer(SOURCES, 3, policy=RewardPolicy())
    mixer.load_state_dict(json.loads((STORED / "mixer_state.json").read_text()))
    assert [[(d.id, d.source, d.index) for d in next(mixer)] for _ in range(3)] == [
        [(2, "a", 15), (5, "c", 6), (6, "c", 1)],
        [(9, "b", 17)],
        [(10, "a", 38), (11, "b", 8), (12, "c", 2)],
    ]


def test_a_stored_run_opens_and_resumes(datasets):
    loader = resumed(STORED / "run", json.loads((STORED / "run/data_state.json").read_text()))
    assert loader.batch(2)["tokens"][:, 0].tolist() == [14792, 3896, 52442, 17128, 17112, 5240]
    assert next(loader)["tokens"][:, 0].tolist() == [51990, 50444, 12788, 51050]


def test_a_newer_run_is_refused(tmp_path):
    stored = json.loads((STORED / "run/run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(FeedlineError, match=r"version 2.*Upgrade"):
        Loader(tmp_path)


def test_a_newer_loader_state_is_refused(datasets):
    state = json.loads((STORED / "run/data_state.json").read_text())
    with pytest.raises(FeedlineError, match=r"has version 3.*Upgrade"):
        resumed(STORED / "run", state | {"version": 3})
