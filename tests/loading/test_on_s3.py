"""Over S3, a Loader gives the batches of a local copy, whatever happens on the way."""

import json
import pickle
import re
import signal
import struct
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import pytest
from support.commands import run
from support.counting import plain, resumed, take, write_counting
from support.proxy import Answer, at_random
from support.s3_server import KEY_ID, SECRET_KEY

from feedline import FeedlineError, Loader

BLOCK = {"shuffle": "block", "block_size": 16, "lanes": 8}


@pytest.fixture
def recipes(s3, tmp_path):
    """Makes a recipe twice: over local files, and over their copies on S3."""
    write_counting(tmp_path / "a 1é", [50, 3, 21, 6, 20] * 20, 100_000)
    write_counting(tmp_path / "a 2é", [7, 30, 1, 12] * 31, 0, "uint16")
    write_counting(tmp_path / "b", [9] * 333, 200_000)
    s3.upload(tmp_path)

    def both(**keys):
        def recipe(root):
            paths = {"a": f"{root}/a *", "b": f"{root}/b"}
            sources = {name: {"path": paths[name], "weight": w} for name, w in [("a", 2), ("b", 1)]}
            return {"data": {"seq_length": 8, "batch_size": 8, "sources": sources} | keys}

        return recipe(tmp_path), recipe(s3.url)

    return both


def one_source(s3, folder, samples, length, **keys):
    write_counting(folder / "x", [length] * samples + [1])
    s3.upload(folder)
    sources = {"x": {"path": f"{s3.url}/x"}}
    return {"data": {"seq_length": length, "sources": sources} | keys}


def traffic(proxy, suffix):
    sizes = [request.reply_bytes for request in proxy.requests if request.path.endswith(suffix)]
    return len(sizes), sum(sizes)


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({"shuffle": "full", "split": "8,1,1"}, (1, 4)),
        ({"shuffle": "none"}, (0, 1)),
        (BLOCK, (0, 1)),
        (BLOCK, (3, 4)),
        (BLOCK | {"batch_size": 24, "lanes": 5, "skip_steps": [[3, 9]]}, (1, 2)),
    ],
    ids=str,
)
def test_batches_equal_those_of_a_local_copy(recipes, keys, ranks):
    local, remote = (Loader(recipe, *ranks) for recipe in recipes(**keys))
    with remote:
        assert take(remote, 100) == take(local, 100)
        assert plain(remote.batch(55)) == plain(local.batch(55))


def test_a_validation_pass_equals_that_of_a_local_copy(recipes):
    local, remote = (Loader(recipe, 1, 2, "valid") for recipe in recipes(split="7,2,1", **BLOCK))
    assert list(map(plain, remote)) == list(map(plain, local)) != []


def test_batches_under_a_policy_equal_those_of_a_local_copy(recipes, tmp_path):
    policy = "def choose(context):\n    n = context.step % 9\n    return {'a': n, 'b': 8 - n}\n"
    (tmp_path / "policy.py").write_text(policy)
    local, remote = map(Loader, recipes(policy=f"{tmp_path}/policy.py:choose", **BLOCK))
    with remote:
        assert take(remote, 120) == take(local, 120)


def test_blocks_that_do_not_fit_warn_and_change_nothing(recipes):
    local = Loader(recipes(**BLOCK)[0])
    with Loader(recipes(read_ahead="4k", **BLOCK)[1]) as remote:
        with pytest.warns(UserWarning, match="read_ahead"):
            batches = take(remote, 40)
        assert batches == take(local, 40)


def test_the_state_counts_what_was_consumed_and_holds_no_secret(recipes):
    local, remote = recipes(**BLOCK)
    expected = take(Loader(local), 30)
    with Loader(remote) as loader:
        take(loader, 7)
        state, pickled = loader.state_dict(), pickle.dumps(loader)
    for secret in (KEY_ID, SECRET_KEY):
        assert secret.encode() not in json.dumps(state).encode() + pickled
    for again in (resumed(local, state), resumed(remote, state), pickle.loads(pickled)):
        with again:
            assert take(again, 23) == expected[7:]


@pytest.mark.parametrize("keys", [{"shuffle": "full"}, BLOCK], ids=["full", "block"])
def test_passing_faults_never_change_a_batch(recipes, proxy, monkeypatch, keys):
    monkeypatch.setenv("FEEDLINE_S3_TIMEOUT", "1")
    proxy.fault = at_random(0.2)
    local, remote = map(Loader, recipes(**keys))
    with remote:
        assert take(remote, 40) == take(local, 40)
    assert len({str(request.fault) for request in proxy.requests}) > 6


