"""Paths on S3 behave as local ones do."""

import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from feedline import FeedlineError, storage
from feedline.storage import s3 as objects
from feedline.storage.local_folders import local_copy, working_folder

CONTENT = random.Random(0).randbytes(300_000)
ODD_KEYS = [
    "a b/c d.bin", "données/日本語 😀.bin", "a+b", "100%", "%2F", "q?x=1&y#z", "~t=;,:@$", "[1]*",
    "quote'\"<&>", "trailing ", "e\u0301", "\u00e9",
]  # fmt: skip


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3").url + "/in"


def test_any_range_reads_as_a_slice(folder):
    storage.write_bytes(f"{folder}/x", CONTENT)
    blob, start = storage.open_start(f"{folder}/x", 100)
    assert (blob.size, start) == (len(CONTENT), CONTENT[:100])
    for offset, length in [(0, 1), (0, len(CONTENT)), (299_999, 1), (1234, 70_000), (300_000, 0)]:
        assert blob.read(offset, length) == CONTENT[offset : offset + length]
    with blob.stream(4096) as file:
        file.seek(-10_000, 2)
        assert file.read() == CONTENT[-10_000:]
    with pytest.raises(FeedlineError, match="cut short"):
        blob.read(299_999, 2)


def test_empty_missing_and_folder_are_told_apart(folder):
    storage.write_bytes(f"{folder}/sub/empty", b"")
    assert storage.read_bytes(f"{folder}/sub/empty") == b""
    assert storage.open_blob(f"{folder}/sub/empty").size == 0
    names = ["sub/empty", "sub", "su", "sub/"]
    assert [storage.exists(f"{folder}/{name}") for name in names] == [True, False, False, False]
    assert [storage.is_folder(f"{folder}/{name}") for name in names] == [False, True, False, True]
    assert storage.list_blobs(f"{folder}/nothing") == []
    with pytest.raises(FeedlineError, match=r"/nothing: .*(?i:no such)"):
        storage.read_bytes(f"{folder}/nothing")


def test_a_replaced_file_is_noticed(folder):
    storage.write_bytes(f"{folder}/x", CONTENT)
    blob = storage.open_blob(f"{folder}/x")
    storage.write_bytes(f"{folder}/x", CONTENT[::-1])
    with pytest.raises(FeedlineError, match="/x was changed or replaced"):
        blob.read(0, 10)


def test_folders_copy_and_remove_without_touching_their_neighbours(folder, tmp_path_factory):
    for name in ["p.meta/a", "p.meta/deep/b", "p.meta2/c"]:
        storage.write_bytes(f"{folder}/{name}", name.encode())
    copy = tmp_path_factory.mktemp("copy")
    storage.copy_folder(f"{folder}/p.meta", str(copy))
    storage.remove_folder(f"{folder}/p.meta")
    storage.remove(f"{folder}/p.meta/a")
    files = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()}
    assert files == {"a", "deep/b"}
    assert (copy / "deep/b").read_bytes() == b"p.meta/deep/b"
    assert [blob.path for blob in storage.list_blobs(folder)] == [f"{folder}/p.meta2/c"]


def test_odd_keys_are_the_same_keys_to_boto3(s3, proxy):
    for key in ODD_KEYS:
        storage.write_bytes(f"{s3.url}/{key}", key.encode())
        assert s3.get(key) == key.encode()
    blobs = storage.list_blobs(s3.url)
    assert [blob.path for blob in blobs] == [f"{s3.url}/{key}" for key in sorted(ODD_KEYS)]
    proxy.requests.clear()
    assert [blob.read(0, blob.size).decode() for blob in blobs] == sorted(ODD_KEYS)
    assert len(proxy.requests) == len(ODD_KEYS)  # the server took each direct signature


