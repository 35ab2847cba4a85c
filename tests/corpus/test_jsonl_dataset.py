import gzip
import os
import pickle
import shutil
import struct
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import jsonl, refusal, run, sentences

from feedline import FeedlineError, JsonlDataset
from feedline.corpus import blocks, line_index
from feedline.corpus.rows import open_rows
from feedline.preparing import index
from feedline.storage import local_blob

TEXTS = sentences(300)
RECORDS = [{"text": text} for text in TEXTS]
INDEX = Path(".in.jsonl.index")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 512)


@pytest.mark.parametrize(
    "pack", [str.encode, lambda t: t.encode("utf-16"), lambda t: gzip.compress(t.encode())]
)
def test_records_and_lines_of_a_file_as_people_save_it(pack):
    Path("in.jsonl").write_bytes(
        pack("\ufeff"[: pack is str.encode] + jsonl(TEXTS).decode().replace("\n", "\r\n \n")[:-4])
    )
    for dataset in (JsonlDataset("in.jsonl"), pickle.loads(pickle.dumps(JsonlDataset("in.jsonl")))):
        assert list(dataset) == RECORDS
        assert (dataset[-1], dataset.line(-1)) == (RECORDS[-1], 599)


def test_the_command_builds_the_same_index_which_is_then_used(monkeypatch):
    Path("in.jsonl").write_bytes(jsonl(TEXTS))
    JsonlDataset("in.jsonl")
    alone = INDEX.read_bytes()
    INDEX.unlink()
    assert "300 records; index written" in run("index", ".", "--workers", 3).out
    assert INDEX.read_bytes() == alone
    assert "up to date" in run("index", "in.jsonl").out
    monkeypatch.delattr(line_index, "scan")
    assert list(JsonlDataset("in.jsonl")) == RECORDS


@pytest.mark.parametrize("hashed_bytes", [1 << 20, 0], ids=["small", "large"])
def test_a_change_is_noticed_even_with_the_same_size_and_time(monkeypatch, hashed_bytes):
    monkeypatch.setattr(local_blob, "_STAMP_HASHED_BYTES", hashed_bytes)
    Path("in.jsonl").write_bytes(jsonl(TEXTS))
    before = os.stat("in.jsonl")
    JsonlDataset("in.jsonl")
    Path("in.jsonl").write_bytes(jsonl(TEXTS[::-1]))
    os.utime("in.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(JsonlDataset("in.jsonl")) == RECORDS[::-1]


@pytest.mark.parametrize("count", [3, 300])
def test_the_index_goes_to_the_cache_where_it_cannot_be_written(monkeypatch, cache_dir, count):
    Path("in.jsonl").write_bytes(jsonl(TEXTS[:count]))
    INDEX.mkdir()  # stops root too, whom permissions would not
    monkeypatch.setattr(index, "_can_write", lambda folder: False)
    assert cache_dir in run("index", "in.jsonl").out
    monkeypatch.delattr(line_index, "scan")
    assert list(JsonlDataset("in.jsonl")) == RECORDS[:count]


def test_a_damaged_index_is_rebuilt_and_a_newer_one_is_refused():
    Path("in.jsonl").write_bytes(jsonl(TEXTS))
    JsonlDataset("in.jsonl")
    whole = INDEX.read_bytes()
    for damaged in (
        b"",
        whole[:20],
        whole[:-1],
        whole[:16] + struct.pack("<Q", 2**60) + whole[24:],
    ):
        INDEX.write_bytes(damaged)
        assert len(JsonlDataset("in.jsonl")) == 300
        assert INDEX.read_bytes() == whole
    INDEX.write_bytes(whole[:8] + b"\2" + whole[9:])
    with pytest.raises(FeedlineError, match="Upgrade feedline"):
        JsonlDataset("in.jsonl")


@pytest.mark.parametrize("value", [0, 5, 2**60, 2**64 - 1])
def test_a_damaged_entry_never_gives_another_record(value):
    Path("in.jsonl").write_bytes(jsonl(TEXTS))
    JsonlDataset("in.jsonl")
    with INDEX.open("r+b") as file:
        file.seek(40 + 16 * 7)
        file.write(struct.pack("<Q", value))
    for number in (6, 7):
        with pytest.raises(FeedlineError):
            JsonlDataset("in.jsonl")[number]


def test_touch_is_no_error_but_a_cut_of_the_file_or_of_its_mapped_index_is(monkeypatch):
    monkeypatch.setattr(line_index, "_MAPPED_BYTES", 0)
    Path("in.jsonl").write_bytes(jsonl(TEXTS))
    held = JsonlDataset("in.jsonl")
    mapped = JsonlDataset("in.jsonl")
    os.utime("in.jsonl", (1, 1))
    os.utime(INDEX, (1, 1))
    assert list(held) == list(mapped) == RECORDS
    for path, dataset in (INDEX, mapped), ("in.jsonl", held):
        os.truncate(path, 10)
        with pytest.raises(FeedlineError, match=f"{path} was changed or replaced"):
            dataset[-1]


def test_the_stored_index_is_used(monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "dataset", "copy")
    monkeypatch.delattr(line_index, "scan")
    dataset = JsonlDataset("copy/mill.jsonl")
    assert (len(dataset), dataset[2], dataset.line(2)) == (5, {"text": ["the", "mill turns"]}, 4)


def test_faults_name_their_place():
    Path("in.jsonl").write_bytes(b'{"a": NaN}\n\n{"a": \n{"a": "\xff"}\n')
    dataset = JsonlDataset("in.jsonl")
    assert str(dataset[0]) == "{'a': nan}"
    for number, cause in (1, "line 3: not valid JSON"), (2, "line 4: .* UTF-8"), (3, "3 records"):
        with pytest.raises(FeedlineError, match=cause):
            dataset[number]
    Path("in.jsonl").write_bytes(b'[\n{"a": 1}\n]\n')
    for read in (lambda: dataset[0], lambda: JsonlDataset("in.jsonl")):
        with pytest.raises(FeedlineError, match=r"changed or replaced|one JSON array"):
            read()
    Path("in.gz").write_bytes(gzip.compress(b"{}"))
    assert "uncompressed" in refusal("index", "in.gz")


def parquet_of(texts):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": texts}), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("save", [jsonl, lambda texts: gzip.compress(jsonl(texts)), parquet_of])
def test_a_worker_that_is_spawned_after_a_touch_reads_on_but_not_after_an_overwrite(save):
    Path("in").write_bytes(save(["a"]))
    rows = open_rows("in")
    os.utime("in", (1, 1))
    assert pickle.loads(pickle.dumps(rows))[0]["text"] == "a"
    Path("in").write_bytes(save(["b"]))
    with pytest.raises(FeedlineError, match="in was changed or replaced"):
        pickle.loads(pickle.dumps(rows))
