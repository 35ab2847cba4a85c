"""A local file that changes under its reader is an error, and one that is only touched is not."""

import os
import random

import pytest

from feedline import FeedlineError, storage
from feedline.errors import FeedlineWarning

SIZES = [20_000, 2 << 20]


def opened(tmp_path, size):
    path = tmp_path / "x"
    path.write_bytes(content := random.Random(0).randbytes(size))
    os.utime(path, (1000, 1000))
    return path, content, storage.open_blob(str(path)).tolerating_touch()


def replace_keeping_the_time(path, content):
    path.with_name("new").write_bytes(content[::-1])
    os.utime(path.with_name("new"), (1000, 1000))
    path.with_name("new").replace(path)


CHANGES = {
    "overwritten": lambda path, content: path.write_bytes(content[::-1]),
    "cut": lambda path, content: os.truncate(path, 100),
    "grown": lambda path, content: path.write_bytes(content + b"x"),
    "replaced": replace_keeping_the_time,
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("change", CHANGES)
def test_every_way_to_read_notices_a_change(tmp_path, size, change):
    path, content, blob = opened(tmp_path, size)
    mapped = blob.map()
    CHANGES[change](path, content)
    reads = [
        lambda: blob.read(5000, 10),
        lambda: blob.read_many([0, 5000], 10),
        lambda: blob.read_into(5000, memoryview(bytearray(10))),
        blob.map,
    ]
    if change == "replaced":  # a mapping keeps the file that it has
        mapped.check()
        assert mapped.content[:] == content
    else:
        reads.append(mapped.check)
    for read in reads:
        with pytest.raises(FeedlineError, match="/x was changed or replaced"):
            read()


@pytest.mark.parametrize("size", SIZES)
def test_a_touch_stops_nothing_and_is_mentioned_once_if_in_doubt(tmp_path, size, recwarn):
    path, content, blob = opened(tmp_path, size)
    mapped = blob.map()
    path.touch()
    mapped.check()
    assert blob.read_many([0, 5000], 10) == [content[:10], content[5000:5010]]
    assert [warning.category for warning in recwarn] == [FeedlineWarning] * (size == SIZES[1])


@pytest.mark.parametrize("size", SIZES)
def test_a_replacement_that_differs_in_one_byte_is_no_touch(tmp_path, size):
    """As `sed -i` makes it, or any program that writes a new file and renames it."""
    path, content, blob = opened(tmp_path, size)
    edited = bytearray(content)
    edited[size // 4] ^= 1
    storage.write_bytes(str(path), edited)
    for _ in range(2):
        with pytest.raises(FeedlineError, match="/x was changed or replaced"):
            blob.read(size // 4, 1)


def test_an_edit_in_place_between_the_compared_places_is_warned_of(tmp_path):
    path, _, blob = opened(tmp_path, SIZES[1])
    with path.open("r+b") as file:
        file.seek(SIZES[1] // 4)
        file.write(b"edited")
    with pytest.warns(FeedlineWarning, match="If its content was edited, start again"):
        blob.read(0, 1)


def test_a_stale_stat_does_not_pass_for_a_replaced_file(tmp_path, monkeypatch):
    """NFS answers `stat` from a cache, and asks the server only when the file is opened."""
    path = tmp_path / "x"
    path.write_bytes(b"old")
    stale = os.stat(path)
    storage.write_bytes(str(path), b"the new content")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *_, **__: stale)
        assert storage.read_bytes(str(path)) == b"the new content"
