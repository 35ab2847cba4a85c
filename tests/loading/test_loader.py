import gc
import itertools
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest
from support.counting import (
    joined,
    plain,
    take,
    write_counting,
    write_sparse,
    write_tokens,
)

from feedline import FeedlineError, Loader
from feedline.loading.samples import mapping, window_reader

SHUFFLES = [
    {"shuffle": "full"},
    {"shuffle": "none"},
    {"shuffle": "block", "block_size": 6, "lanes": 4},
]


def one_source(path, **keys):
    return {"data": {"seq_length": 4, "batch_size": 4, "sources": {"a": {"path": path}}} | keys}


@pytest.mark.parametrize("keys", SHUFFLES)
def test_each_epoch_serves_each_window_of_the_stream_once(counting, keys):
    loader, seen = Loader(counting(**keys)), {}
    for _ in range(100):
        batch = next(loader)
        start = np.array([counting.first[name] for name in loader.sources])[batch["source"]]
        expected = (start + 8 * batch["sample"])[:, None] + np.arange(8)
        assert np.array_equal(batch["tokens"], expected)
        assert np.array_equal(batch["labels"], expected + 1)
        for source, epoch, sample in zip(
            batch["source"], batch["epoch"], batch["sample"], strict=True
        ):
            seen.setdefault((loader.sources[source], epoch), []).append(sample)
    for name in loader.sources:
        size = (sum(counting.lengths[name]) - 1) // 8
        assert sorted(seen[name, 0]) == sorted(seen[name, 1]) == list(range(size))
        assert (seen[name, 0] == seen[name, 1]) == (keys["shuffle"] == "none")


def test_a_batch_has_the_types_that_torch_wants_and_is_the_callers_to_change(counting):
    loader = Loader(counting())
    batch, before = next(loader), plain(loader.batch(0))
    assert batch.pop("step") == 0
    assert {key: (rows.dtype.name, rows.shape) for key, rows in batch.items()} == {
        **dict.fromkeys(["tokens", "labels", "position_ids"], ("int64", (8, 8))),
        **dict.fromkeys(["source", "epoch", "sample"], ("int64", (8,))),
        "loss_mask": ("float32", (8, 8)),
    }
    for key, rows in batch.items():
        assert rows.flags.c_contiguous
        assert rows.tolist() == before[key]
        rows.fill(77)
    assert plain(loader.batch(0)) == before


@pytest.mark.parametrize("keys", SHUFFLES)
@pytest.mark.parametrize("world_size", [2, 8])
def test_the_ranks_slices_join_to_the_one_rank_batch(counting, keys, world_size):
    ranks = [take(Loader(counting(**keys), rank, world_size), 30) for rank in range(world_size)]
    assert [joined(step) for step in zip(*ranks, strict=True)] == take(Loader(counting(**keys)), 30)


def test_running_counts_stay_within_two_of_the_shares(counting):
    loader = Loader(counting({"code": 0.999, "math": 0.001, "web": 0}))
    counts = np.cumsum([np.bincount(next(loader)["source"], minlength=3) for _ in range(600)], 0)
    assert np.abs(counts - np.outer(8 * np.arange(1, 601), [0.999, 0.001, 0])).max() < 2
    assert counts[-1].tolist() == [4795, 5, 0]


@pytest.mark.parametrize("keys", SHUFFLES)
def test_looking_up_iterating_and_reading_ahead_agree(counting, keys):
    keys = keys | {"skip_steps": [[4, 9]], "schedule": [{"step": 20, "weights": {"code": 1}}]}
    loader = Loader(counting(**keys))
    looked_up = [plain(loader.batch(step)) for step in [*range(4), *range(9, 45)]]
    assert take(loader, 40) == looked_up
    with Loader(counting(**keys, read_ahead="1M")) as ahead:
        assert take(ahead, 17) + take(pickle.loads(pickle.dumps(ahead)), 23) == looked_up
        assert ahead.state_dict() == loader.state_dict(step=22)


