"""Files as people save them give the clean file's result, or a message with place and cause."""

import bz2
import gzip
import json
import lzma
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support.commands import documents_in, jsonl, origins_in, pair_bytes, refusal, run, sentences

from feedline.corpus import blocks

TEXTS = [*sentences(60), "a\u2028b\x85c\r\nd", "\ufeffmark", "x" * 5000]
CLEAN = jsonl(TEXTS)
BOM = b"\xef\xbb\xbf"


def long_window(content):
    settings = zstandard.ZstdCompressionParameters(window_log=30, write_content_size=False)
    compressor = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return compressor.compress(content) + compressor.flush()


SAVED = {
    "mark": BOM + CLEAN,
    "marks of joined files": BOM + jsonl(TEXTS[:20]) + BOM + jsonl(TEXTS[20:]),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\r\n" + CLEAN.replace(b"\n", b"\n\n  \n"),
    "no final newline": CLEAN[:-1],
    "indented": b" " + CLEAN.replace(b"}\n", b"} \n\t"),
    "other fields": CLEAN.replace(b'{"text"', b'{"a": NaN, "b": "\\ud800", "c": 1e999, "text"'),
    "escaped": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode(),
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "UTF-16-BE without a mark": CLEAN.decode().encode("utf-16-be"),
    "UTF-32": CLEAN.decode().encode("utf-32"),
    "gzip members": gzip.compress(BOM + CLEAN[:999]) + gzip.compress(CLEAN[999:-1]),
    "gzip of UTF-16": gzip.compress(CLEAN.decode().encode("utf-16")),
    "zstd frames": zstandard.compress(CLEAN[:999]) + zstandard.compress(CLEAN[999:]),
    "zstd --long": long_window(CLEAN),
    "zstd after a skippable frame": b"\x50\x2a\x4d\x18\1\0\0\0x" + zstandard.compress(CLEAN),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_clean_result(prepare, expected, form):
    Path("my déjà [1].jsonl").write_bytes(SAVED[form])
    prepare("my déjà [1].jsonl")
    assert documents_in("out") == expected(TEXTS)
    lines = range(3, 3 * len(TEXTS) + 1, 3) if form == "blank lines" else range(1, len(TEXTS) + 1)
    assert [line for _, line in origins_in("out")] == list(lines)


BAD = {
    b'{"text": "cut': "the line ends before the record does",
    b'{"text": "a"} {"text": "b"}': "more follows the record",
    b'{"text": "a",\n"more": {}}': "not valid JSON",
    b"{'text': 'a'}": "not valid JSON",
    b'{"id": 1, "content": "a"}': 'no field "text" (this record has: id, content). Use --key c',
    b'{"text": null}': '"text" is null',
    b'{"text": ["a", 5]}': "has an item that is a number",
    b'{"text": "caf\xe9"}': "not valid UTF-8 (byte 0xe9",
    b'{"text": "\\ud83d"}': "lone surrogate",
    b'["text"]': "not a JSON object",
    b"\0\0\0": "not valid JSON",
    b'{"text": "a", "b": %b}' % (b"[" * 501 + b"]" * 501): "nested more than 500",
    b'{"text": "a", "b": %b}' % (b"[" * 7000): "nested more than 500",
    b'{"text": "%b"}' % (b"x" * 9000): "longer than the limit of 8,192 bytes",
    b'{"text": "%b"}' % (b"x" * 200_000): "longer than the limit of 8,192 bytes",
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line", BAD, ids=range(len(BAD)))
def test_a_bad_record_is_reported_with_its_line_or_skipped(prepare, expected, line, pack):
    Path("in.jsonl").write_bytes(pack(b"\n" + CLEAN + line + b"\n" + CLEAN + line))
    words = "in.jsonl", "--max-record-size", "8K", "--workers", 2
    message = prepare(*words, call=refusal)
    assert f"in.jsonl, line {len(TEXTS) + 2}: " in message
    assert BAD[line] in message
    assert os.listdir() == ["in.jsonl"]
    prepare(*words, "--on-error", "skip")
    assert documents_in("out") == expected(TEXTS * 2)
    assert origins_in("out")[-1][1] == 2 * len(TEXTS) + 2 + line.count(b"\n")


def test_brackets_in_text_are_not_nesting(prepare, expected):
    texts = ['\\"' + "[{" * 600]
    Path("in.jsonl").write_bytes(jsonl(texts))
    prepare("in.jsonl")
    assert documents_in("out") == expected(texts)


def parquet(table, **settings):
    pq.write_table(table, sink := pa.BufferOutputStream(), **settings)
    return sink.getvalue().to_pybytes()


def arrow(table, new=pa.ipc.new_stream):
    with new(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue().to_pybytes()


TABLE = pa.table({"id": range(len(TEXTS)), "text": TEXTS})
RECORDS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(RECORDS).encode(), "line 1: the file is one JSON array"),
        (json.dumps(RECORDS, indent=2).encode(), "line 1: the file is one JSON array"),
        (gzip.compress(CLEAN)[:-20], "the gzip archive is cut off"),
        (gzip.compress(CLEAN)[:-8] + bytes(8), "the gzip archive is damaged"),
        (
            zstandard.compress(CLEAN) + zstandard.compress(CLEAN)[:-1],
            "line 64: the zstd archive is cut",
        ),
        (CLEAN.decode().encode("utf-16")[:-1], "not valid UTF-16"),
        (parquet(TABLE)[:-9], "cut off or damaged"),
        (arrow(TABLE)[:-8], "cut off"),
        (parquet(TABLE.drop_columns("text")), 'no field "text" (this file has: id)'),
        (b"PK\3\4" + CLEAN, "a zip archive"),
        (b"", "there are no records"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_even_when_skipping(prepare, content, cause):
    Path("in").write_bytes(content)
    assert cause in prepare("in", "--on-error", "skip", call=refusal)
    assert os.listdir() == ["in"]


def test_tables_and_lines_mix_and_shuffle_alike(prepare, expected):
    forms = [CLEAN, parquet(TABLE), parquet(TABLE, row_group_size=5), arrow(TABLE)]
    forms.append(arrow(TABLE, pa.ipc.new_file))
    for number, content in enumerate(forms):
        Path(f"{number}.data").write_bytes(content)
    prepare("*.data", "--workers", 2)
    assert documents_in("out") == expected(TEXTS * 5)
    assert origins_in("out") == [
        (f"{n}.data", row + 1) for n in range(5) for row in range(len(TEXTS))
    ]
    prepare("*.data", "--shuffle")
    prepare(*["0.data"] * 5, "--shuffle", output="lines")
    assert pair_bytes("out") == pair_bytes("lines")


@pytest.mark.parametrize("write", [parquet, arrow, None])
@pytest.mark.parametrize("nested", [True, False])
def test_a_dotted_key_is_a_path_or_a_name(prepare, expected, write, nested):
    rows = [{"a": {"b": t, "c": 1}} if nested else {"a.b": t} for t in ("one", None, "two")]
    content = (
        write(pa.Table.from_pylist(rows)) if write else "\n".join(map(json.dumps, rows)).encode()
    )
    Path("in").write_bytes(content)
    assert f"{'row' if write else 'line'} 2: " in prepare("in", "--key", "a.b", call=refusal)
    prepare("in", "--key", "a.b", "--on-error", "skip")
    assert documents_in("out") == expected(["one", "two"])


def test_a_key_may_hold_what_json_escapes(prepare, expected):
    Path("in").write_text(json.dumps({'say "a\\b"': "one"}))
    prepare("in", "--key", 'say "a\\b"')
    assert documents_in("out") == expected(["one"])


@pytest.mark.parametrize("write", [parquet, arrow])
def test_only_the_field_of_the_key_has_to_be_readable(prepare, expected, write):
    kind = pa.struct({"text": pa.string(), "seen": pa.timestamp("us")})
    rows = [{"text": text, "seen": 2**62} for text in TEXTS[:9]]
    Path("in").write_bytes(write(pa.table({"page": pa.array([*rows, None, *rows], kind)})))
    assert '"page" is null' in prepare("in", "--key", "page.text", "--on-error", "skip").err
    assert documents_in("out") == expected(TEXTS[:9] * 2)
    assert "row 1: a value cannot be read" in prepare("in", "--key", "page.seen", call=refusal)


def test_what_datasets_saves_is_read_in_its_order(prepare, expected):
    import datasets

    saved = datasets.Dataset.from_dict({"text": TEXTS})
    saved.save_to_disk("saved", num_shards=3)
    datasets.load_from_disk("saved").map(lambda row: {"text": "a cache file"})
    prepare("saved")
    assert documents_in("out") == expected(TEXTS)
    datasets.DatasetDict(train=saved, test=saved).save_to_disk("both")
    assert "holds the splits test, train" in prepare("both", call=refusal)


def test_a_folder_gives_its_records_in_code_point_order_and_never_the_output(prepare):
    for name in ("b/1.jsonl", "a.jsonl", "B.json", ".hidden.jsonl", "notes.md"):
        Path("in", name).parent.mkdir(exist_ok=True, parents=True)
        Path("in", name).write_bytes(jsonl([name]))
    for _ in range(2):
        assert "notes.md" in prepare("in", output="in/out").err
        assert [name for name, _ in origins_in("in/out")] == ["B.json", "a.jsonl", "1.jsonl"]


@pytest.mark.parametrize("seed", range(12))
def test_any_block_size_cuts_the_same_lines(monkeypatch, seed):
    draw = random.Random(seed)
    lines = [
        draw.choice([b"", b" \r", b"%d" % n + b"x" * draw.choice([0, 3, 40])]) for n in range(25)
    ]
    content = draw.choice([b"", BOM]) + b"\n".join(lines) + draw.choice([b"", b"\n"])
    Path("in").write_bytes(draw.choice([bytes, gzip.compress])(content))
    results = set()
    for size in (1, 2, 3, 7, 64, 4096):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
        run("shuffle", "in", "-o", "out", "--seed", 1, "--workers", 1)
        results.add(Path("out").read_bytes())
    [result] = results
    assert sorted(result.split(b"\n")[:-1]) == sorted(line for line in lines if line.strip())
