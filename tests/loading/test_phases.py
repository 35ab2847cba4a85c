"""Ramps, fractions of epochs and new lengths, against a model that goes one step at a time."""

import functools
import json
import math
import random
from collections import defaultdict
from fractions import Fraction
from pathlib import Path

import pytest
from support.commands import refusal, run
from support.counting import joined, plain, resumed, take, write_counting

from feedline import FeedlineError, Loader, Mixer
from feedline.order.shares import lowest_terms, shares_of
from feedline.runs.files import open_recipe, write_data_state, write_run

STORED = Path(__file__).parents[1] / "stored" / "new_length"
RAMP = [{"step": 2, "batch_size": 4}, {"step": 4, "batch_size": 6, "weights": {"code": 1}}]
RESTART = {"on_new_length": "restart"}
SHUFFLES = [
    {"shuffle": "full"},
    {"shuffle": "none"},
    {"shuffle": "block", "block_size": 4, "lanes": 3, "read_ahead": "1M"},
]


def rows_of(loader, batch):
    """(source, epoch, sample) of each row."""
    names = [loader.sources[source] for source in batch["source"]]
    return list(zip(names, batch["epoch"].tolist(), batch["sample"].tolist(), strict=True))


def words_of(loader, steps):
    """Each step's rows as words like w0.17: the source, the epoch and the sample."""
    batches = [next(loader) for _ in range(steps)]
    return [" ".join(f"{n[0]}{e}.{s}" for n, e, s in rows_of(loader, batch)) for batch in batches]


def saved_run(folder, recipe, loader):
    folder.mkdir(exist_ok=True)
    write_run(str(folder), "train", open_recipe(recipe))
    write_data_state(str(folder), loader.state_dict())
    return folder


def json_of(*words):
    return json.loads(run(*words, "--json").out)


class Model:
    """Keeps a list of what is left of each source's epoch, and takes from its front."""

    def __init__(self, counting, shuffle):
        self.counting = counting
        self.shuffle = shuffle
        self.step = 0
        self.weights = None
        self.phase_draws = 0
        self.left = defaultdict(list)
        self.length = {}
        self.epoch = defaultdict(lambda: -1)
        self.spent = defaultdict(Fraction)
        self.tokens = defaultdict(int)
        self.plain_run = functools.cache(self._plain_run)

    def size(self, name, length):
        return (sum(self.counting.lengths[name]) - 1) // length

    def _plain_run(self, name, length):
        """A run of this source alone that never changes, with one epoch a step."""
        size = self.size(name, length)
        shuffle = self.shuffle | {"read_ahead": None}
        return Loader(self.counting({name: 1}, seq_length=length, batch_size=1, **shuffle)), size

    def epoch_samples(self, name, length, epoch):
        loader, size = self.plain_run(name, length)
        return [int(loader.batch(epoch * size + draw)["sample"][0]) for draw in range(size)]

    def next(self, data):
        """The step's rows, sorted; None if max_epochs leaves no room for it."""
        length = data["seq_length"]
        batch_size = data["batch_size"]
        for entry in sorted(data["schedule"], key=lambda entry: entry["step"]):
            if entry["step"] <= self.step:
                batch_size = entry["batch_size"]
        names = sorted(self.counting.lengths)
        weights = lowest_terms([data["sources"].get(n, {"weight": 0})["weight"] for n in names])
        before = self.phase_draws if weights == self.weights else 0
        shares = zip(
            shares_of(weights, before), shares_of(weights, before + batch_size), strict=True
        )
        counts = {
            name: new - old for name, (old, new) in zip(names, shares, strict=True) if new > old
        }
        for name, count in counts.items():
            most = Fraction(str(data["sources"][name].get("max_epochs", 1000)))
            if self.spent[name] + Fraction(count, self.size(name, length)) > most:
                return None
        self.weights = weights
        self.phase_draws = before + batch_size
        self.step += 1
        return sorted(self.draw(name, length) for name in counts for _ in range(counts[name]))

    def draw(self, name, length):
        if not self.left[name] or self.length[name] != length:
            self.epoch[name] += 1
            self.length[name] = length
            self.left[name] = self.epoch_samples(name, length, self.epoch[name])
        self.spent[name] += Fraction(1, self.size(name, length))
        self.tokens[name] += length
        return name, self.epoch[name], self.left[name].pop(0)