def test_a_dropped_loader_leaves_no_threads(counting):
    before = set(threading.enumerate())
    next(Loader(counting(read_ahead="1M")))
    deadline = time.monotonic() + 30
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not set(threading.enumerate()) - before


def test_prefixes_join_in_list_order_and_globs_in_code_point_order(tmp_path):
    write_counting(tmp_path / "p10", [3, 2], 0, "uint16")
    write_counting(tmp_path / "p2", [1], 5)
    write_counting(tmp_path / "pé", [11], 70_000)
    for path, stream in [
        (tmp_path / "p*", [*range(6), *range(70_000, 70_011)]),
        (
            [tmp_path / "pé", tmp_path / "p2", tmp_path / "p10"],
            [*range(70_000, 70_011), 5, *range(5)],
        ),
    ]:
        batch = next(Loader(one_source(path, shuffle="none")))
        assert batch["tokens"].ravel().tolist() == stream[:-1]
        assert batch["labels"].ravel().tolist() == stream[1:]


def test_a_blend_names_its_sources_by_place_and_without_weights_follows_size(counting, tmp_path):
    def counts(blend):
        loader = Loader({"data": {"seq_length": 8, "batch_size": 311, "blend": blend}})
        batch = next(loader)
        names = [loader.sources[source] for source in batch["source"]]
        return Counter(zip(names, batch["tokens"][:, 0] // 100_000, strict=True))

    assert counts(f"{tmp_path}/web {tmp_path}/code") == {("0", 3): 249, ("1", 1): 62}
    assert counts(f"1 {tmp_path}/web 310 {tmp_path}/code") == {("0", 3): 1, ("1", 1): 310}


def test_a_recipes_paths_start_at_its_folder(counting, tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/r.toml").write_text(
        "[data]\nseq_length = 8\nbatch_size = 8\nseed = 5\n"
        '[data.sources.web]\npath = "../web"\nweight = 7\n'
        '[data.sources.code]\npath = "../code"\nweight = 3\n'
    )
    monkeypatch.chdir(tmp_path)
    loader = Loader("recipes/r.toml")
    monkeypatch.chdir("/")
    assert take(loader, 5) == take(Loader(counting()), 5)


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize("world_size", [1, 4])
def test_a_pass_gives_each_sample_once_in_order_and_pads_all_ranks_alike(
    counting, split, world_size
):
    recipe = counting({"code": 1, "math": 1, "web": 0}, split="8,1,1")
    expected = []
    for number, (name, lengths) in enumerate(counting.lengths.items()):
        tenths = 8 + (split == "test")
        start, stop = (sum(lengths[: len(lengths) * t // 10]) for t in (tenths, tenths + 1))
        firsts = range(counting.first[name] + start, counting.first[name] + stop - 8, 8)
        expected += [(number, sample, token, 8) for sample, token in enumerate(firsts)]
    ranks = [Loader(recipe, rank, world_size, split) for rank in range(world_size)]
    for _ in range(2):
        steps = [joined(step) for step in zip(*(map(plain, r) for r in ranks), strict=True)]
        rows = [
            (step["source"][n], step["sample"][n], step["tokens"][n][0], sum(step["loss_mask"][n]))
            for step in steps
            for n in range(8)
        ]
        assert len(steps) == len(ranks[0]) == 4
        assert rows[:31] == expected
        assert [(source, sample, mask) for source, sample, _, mask in rows[31:]] == [(0, -1, 0)]


def test_a_valid_path_is_used_whole_and_limit_takes_the_start_of_each_source(counting, tmp_path):
    recipe = counting({"code": {"valid_path": str(tmp_path / "math")}, "web": {}}, split="9,1")

    def firsts(**options):
        loader = Loader(recipe, split="valid", **options)
        return [token for b in loader for token in b["tokens"][b["sample"] >= 0, 0].tolist()]

    assert firsts() == [*range(200_000, 200_088, 8), *range(301_800, 301_992, 8)]
    assert firsts(limit=2) == [200_000, 200_008, 301_800, 301_808]


def test_max_epochs_ends_the_loop(counting):
    batches = list(Loader(counting({"math": {"max_epochs": 4}}, batch_size=4)))
    assert Counter(np.concatenate([b["sample"] for b in batches])) == dict.fromkeys(range(11), 4)


def test_cu_seqlens_are_the_documents_bounds_padded_with_the_length(tmp_path):
    path = write_tokens(
        tmp_path / "a", [[1, 0], [0], [2, 3, 4, 5, 6, 7, 8, 0], [0], [0], [0], [0], [0, 1]]
    )
    batch = next(Loader(one_source(path, shuffle="none", eod_id=0, cu_seqlens=True)))
    assert batch["tokens"].tolist() == [[1, 0, 0, 2], [3, 4, 5, 6], [7, 8, 0, 0], [0, 0, 0, 0]]
    bounds = [[0, 2, 3, 4, 4], [0, 4, 4, 4, 4], [0, 3, 4, 4, 4], [0, 1, 2, 3, 4]]
    assert batch["cu_seqlens"].tolist() == bounds
    assert batch["max_seqlen"].tolist() == [2, 4, 3, 1]
    assert batch["cu_seqlens"].dtype == batch["max_seqlen"].dtype == np.int32


def test_a_trillion_tokens_are_read_at_the_right_offsets_at_any_step(tmp_path):
    recipe = one_source(write_sparse(tmp_path / "a", 10**12), seq_length=2048)
    samples = Loader(recipe).batch(10**9)["sample"].tolist()
    with open(tmp_path / "a.bin", "r+b") as file:
        for row, sample in enumerate(samples):
            os.pwrite(file.fileno(), bytes([row + 1, 0]), 2 * 2048 * sample)
    assert min(samples) * 4096 > 2**32
    assert Loader(recipe).batch(10**9)["tokens"][:, :2].tolist() == [[1, 0], [2, 0], [3, 0], [4, 0]]


def test_a_thousand_sources_need_few_open_files_and_no_torch(tmp_path):
    for number in range(1000):
        write_counting(tmp_path / f"{number:04}", [5], 10 * number)
    code = """if True:
        import resource, sys, feedline
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        sources = {str(n): {"path": f"{n:04}"} for n in range(1000)}
        data = {"seq_length": 4, "batch_size": 1000, "sources": sources}
        loader = feedline.Loader({"data": data})
        assert sorted(next(loader)["tokens"][:, 0]) == list(range(0, 10000, 10))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("keys", [{}, {"read_ahead": "1M"}])
def test_a_lost_file_is_named_and_the_step_is_served_when_it_is_back(counting, tmp_path, keys):
    loader = Loader(counting(**keys))
    os.rename(tmp_path / "web.bin", tmp_path / "away")
    with pytest.raises(FeedlineError, match=r"web\.bin: No such file"):
        next(loader)
    os.rename(tmp_path / "away", tmp_path / "web.bin")
    assert take(loader, 3) == take(Loader(counting()), 3)


def test_a_file_rewritten_during_the_run_is_noticed(counting, tmp_path):
    loader = Loader(counting())
    write_counting(tmp_path / "web", counting.lengths["web"], 1)
    os.utime(tmp_path / "web.bin", (1, 1))
    with pytest.raises(FeedlineError, match=r"web\.bin was changed or replaced"):
        next(loader)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"seq_lenght": 4}, {}, 'Did you mean "seq_length"'),
        ({"seq_length": 0}, {}, "data.seq_length"),
        ({"seq_length": 500}, {}, '"code" has 500 tokens to train on, and a sample needs 501'),
        ({"shuffle": True}, {}, "data.shuffle"),
        ({"shuffle": "Block"}, {}, 'data.shuffle is .Block.. Use one of: "block", "full", "none"'),
        ({"sources": {"web": 1, "code": {}}}, {}, 'recipe: .*nothing is given for "code"'),
        ({"sources": {"web": 1, "code": {"quota": 3}}}, {}, "not both"),
        ({"sources": {"web": -1}}, {}, 'weight of "web"'),
        ({"sources": {"wbe": 1}}, {}, "wbe"),
        ({"blend": "web"}, {}, "either"),
        ({"split": "1,2,3,4"}, {}, "up to three"),
        ({"split": "0,1"}, {}, "0 tokens to train on"),
        ({"eod_mask_loss": True}, {}, "Set eod_id or tokenizer"),
        ({"objective": "span_corruption"}, {}, "Set tokenizer"),
        ({"noise_density": 0.2}, {}, "applies only to"),
        ({"read_ahead": "lots"}, {}, "not a size"),
        ({"policy": "temprature"}, {}, 'Did you mean "temperature"'),
        ({"policy": "temperature"}, {}, "policy_options"),
        ({"policy": "missing.py:f"}, {}, "no local file"),
        ({"schedule": [{"step": 1, "weights": {"wbe": 1}}]}, {}, 'no source "wbe"'),
        ({}, {"split": "valid"}, "no source has a whole sample in the valid split"),
        ({}, {"split": "validation"}, '"train", "valid" or "test"'),
        ({}, {"rank": 0, "world_size": 3}, "Use 6 or 9"),
        ({}, {"limit": 3}, "valid and test"),
    ],
)
def test_mistakes_are_refused_by_name(counting, keys, options, message):
    with pytest.raises(FeedlineError, match=message):
        Loader(counting(**keys), **options)


def test_ranks_must_be_given_under_a_launcher(counting, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FeedlineError, match="Pass rank= and world_size="):
        Loader(counting())


@pytest.fixture(params=["mapped", "read", "read ahead"])
def way(request, monkeypatch):
    """The recipe's keys for each way to get at local files. New files are in the page cache."""
    if request.param == "read":
        monkeypatch.setattr(window_reader, "MAX_MAPPED_FILES", 0)
    return {"read_ahead": "1M"} if request.param == "read ahead" else {}


@pytest.mark.parametrize("change", ["overwritten", "cut", "replaced under the same time"])
def test_a_file_that_changes_under_a_running_loader_gives_an_error(counting, tmp_path, way, change):
    loader, path = Loader(counting(**way)), tmp_path / "web.bin"
    expected, before = take(Loader(counting()), 500), path.stat()
    batches = take(loader, 1)
    if change == "overwritten":
        with path.open("r+b") as file:
            file.write(bytes(before.st_size))
    elif change == "cut":
        os.truncate(path, 100)
    else:
        (tmp_path / "new").write_bytes(bytes(before.st_size))
        os.utime(tmp_path / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
        os.replace(tmp_path / "new", path)
    with pytest.raises(FeedlineError, match=r"web\.bin was changed or replaced"):
        batches.extend(map(plain, itertools.islice(loader, 499)))
    assert batches == expected[: len(batches)]


def test_touch_and_pickling_leave_a_running_loader_its_batches(counting, tmp_path, way):
    with Loader(counting(**way)) as loader:
        batches = take(loader, 1)
        for path in tmp_path.iterdir():
            os.utime(path, (1, 1))
        batches += take(loader, 99) + take(pickle.loads(pickle.dumps(loader)), 100)
    assert batches == take(Loader(counting()), 200)
    assert all(row == list(range(row[0], row[0] + 8)) for b in batches for row in b["tokens"])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_files_are_mapped_only_once_they_are_in_the_page_cache(counting, tmp_path, monkeypatch):
    loader, expected = Loader(counting()), take(Loader(counting()), 300)
    gc.collect()
    batches = []
    for faults, steps, is_mapped in [
        (itertools.count(), 9, False),
        (itertools.repeat(0), 291, True),
    ]:
        monkeypatch.setattr(mapping, "_major_page_faults", faults.__next__)
        batches += take(loader, steps)
        with open("/proc/self/maps") as maps:
            assert (f"{tmp_path}/web.bin" in maps.read()) == is_mapped
    assert batches == expected
