"""The cache keeps to its limit, under any number of processes and any kill."""

import multiprocessing
import os
import random
import signal
from pathlib import Path

import pytest

from feedline import FeedlineError, storage
from feedline.storage.cache import Cache

FORK = multiprocessing.get_context("fork")


def content_of(key, size):
    return random.Random(key).randbytes(size)


def get(cache, key, size=1000, before=lambda: None):
    def fill(descriptor):
        os.write(descriptor, content_of(key, size)[: size // 2])
        before()
        os.write(descriptor, content_of(key, size)[size // 2 :])

    with cache.get(key, key, size, fill) as file:
        assert file.read() == content_of(key, size)


def used_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def must_not_fill():
    pytest.fail("the entry was filled again")


def test_an_object_is_fetched_once_for_each_bucket_key_and_version(s3, object_store, proxy):
    def fetch(bucket, key, content):
        blob = storage.open_blob(bucket.put(key, content))
        proxy.requests.clear()
        with blob.open_local(Cache()) as file:
            assert file.read() == content
        methods = [request.method for request in proxy.requests]
        assert methods in ([], ["HEAD", "GET"])  # the first asks for the checksum
        return methods.count("GET")

    assert [fetch(s3, "x", b"one"), fetch(s3, "x", b"one")] == [1, 0]
    assert fetch(s3, "x", b"two") == fetch(s3, "y", b"two") == 1
    assert fetch(object_store.new_bucket(), "x", b"two") == 1


def test_the_least_recently_used_entry_goes_and_foreign_files_stay(tmp_path):
    foreign = ["notes.txt", "feedline-mine.entry", "a.part", f"feedline-{'0' * 40}.entry.bak"]
    for name in foreign:
        (tmp_path / name).write_bytes(b"x" * 5000)
    cache = Cache(str(tmp_path), 3000)
    for age, key in enumerate("abc"):
        get(cache, key)
        with cache.find(key) as file:
            os.utime(file.fileno(), (age, age))
    get(cache, "a", before=must_not_fill)
    get(cache, "d")
    assert cache.find("b") is None
    for key in "acd":
        get(cache, key, before=must_not_fill)
    assert used_bytes(tmp_path) == 3000 + 5000 * len(foreign)


def test_an_open_entry_outlives_its_eviction(tmp_path):
    cache = Cache(str(tmp_path), 1000)
    get(cache, "a")
    with cache.find("a") as file:
        get(cache, "b")
        assert cache.find("a") is None
        assert file.read() == content_of("a", 1000)


def test_a_killed_or_failed_filling_needs_no_cleaning(tmp_path):
    cache = Cache(str(tmp_path), 10_000)
    for key in "ab":
        victim = FORK.Process(
            target=get, args=(cache, key, 1000, lambda: os.kill(os.getpid(), signal.SIGKILL))
        )
        victim.start()
        victim.join()
        assert (victim.exitcode, used_bytes(tmp_path)) == (-signal.SIGKILL, 500)
    with pytest.raises(ZeroDivisionError):
        get(cache, "c", before=lambda: 1 / 0)
    get(cache, "b")
    assert used_bytes(tmp_path) == 1000


def test_a_slow_filling_does_not_hold_up_another(tmp_path):
    cache = Cache(str(tmp_path), 2000)
    get(cache, "slow", before=lambda: get(cache, "quick"))
    assert used_bytes(tmp_path) == 2000


def test_an_entry_that_was_cut_short_is_filled_again(tmp_path):
    get(Cache(str(tmp_path)), "a")
    os.truncate(next(tmp_path.glob("*.entry")), 10)
    get(Cache(str(tmp_path)), "a")


@pytest.mark.parametrize("limit", [2500, 100_000])
def test_many_processes_keep_the_limit_and_fill_only_what_is_missing(tmp_path, limit):
    cache, fillings = Cache(str(tmp_path), limit), FORK.Value("i")

    def count_and_check():
        with cache._locked():
            fillings.value += 1
            assert used_bytes(tmp_path) <= limit

    def work(seed):
        for key in random.Random(seed).choices("abcdef", k=25):
            get(cache, key, before=count_and_check)

    workers = [FORK.Process(target=work, args=(seed,)) for seed in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(timeout=60)
    assert [worker.exitcode for worker in workers] == [0] * 6
    assert fillings.value == 6 if limit > 6000 else fillings.value > 6


def test_bad_settings_are_refused_with_the_way_out(tmp_path, monkeypatch):
    with pytest.raises(FeedlineError, match=r"a needs 1,000 bytes .*FEEDLINE_CACHE_SIZE"):
        get(Cache(str(tmp_path), 999), "a")
    (tmp_path / "file").touch()
    with pytest.raises(FeedlineError, match="FEEDLINE_CACHE_DIR"):
        get(Cache(str(tmp_path / "file")), "a")
    with pytest.raises(FeedlineError, match="local folder"):
        Cache("s3://bucket/cache")
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "plenty")
    with pytest.raises(FeedlineError, match='FEEDLINE_CACHE_SIZE: "plenty" is not a size'):
        Cache()