def until_it_fails(loader, batches):
    for _ in range(5000):
        batches.append(plain(next(loader)))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Answer(403, "AccessDenied"), "access denied"),
        (Answer(404, "NoSuchKey"), "there is no such object"),
        ("reset", "gave up after 0.5 s"),
    ],
    ids=str,
)
def test_a_lasting_fault_is_named_and_loses_no_step(recipes, s3, proxy, monkeypatch, fault, cause):
    local, remote = map(Loader, recipes(**BLOCK))
    with remote:
        batches = take(remote, 3)
        if fault == "reset":
            monkeypatch.setenv("FEEDLINE_S3_PATIENCE", "0.5")
        proxy.fault = lambda request: fault if request.path.endswith("b.bin") else None
        with pytest.raises(FeedlineError, match=f"{s3.url}/b.bin: {cause}"):
            until_it_fails(remote, batches)
        proxy.fault = lambda request: None
        batches += take(remote, 20)
    assert batches == take(local, len(batches))


def test_shards_are_opened_side_by_side(s3, proxy, tmp_path):
    for shard in range(8):
        write_counting(tmp_path / str(shard), [10_000])
    s3.upload(tmp_path)
    proxy.delay_seconds = 0.2
    Loader({"data": {"seq_length": 8, "batch_size": 8, "blend": f"{s3.url}/*"}})
    probes = [request.path for request in proxy.requests if "if-match" in request.headers]
    assert len(probes) == 16
    assert len(set(probes[:8])) > 4  # one shard after the other would give four


def test_a_403_at_the_start_names_the_object_and_the_cause(s3, proxy):
    proxy.fault = lambda request: Answer(403, "AccessDenied")
    with pytest.raises(FeedlineError, match=f"{s3.url}/x.idx: access denied"):
        Loader({"data": {"seq_length": 8, "batch_size": 8, "blend": f"{s3.url}/x"}})


def test_a_replaced_object_is_noticed_before_it_reaches_a_batch(recipes, s3):
    local, remote = map(Loader, recipes(**BLOCK))
    batches = take(remote, 3)
    s3.put("b.bin", bytes(len(s3.get("b.bin"))))
    with pytest.raises(FeedlineError, match=r"b\.bin was changed or replaced .*ETag"):
        until_it_fails(remote, batches)
    assert batches == take(local, len(batches))


def test_ranks_fetch_each_block_once_and_never_the_index(s3, proxy, tmp_path, cache_dir):
    keys = {"batch_size": 16, "shuffle": "block", "block_size": 64, "lanes": 16}
    recipe, steps = one_source(s3, tmp_path, 16_384, 16, **keys), 1500
    for rank in range(4):
        with Loader(recipe, rank, 4) as loader:
            for _ in range(steps):
                next(loader)
    requests, fetched = traffic(proxy, ".bin")
    assert fetched <= 1.15 * steps * 16 * 16 * 4
    assert steps * 16 / requests > 50
    assert traffic(proxy, ".idx")[1] / 4 < (tmp_path / "x.idx").stat().st_size / 10
    assert not list(Path(cache_dir).iterdir())


def test_memory_stays_within_read_ahead(s3, tmp_path):
    keys = {"batch_size": 4, "shuffle": "block", "block_size": 32, "lanes": 4, "read_ahead": "4M"}
    with Loader(one_source(s3, tmp_path, 1024, 4096, **keys)) as loader:
        next(loader)
        tracemalloc.start()
        try:
            for _ in range(10 * 256):
                next(loader)
            blocks = tracemalloc.take_snapshot().statistics("filename")
        finally:
            tracemalloc.stop()
    replies = re.compile("storage|http/client")  # where the bytes of a reply are allocated
    held = sum(block.size for block in blocks if replies.search(block.traceback[0].filename))
    assert 1 << 20 < held < (4 << 20) * 1.05


