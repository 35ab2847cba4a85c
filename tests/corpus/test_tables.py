"""Parquet and Arrow files of any framing and any size of row."""

import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from feedline import FeedlineError, storage
from feedline.corpus import parquet, tables
from feedline.corpus.inputs import open_input
from feedline.corpus.rows import read_rows

ROWS = [{"id": number, "text": f"row {number}"} for number in range(30)]
TABLE = pa.Table.from_pylist(ROWS)


def arrow(table, new=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue().to_pybytes()


def written(write, table, **settings):
    sink = pa.BufferOutputStream()
    write(table, sink, **settings)
    return sink.getvalue().to_pybytes()


def rows_of(path, content):
    path.write_bytes(content)
    return [row for _, row in read_rows(str(path))]


FRAMINGS = {
    "joined streams": lambda: arrow(TABLE[:9]) + arrow(TABLE[:0]) + arrow(TABLE[9:]),
    "stream of before 0.15": lambda: arrow(TABLE, use_legacy_format=True),
    "file of before 0.15": lambda: arrow(TABLE, pa.ipc.new_file, use_legacy_format=True),
    "compressed buffers": lambda: arrow(TABLE, compression="zstd"),
    "Feather 1": lambda: written(feather.write_feather, TABLE, version=1),
    "Feather 2": lambda: written(feather.write_feather, TABLE),
    "page index": lambda: written(pq.write_table, TABLE, row_group_size=4, write_page_index=True),
}


@pytest.mark.filterwarnings("ignore:.*[Ff]eather")
@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_sound_file_gives_all_its_rows(tmp_path, framing):
    assert rows_of(tmp_path / "in.arrow", FRAMINGS[framing]()) == ROWS


@pytest.mark.parametrize("legacy", [False, True])
def test_joined_streams_that_are_cut_anywhere_else_than_between_them_are_refused(tmp_path, legacy):
    first = arrow(TABLE[:9], use_legacy_format=legacy)
    whole = first + arrow(TABLE[9:16], use_legacy_format=legacy)
    for size in set(range(8, len(whole), 2)) - {len(first)}:
        with pytest.raises(FeedlineError, match="cut off"):
            rows_of(tmp_path / "in.arrow", whole[:size])


@pytest.mark.parametrize(
    "write", [lambda t: arrow(t, pa.ipc.new_file), lambda t: written(pq.write_table, t)]
)
def test_joined_files_with_footers_are_refused_and_never_read_in_part(tmp_path, write):
    first = write(pa.Table.from_pylist(ROWS[10:20]))
    with pytest.raises(FeedlineError, match="several files joined"):
        rows_of(tmp_path / "in", first + write(pa.Table.from_pylist(ROWS[20:])))


@pytest.mark.parametrize("distinct", [True, False], ids=["plain", "dictionary"])
def test_a_batch_of_long_rows_is_no_larger_than_one_of_short_rows(tmp_path, monkeypatch, distinct):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 50_000)
    texts = [f"{number * distinct:10000}" for number in range(300)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "in", use_dictionary=not distinct)
    entry = open_input(storage.open_blob(str(tmp_path / "in")))
    batches = [batch for batch, _ in tables.read_batches(entry, key="text")]
    assert 40_000 < max(batch.nbytes for batch in batches) <= 50_000
    assert pa.Table.from_batches(batches)["text"].to_pylist() == texts


def test_rows_come_one_by_one_once_a_batch_is_too_large_for_arrow(tmp_path, monkeypatch):
    """The real limit takes gigabytes to reach, so here it is 8 rows."""
    iter_batches = pq.ParquetFile.iter_batches

    def limited(file, **settings):
        for batch in iter_batches(file, **settings):
            if batch.num_rows > 8:
                raise pa.ArrowNotImplementedError("Nested data conversions not implemented")
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", limited)
    assert rows_of(tmp_path / "in", written(pq.write_table, TABLE)) == ROWS


@pytest.mark.parametrize(("legacy", "mark_bytes"), [(False, 8), (True, 4)])
def test_the_advice_for_a_stream_without_its_end_mark_works(tmp_path, legacy, mark_bytes):
    with pytest.raises(FeedlineError, match="writer was not closed") as caught:
        rows_of(tmp_path / "FILE", arrow(TABLE, use_legacy_format=legacy)[:-mark_bytes])
    command = str(caught.value).partition("append the mark: ")[2]
    subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True)
    assert [row for _, row in read_rows(str(tmp_path / "FILE"))] == ROWS
