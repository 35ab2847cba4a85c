"""A line of many gigabytes is refused soon after it has passed the limit, by every reader."""

import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import zstandard
from support.commands import refusal

from feedline import FeedlineError, JsonlDataset
from feedline.corpus import blocks
from feedline.corpus.rows import read_rows
from feedline.storage.local_blob import LocalBlob

GIB = 1 << 30


@pytest.fixture
def bytes_read(monkeypatch):
    """By this process and its workers. The disk seems to have room for any output."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4 << 20)
    monkeypatch.setattr(blocks, "HIGHEST_RECORD_LIMIT_BYTES", 300 << 20)
    usage = shutil.disk_usage(".")._replace(free=1 << 50)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    total = multiprocessing.Value("q", 0)
    read = LocalBlob._read

    def counted(blob, offset, length):
        with total.get_lock():
            total.value += length
        return read(blob, offset, length)

    monkeypatch.setattr(LocalBlob, "_read", counted)
    return total


def error_of(function, *arguments):
    with pytest.raises(FeedlineError) as caught:
        function(*arguments)
    return str(caught.value)


READERS = {
    "prepare": lambda prepare: prepare("in", call=refusal),
    "shuffle": lambda _: refusal("shuffle", "in", "-o", "out", "--workers", 1),
    "index": lambda _: refusal("index", "in", "--workers", 1),
    "JsonlDataset": lambda _: error_of(JsonlDataset, "in"),
    "read_rows": lambda _: error_of(list, read_rows("in")),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_plain_line_is_not_read_to_its_end(prepare, bytes_read, reader):
    Path("in").write_bytes(b'{"text": "first"}\n{"text": "')
    os.truncate("in", 20 * GIB)  # sparse
    assert "in, line 2: the record is longer than" in READERS[reader](prepare)
    assert GIB // 4 < bytes_read.value < GIB // 3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_compressed_line_is_not_read_to_its_end(prepare, bytes_read, workers):
    """The archive is damaged after 100 GB, which would be the error if reading got that far."""
    frames = zstandard.compress(b'{"text": "') + zstandard.compress(b"a" * (1 << 24)) * 6400
    Path("in").write_bytes(frames + b"damage")
    message = prepare("in", "--max-record-size", "1M", "--workers", workers, call=refusal)
    assert "in, line 1: the record is longer than" in message