def random_phase(counting, rng, shuffle):
    names = rng.sample(sorted(counting.lengths), rng.randint(1, 3))
    sources = {name: {"weight": rng.randint(0, 3)} for name in names}
    sources[names[0]]["weight"] += 1
    if rng.random() < 0.5:
        sources[rng.choice(names)]["max_epochs"] = rng.choice([0.3, 0.5, 1.25, 2, 4.7])
    return counting(
        sources,
        seq_length=rng.choice([16, 16, 24, 40]),
        batch_size=rng.choice([2, 4]),
        schedule=[
            {"step": n, "batch_size": rng.choice([2, 4, 6])} for n in rng.sample(range(25), 3)
        ],
        **RESTART | shuffle,
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_run_of_many_phases_equals_the_model(counting, tmp_path, seed):
    rng = random.Random(seed)
    shuffle = SHUFFLES[seed % 3]
    model = Model(counting, shuffle)
    state = None
    served = []
    for _ in range(7):
        recipe = random_phase(counting, rng, shuffle)
        length = recipe["data"]["seq_length"]
        with resumed(recipe, state) if state else Loader(recipe) as loader:
            ranks = [resumed(recipe, loader.state_dict(), rank, 2) for rank in range(2)]
            for _ in range(rng.randint(0, 7)):
                expected = model.next(recipe["data"])
                if expected is None:
                    assert next(loader, None) is None
                    break
                ahead = plain(loader.batch(loader.step))
                batch = next(loader)
                assert (
                    plain(batch) == ahead == joined([plain(r.batch(batch["step"])) for r in ranks])
                )
                served.append(rows_of(loader, batch))
                assert (batch["step"], sorted(served[-1])) == (len(served) - 1, expected)
                for (name, _, sample), tokens in zip(served[-1], batch["tokens"], strict=True):
                    first = counting.first[name] + sample * length
                    assert tokens.tolist() == list(range(first, first + length))
            state = loader.state_dict()

    folder = saved_run(tmp_path / "run", recipe, loader)
    for step in rng.sample(range(len(served)), 3):
        rows = json_of("trace", folder, "--step", step)["rows"]
        assert [(row["source"], row["epoch"], row["sample"]) for row in rows] == served[step]
    for source in json_of("plan", folder)["sources"]:
        assert source["tokens"] == model.tokens[source["name"]]
        assert source["epochs"] == pytest.approx(float(model.spent[source["name"]]))


# Ramps


def test_a_ramp_keeps_its_order_and_the_first_version_of_the_state(counting):
    loader = Loader(counting(batch_size=2, schedule=RAMP))
    assert words_of(loader, 5) == [
        "c0.56 w0.196",
        "w0.48 w0.146",
        "w0.180 c0.34 w0.232 w0.173",
        "c0.36 w0.185 c0.61 w0.222",
        "c0.21 c0.14 c0.9 c0.5 c0.37 c0.26",
    ]
    assert loader.state_dict()["version"] == 1
    assert "earlier_lengths" not in loader.state_dict()
    assert len(loader.batch(10**12)["tokens"]) == 6


def test_every_size_is_checked_against_the_ranks_at_the_start(counting):
    recipe = counting(batch_size=4, split="8,2", schedule=[{"step": 9000, "batch_size": 6}])
    with pytest.raises(FeedlineError, match=r"is 6 from step 9,000 on.* 4 ranks.*Use 4 or 8"):
        Loader(recipe, 0, 4)
    assert len(next(Loader(recipe, 0, 4, "valid"))["tokens"]) == 1


def test_a_policy_fills_each_step_of_a_ramp(counting):
    loader = Loader(counting(batch_size=2, policy="reward", schedule=RAMP[:1]))
    assert [len(batch["tokens"]) for batch in take(loader, 4)] == [2, 2, 4, 4]


@pytest.mark.parametrize(
    ("sources", "keys", "message"),
    [
        ({"web": {"quota": 8}}, {"schedule": RAMP[:1]}, "quotas fill a batch of one size"),
        (None, {"schedule": RAMP, "policy": "reward"}, "may set only batch_size"),
        (None, {"schedule": [{"step": 3}]}, r"schedule\[0\]: give weights, batch_size or both"),
        (None, {"schedule": RAMP[:1] * 2}, "two entries for one step"),
        (None, {"schedule": [{"step": 3, "batch_size": 1 << 25}]}, "at step 3 .* at most"),
        ({"web": {"max_epochs": 0.0}}, {}, r"web.max_epochs.*> 0"),
        ({"web": {"max_epochs": math.inf}}, {}, "a finite number above 0"),
    ],
)
def test_a_phase_that_cannot_be_followed_is_refused(counting, sources, keys, message):
    with pytest.raises(FeedlineError, match=message):
        Loader(counting(sources, **keys))


def test_train_and_rl_refuse_a_ramp_before_they_write(tmp_path):
    ramp = "schedule = [{ step = 5, batch_size = 4 }]\n"
    (tmp_path / "t5.toml").write_text(
        f'[data]\nseq_length = 8\nbatch_size = 2\nblend = "web"\n{ramp}'
        '[train]\nsteps = 9\noutput_dir = "run"'
    )
    (tmp_path / "rl.toml").write_text(
        f'[rl]\nmodel = "m"\nsteps = 9\noutput_dir = "run"\nsources.a.path = "a.jsonl"\n{ramp}'
    )
    assert "`feedline train` keeps one size" in refusal("train", tmp_path / "t5.toml")
    assert "set prompts_per_step" in refusal("plan", tmp_path / "rl.toml")
    assert not (tmp_path / "run").exists()


def test_plan_sees_a_ramp_that_set_gives_it(counting, tmp_path):
    recipe = counting({"web": 1}, batch_size=2)
    folder = saved_run(tmp_path / "run", recipe, Loader(recipe))
    assert "ramp" not in json_of("plan", folder)
    ramp = ["--set", "data.schedule=[{step=10,batch_size=4},{step=20,batch_size=8}]"]
    plan = json_of("plan", folder, "--steps", 15, *ramp)
    assert plan["sources"][0]["samples"] == 10 * 2 + 5 * 4
    assert plan["ramp"] == [{"step": 0, "batch_size": 2}, {"step": 10, "batch_size": 4}]
    # By default, the steps that the 249 samples fill: 20 + 40 + 24 x 8 = 252.
    assert run("plan", folder, *ramp).out.startswith(
        "44 steps: 2 samples from step 0, 4 samples from step 10, 8 samples from step 20\n"
    )


# Fractions of epochs


@pytest.mark.parametrize(("epochs", "draws"), [(0.29, 29), (2.505, 250), (Fraction(1, 3), 33)])
def test_a_fraction_of_an_epoch_is_exact_and_rounds_down(epochs, draws):
    assert len(list(Mixer({"a": range(100)}, 1, max_epochs=epochs))) == draws


@pytest.mark.parametrize("epochs", [0, -0.5, math.nan, True, "2", [1]])
def test_max_epochs_must_be_a_positive_number(epochs):
    with pytest.raises(FeedlineError, match="must be a finite number above 0"):
        Mixer({"a": range(100)}, 1, max_epochs=epochs)


# A new length


def test_new_sources_need_no_restart_and_an_idle_one_keeps_its_place(counting):
    short = Loader(counting({"web": 1, "code": 0}))
    take(short, 3)
    long = resumed(counting({"web": 0, "code": 1, "math": 1}, seq_length=32), short.state_dict())
    batch = next(long)
    assert (batch["step"], batch["tokens"].shape) == (3, (8, 32))
    with pytest.raises(FeedlineError, match="Step 2 was served with seq_length 8"):
        long.batch(2)
    with pytest.raises(FeedlineError, match=r'was 8 and is now 32.*"web".*on_new_length'):
        resumed(counting({"web": 1, "code": 1}, seq_length=32), long.state_dict())
    back = resumed(counting({"web": 1}), long.state_dict())
    assert words_of(back, 2) == words_of(short, 2)


@pytest.mark.parametrize(
    "keys", [{"schedule": [{"step": 500, "weights": {"web": 1}}]}, {"policy": "reward"}]
)
def test_a_kept_source_that_may_be_drawn_later_is_refused_now(counting, keys):
    state = Loader(counting({"web": 1})).state_dict(step=3)
    with pytest.raises(FeedlineError, match=r'"web".*on_new_length'):
        resumed(counting({"web": 0, "code": 1}, seq_length=16, **keys), state)


def test_a_restart_excuses_neither_other_content_nor_another_pass(counting, tmp_path):
    keys = {"split": "8,2", **RESTART}
    state = Loader(counting(**keys), split="valid").state_dict(step=1)
    with pytest.raises(FeedlineError, match="seq_length was 8 and is now 16"):
        resumed(counting(seq_length=16, **keys), state, split="valid")
    state = Loader(counting(**keys)).state_dict(step=3)
    write_counting(tmp_path / "web", counting.lengths["web"], 7)
    with pytest.raises(FeedlineError, match=r'"web" has other content.*new name'):
        resumed(counting(seq_length=16, **keys), state)


def test_a_repacked_source_takes_a_new_name_and_the_old_one_still_traces(counting, tmp_path):
    for length in (20, 50):
        output = tmp_path / f"packed{length}"
        run("merge", tmp_path / "math", "-o", output, "--pack", length, "--workers", 1)

    def packed(name, length):
        path = str(tmp_path / f"packed{length}")
        return counting({name: {"path": path}}, seq_length=length, batch_size=2, **RESTART)

    short = Loader(packed("math", 20))
    take(short, 2)
    before = json_of("trace", saved_run(tmp_path / "run", packed("math", 20), short), "--step", 1)
    assert all(len(row["documents"]) == 2 for row in before["rows"])
    with pytest.raises(FeedlineError, match=r'"math" has other content.*new name'):
        resumed(packed("math", 50), short.state_dict())
    recipe = packed("long", 50)
    long = resumed(recipe, short.state_dict())
    assert next(long)["tokens"].shape == (2, 50)
    assert json_of("trace", saved_run(tmp_path / "run", recipe, long), "--step", 1) == before


def test_a_state_from_before_the_change_leads_back_to_the_old_length(counting):
    short = Loader(counting())
    long = resumed(counting(seq_length=16, **RESTART), short.state_dict(step=5))
    take(long, 2)
    back = resumed(counting(), long.state_dict(step=3))
    assert take(back, 4) == [plain(short.batch(step)) for step in range(3, 7)]


@pytest.mark.parametrize("shuffle", ["full", "none"])
def test_plan_tells_how_many_tokens_are_seen_again(counting, tmp_path, shuffle):
    write_counting(tmp_path / "web", [64_001])
    recipe = counting({"web": 1}, batch_size=100, shuffle=shuffle)
    short = Loader(recipe)
    seen = {token for batch in take(short, 32) for row in batch["tokens"] for token in row}
    long = resumed(
        counting({"web": 1}, batch_size=100, shuffle=shuffle, seq_length=16, **RESTART),
        short.state_dict(),
    )
    again = sum(token in seen for b in take(long, 20) for row in b["tokens"] for token in row)
    settings = ["--set", "data.seq_length=16", "--set", "data.on_new_length=restart"]
    plan = json_of("plan", saved_run(tmp_path / "run", recipe, short), "--steps", 52, *settings)
    told = {"full": 12_800, "none": 25_600}[shuffle]
    assert plan["warnings"] == [
        'At step 32, with seq_length 16, "web" leaves an epoch at 40% and starts a fresh one. '
        f"Of the 32,000 tokens drawn from that, about {told:,} are seen again."
    ]
    assert again == pytest.approx(told, rel=0.05)


@pytest.fixture
def stored_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_counting("web", [50] * 40)
    write_counting("code", [30] * 9, 50_000)
    return json.loads((STORED / "data_state.json").read_text())


def test_a_stored_state_of_two_lengths_resumes_and_traces(stored_state):
    loader = resumed(STORED, stored_state)
    assert loader.state_dict() == stored_state
    assert words_of(loader, 2) == [
        "w1.16 c1.2 w1.54 w1.12 c1.4 w1.14",
        "w1.31 w1.46 c1.6 w1.10 w1.0 w1.58",
    ]
    rows = json_of("trace", STORED, "--step", 1)["rows"]
    assert [(row["source"], row["sample"]) for row in rows] == [
        ("web", 191),
        ("code", 9),
        ("web", 142),
        ("web", 248),
    ]
    for row in rows:  # a sample of that time began at 8 x its number
        document_tokens = {"web": 50, "code": 30}[row["source"]]
        assert row["documents"][0]["document"] == 8 * row["sample"] // document_tokens


@pytest.mark.parametrize(
    "change",
    [
        {"stop": 99},
        {"stop": 0},
        {"sizes": {"web": 249}},
        {"sizes": {"other": 5}},
        {"seq_length": 0},
    ],
)
def test_damaged_earlier_lengths_are_refused(stored_state, change):
    stored_state["earlier_lengths"][0] |= change
    with pytest.raises(FeedlineError, match="damaged"):
        resumed(STORED, stored_state)