def test_many_requests_are_in_flight_and_closing_ends_their_threads(recipes, proxy):
    before = set(threading.enumerate())
    loader = Loader(recipes(shuffle="full")[1])
    proxy.requests.clear()
    proxy.delay_seconds = 1
    next(loader)
    assert len(proxy.requests) > 32
    loader.close()
    deadline = time.monotonic() + 20
    while any("feedline" in thread.name for thread in set(threading.enumerate()) - before):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_process_ends_at_once_while_its_reads_hang(recipes, proxy):
    reads = iter(range(10**6))
    proxy.fault = lambda request: "stall in body" if next(reads) > 250 else None
    code = f"import feedline; next(loader := feedline.Loader({recipes()[1]!r})); input()"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        while not any(request.fault for request in proxy.requests) and process.poll() is None:
            time.sleep(0.02)
        assert process.communicate(b"\n", timeout=15) == (None, b"")
    assert process.returncode == 0


def workers(dataset, start_method):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context=start_method)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_take_over_from_a_parent_that_is_reading_ahead(recipes, proxy, start_method):
    local, remote = map(Loader, recipes(**BLOCK))
    proxy.fault = lambda request: Answer(503) if len(proxy.requests) % 7 == 0 else None
    with remote:
        assert take(remote, 3) + take(workers(remote.as_torch(), start_method), 60) == take(
            local, 63
        )


def test_a_workers_refusal_reaches_the_caller(recipes, s3):
    loader = Loader(recipes(**BLOCK)[1])
    s3.client.delete_object(Bucket=s3.name, Key="b.bin")
    batches = iter(workers(loader.as_torch(), "fork"))
    with pytest.raises(FeedlineError, match=f"{s3.url}/b.bin: there is no such object"):
        next(batches)
    batches._shutdown_workers()  # left to the garbage collector, each would take 5 s


def test_a_glob_asks_for_a_manifest_only_where_the_listing_shows_a_folder(s3, proxy, tmp_path):
    for shard in "abc":
        write_counting(tmp_path / shard, [9])
    s3.upload(tmp_path)
    s3.put("b.meta/manifest.json", b"{")
    with pytest.raises(FeedlineError, match=r"b\.meta/manifest\.json is not valid JSON"):
        Loader({"data": {"seq_length": 8, "batch_size": 8, "blend": f"{s3.url}/*"}})
    assert traffic(proxy, "manifest.json")[0] == 1


@pytest.mark.parametrize("policy", [{}, {"policy": "reward"}], ids=["weights", "policy"])
def test_no_read_is_tried_again_after_close(recipes, proxy, policy):
    before = set(threading.enumerate())
    loader = Loader(recipes(shuffle="full", **policy)[1])
    next(loader)
    proxy.fault = lambda request: Answer(503)

    def interrupt_once_reads_fail():
        while not any(request.fault for request in list(proxy.requests)):
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), loader:
        threading.Thread(target=interrupt_once_reads_fail).start()
        until_it_fails(loader, [])
    deadline = time.monotonic() + 15  # retries would go on for 30 s
    while any("feedline" in thread.name for thread in set(threading.enumerate()) - before):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_split_costs_no_request_for_each_shard(s3, proxy, tmp_path):
    write_counting(tmp_path / "x", [1, 2, 3] * 2000)
    s3.upload(tmp_path)
    data = {"seq_length": 2, "batch_size": 1, "blend": f"{s3.url}/x", "split": "969,30,1"}
    for split, first_token in [("train", 0), ("valid", 11_628), ("test", 11_988)]:
        proxy.requests.clear()
        with Loader({"data": data | {"shuffle": "none"}}, split=split) as loader:
            assert traffic(proxy, ".idx")[0] == 3  # its start, the last length, the last starts
            assert next(loader)["tokens"][0, 0] == first_token


def test_an_index_whose_documents_end_early_serves_alike_from_disk_and_s3(s3, tmp_path):
    (tmp_path / "d.bin").write_bytes(struct.pack("<4H", 10, 11, 12, 13))
    index = struct.pack("<QBQQ2i2q2q", 1, 8, 2, 2, 2, 2, 0, 4, 0, 1)
    (tmp_path / "d.idx").write_bytes(b"MMIDIDX\0\0" + index)
    (tmp_path / "r.toml").write_text('[data]\nseq_length = 3\nbatch_size = 1\nblend = "d"')
    s3.upload(tmp_path)
    for recipe in (f"{tmp_path}/r.toml", f"{s3.url}/r.toml"):
        assert Loader(recipe).batch(0)["labels"].tolist() == [[11, 12, 13]]
        [row] = json.loads(run("trace", recipe, "--step", 0, "--json").out)["rows"]
        assert [entry["document"] for entry in row["documents"]] == [0, 1]