def test_globs_match_what_they_match_on_disk(s3, tmp_path):
    for name in "a.idx b.idx b.bin Z.idx .h.idx d/a.idx d/e/a.idx d/.g/a.idx d2/é.idx".split():  # noqa: SIM905
        storage.write_bytes(str(tmp_path / name), b"x")
    s3.upload(tmp_path)
    patterns = "* *.idx ?.bin [ab].* [!a]* */* d*/*.idx ** **/*.idx d/** d/**/a.* .* x* */*/a.idx"
    for pattern in patterns.split():
        on_disk = [
            path.replace(str(tmp_path), s3.url) for path in storage.glob(f"{tmp_path}/{pattern}")
        ]
        assert storage.glob(f"{s3.url}/{pattern}") == on_disk, pattern
        assert on_disk or pattern == "x*"


def test_a_listing_goes_past_1000_keys(s3):
    keys = [f"many/part {number:04} é" for number in range(1010)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: s3.put(key, b""), keys))
    assert storage.glob(f"{s3.url}/many/part*") == [f"{s3.url}/{key}" for key in keys]


def test_a_large_file_goes_up_in_parts_and_comes_back(s3, tmp_path):
    content = CONTENT * 60
    (tmp_path / "up").write_bytes(content)
    storage.copy_file(str(tmp_path / "up"), f"{s3.url}/x")
    storage.copy_file(f"{s3.url}/x", str(tmp_path / "down"))
    assert s3.get("x") == content == (tmp_path / "down").read_bytes()
    assert storage.open_blob(f"{s3.url}/x").version.endswith('-2"')


@pytest.mark.parametrize("size", [1, 16 << 20, (16 << 20) + 1, 10**12 + 1, 5 << 40])
def test_parts_tile_the_object_within_the_limits_of_s3(size):
    upload = objects.Upload("s3://bucket/key", size, "id")
    offsets, lengths = zip(*map(upload.span, upload.parts), strict=True)
    assert len(lengths) <= 10_000
    assert all(5 << 20 <= length <= 5 << 30 for length in lengths[:-1])
    assert lengths[-1] > 0
    assert [*offsets[1:], size] == [a + b for a, b in zip(offsets, lengths, strict=True)]


def _read_slices(blob):
    offsets = random.sample(range(200_000), 40)
    return all(blob.read(offset, 999) == CONTENT[offset : offset + 999] for offset in offsets)


def test_forked_children_do_not_share_the_parents_connection(s3):
    blob = storage.open_blob(s3.put("x", CONTENT))
    with multiprocessing.get_context("fork").Pool(3) as pool:
        children = pool.map_async(_read_slices, [blob] * 3)
        assert _read_slices(blob)
        assert children.get(timeout=60) == [True] * 3


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://bucket/x", 'not with "gs://"'),
        (Path("s3://bucket/x"), 'not with "s3:/"'),
        ("", "not a path"),
        (7, "not a path"),
        ("s3://", "is a bucket"),
        ("s3://bucket", "is a bucket"),
        ("s3://no bucket/x", "Invalid bucket name"),
        ("s3://absent-bucket/x", "no such bucket"),
        ("s3://absent-bucket/\udcff", "surrogates"),
    ],
)
def test_a_bad_path_is_refused_with_its_cause(s3, path, message):
    with pytest.raises(FeedlineError, match=message):
        storage.read_bytes(storage.as_path(path))


def test_a_staged_file_appears_whole_or_not_at_all(folder):
    storage.write_bytes(f"{folder}/x", b"old")
    with pytest.raises(KeyError), storage.staged(f"{folder}/x") as staged:
        Path(staged).write_bytes(b"half")
        raise KeyError
    assert storage.read_bytes(f"{folder}/x") == b"old"
    with storage.staged(f"{folder}/x") as staged:
        Path(staged).write_bytes(b"new")
    assert storage.read_bytes(f"{folder}/x") == b"new"
    assert len(storage.list_blobs(folder)) == 1


def test_a_working_folder_reaches_its_target_and_a_local_copy_comes_back(folder):
    with working_folder(folder) as working:
        storage.write_bytes(f"{working.local}/step/a", b"content")
        working.publish("step")
        working.discard("step")
    with local_copy(folder) as copy:
        assert Path(copy, "step/a").read_bytes() == b"content"
    assert storage.read_bytes(f"{folder}/step/a") == b"content"
