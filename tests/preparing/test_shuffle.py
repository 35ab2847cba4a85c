import faulthandler
import gzip
import itertools
import json
import os
import re
import resource
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare
from support.commands import refusal, run
from support.small_blocks import FEEDLINE

from feedline.errors import FeedlineWarning
from feedline.jobs.items import Items, sort_order, take_bytes
from feedline.jobs.sorting import Sorter
from feedline.jobs.spool import Spool
from feedline.order.corpus import record_keys
from feedline.order.hashing import derive_key
from feedline.preparing import shuffle_in_memory, shuffle_scatter
from feedline.storage import local

MASK = 2**64 - 1


def mixed(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def in_order(files, seed):
    """The documented order, in plain integers."""
    keyed = []
    for file, lines in enumerate(files):
        inner, outer = (derive_key(seed, "corpus", file, round_) for round_ in (0, 1))
        for record, line in enumerate(lines, 1):
            keyed.append((mixed(mixed(inner + record * 0x9E3779B97F4A7C15 & MASK) ^ outer), line))
    return b"".join(line for _, line in sorted(keyed))


@pytest.fixture
def files():
    lines = [[b"%d.%d%b\n" % (f, n, b"x" * (n * 37 % 90)) for n in range(400)] for f in range(2)]
    lines[0][7] = b"\xff not text, and long " * 500 + b"\r\n"
    Path("a").write_bytes(b"".join(lines[0])[:-1])
    Path("b").write_bytes(gzip.compress(b"\n".join(lines[1])))
    return lines


def test_the_order_is_pinned():
    Path("a").write_bytes(b"0\n1\n2\n3\n4\n5\n")
    Path("b").write_bytes(b"6\n7\n8\n9\n")
    run("shuffle", "a", "b", "-o", "out", "--seed", 1234)
    assert Path("out").read_text().split() == list("5410286793")


@pytest.mark.parametrize("resources", [[1, "4G"], [1, "1K"], [3, "20K"]])
def test_lines_are_sorted_by_their_keys_with_any_resources(files, resources):
    words = "--workers", resources[0], "--memory", resources[1]
    ending = run("shuffle", "a", "b", "-o", "out", "--seed", 5, *words)
    assert Path("out").read_bytes() == in_order(files, 5)
    assert "Shuffled 800 lines" in ending.out
    assert "dropped 399 blank lines" in ending.out
    assert sorted(os.listdir()) == ["a", "b", "out"]


@pytest.mark.parametrize("memory", ["4G", "50K", "1K"], ids=["mapped", "too many lines", "too big"])
def test_one_plain_file_gets_the_same_order_whether_or_not_it_fits_in_memory(files, memory):
    Path("a").write_bytes(b"\xef\xbb\xbf" + b" \r\n".join(files[0]) + b"\n")
    words = "shuffle", "a", "--seed", "5", "--memory", memory
    ending = run(*words, "-o", "s/x", "--shards", 3)
    assert ("Scattering" not in ending.err) == (memory == "4G")
    assert "dropped 400 blank lines" in ending.out
    parts = [path.read_bytes() for path in sorted(Path("s").iterdir())]
    assert [part.count(b"\n") for part in parts] == [133, 133, 134]
    assert b"".join(parts) == subprocess.check_output([*FEEDLINE, *words]) == in_order(files[:1], 5)
    assert "a, line 15: " in refusal(*words, "-o", "out", "--max-record-size", "2K")


def test_a_file_of_blank_lines_gives_an_empty_one():
    Path("a").write_bytes(b"\n \n")
    run("shuffle", "a", "-o", "out")
    assert Path("out").read_bytes() == b""


@pytest.mark.parametrize("bits", [2, 12, 64])
def test_keys_that_differ_only_in_their_low_bits_are_sorted_too(bits):
    draw = np.random.default_rng(bits)
    keys, files = draw.integers(2**bits, size=70_000, dtype=np.uint64), draw.permutation(70_000)
    assert sort_order(keys, files).tolist() == np.lexsort((files, keys)).tolist()


def test_equal_keys_go_by_file_also_out_of_memory(monkeypatch):
    monkeypatch.setattr(
        shuffle_scatter, "record_keys", lambda seed, file, n: record_keys(seed, 0, n)
    )
    for name in "abc":
        Path(name).write_text("".join(f"{number} {name * 900}\n" for number in range(20)))
    run("shuffle", "a", "b", "c", "-o", "out", "--memory", "1K", "--workers", 2)
    assert [line[-1] for line in Path("out").read_text().splitlines()] == list("abc" * 20)


@pytest.mark.parametrize(("shards", "memory"), [(1, "4G"), (7, "1K"), (7, "4G"), (801, "4G")])
def test_shards_are_even_cuts_of_the_one_order(files, shards, memory):
    run("shuffle", "a", "b", "-o", "s/x.txt", "--seed", 5, "--shards", shards, "--memory", memory)
    parts = [Path(f"s/x-{n:05d}-of-{shards:05d}.txt").read_bytes() for n in range(shards)]
    assert b"".join(parts) == in_order(files, 5)
    assert {part.count(b"\n") for part in parts} <= {800 // shards, 800 // shards + 1}
    assert len(os.listdir("s")) == shards


def test_a_drawn_seed_is_shown_and_repeats_the_order(files):
    seeds = [re.search(r"Seed: (\d+)", run("shuffle", "a", "b", "-o", n).err)[1] for n in "xy"]
    assert seeds[0] != seeds[1]
    assert Path("x").read_bytes() == in_order(files, int(seeds[0]))


def test_it_filters_standard_input_and_ends_quietly_at_a_closed_pipe(files):
    command = [*FEEDLINE, "shuffle", "--seed", "5"]
    for content, lines in (Path("b").read_bytes(), files[1]), (b"", []):
        done = subprocess.run(command, input=content, capture_output=True, check=True)
        assert done.stdout == in_order([lines], 5)
    with subprocess.Popen([*command, "a"], stdout=-1, stderr=-1) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()


def test_a_file_is_shuffled_in_place_but_not_among_others(files):
    assert "both an input and the output" in refusal("shuffle", "a", "b", "-o", "a")
    os.chmod("a", 0o600)
    run("shuffle", "a", "-o", "a", "--seed", 5)
    assert os.stat("a").st_mode & 0o777 == 0o600
    assert Path("a").read_bytes() == in_order(files[:1], 5)


def test_a_long_line_is_refused_with_its_place(files):
    assert "a, line 8: " in refusal("shuffle", "a", "-o", "out", "--max-record-size", "2K")


TABLES = {
    "a.csv": [b'%d,"say ""hi"", 5"" disk",a 3" one\r\n' % n for n in range(200)],
    "b.csv.gz": [b"%d,plain,row\r\n" % n for n in range(150)],
}
HEADER = b"id,text,more\r\n"


@pytest.mark.parametrize("names", [["a.csv"], [*TABLES]], ids=["mapped", "through scratch"])
def test_a_header_stays_on_top_of_each_output_and_moves_no_row(names):
    Path("a.csv").write_bytes(b"\xef\xbb\xbf\n" + HEADER + b"".join(TABLES["a.csv"]))
    Path("b.csv.gz").write_bytes(gzip.compress(HEADER + b"".join(TABLES["b.csv.gz"])))
    words = "shuffle", *names, "--seed", "5", "--workers", "2"
    wanted = in_order([TABLES[name] for name in names], 5)
    run(*words, "--header", "-o", "s/x.csv", "--shards", 3)
    parts = [path.read_bytes() for path in sorted(Path("s").iterdir())]
    assert [part[: len(HEADER)] for part in parts] == [HEADER] * 3
    assert b"".join(part[len(HEADER) :] for part in parts) == wanted
    assert subprocess.check_output([*FEEDLINE, *words, "--header"]) == HEADER + wanted
    with pytest.warns(FeedlineWarning, match=r"a\.csv.* add --header"):
        run(*words, "-o", "out")


def test_headers_must_agree_and_one_alone_is_kept():
    Path("a.tsv").write_text("id\ttext\n")
    Path("b.tsv").write_text("text\tid\na\t1\n")
    assert "need the same columns" in refusal("shuffle", "a.tsv", "b.tsv", "-o", "x", "--header")
    Path("c.csv").write_text("sep=;\nid;text\n")
    assert "a note for Excel" in refusal("shuffle", "c.csv", "-o", "x", "--header")
    for memory in ("4G", "1"):
        run("shuffle", "a.tsv", "-o", "x", "--header", "--memory", memory)
        assert Path("x").read_text() == "id\ttext\n"


ROWS = [{"id": number, "text": "a b c"} for number in range(3000)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS[:100])


@pytest.mark.filterwarnings("ignore:The first line of")
@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("q.csv", "1,x\n" * 500 + '2,"first\n\nsecond"\n', 501),
        ("q.csv", 'text\n"a ""b""\nc"\n', 2),
        ("q.csv", 'id|text\n1|"first\nsecond"\n', 2),
        ("q.tsv", '1\tx\n2\t"first\nsecond"\n', 3),
        ("array", json.dumps(ROWS[:2], indent=1), 1),
        ("long array", json.dumps(ROWS, indent=1), 1),
        ("rows", "[" + ",\n".join(map(json.dumps, ROWS)) + "]\n", 1),
        ("joined.jsonl", LINES + json.dumps(ROWS[0], indent=1) + "\n", 101),
    ],
    ids=range(8),
)
def test_records_that_span_lines_are_refused_before_anything_is_replaced(name, content, line):
    Path(name).write_text(content)
    message = refusal("shuffle", name, "-o", name, "--workers", 1)
    assert re.search(f"{name}, line {line}: .* spans several lines", message)
    assert os.listdir() == [name]
    assert Path(name).read_text() == content


@pytest.mark.filterwarnings("ignore:The first line of")
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("quotes.tsv", [b'1\t"Hello there.\n', b'2\tGoodbye."\n']),
        ("bars.csv", [b"1,a\n", b'2,b|"c\n']),
        ("quotes.txt", [b'"Hello,\n', b"{\n", b'there"\n']),
        ("cut.jsonl", [b'{"a": 1,\n', b'{"a": 2}\n', b'{"a": 3}\n']),
        ("arrays.jsonl", [b'["a"]\n', b'["b"]\n']),
        ("zeros", [b"1\0name\n", b"2\0other\n"]),
        ("zeros", [b"\0\0\0\0\n", b"a\n"]),
    ],
    ids=range(7),
)
def test_odd_lines_that_are_whole_records_are_shuffled_as_they_are(name, lines):
    Path(name).write_bytes(b"".join(lines))
    run("shuffle", name, "-o", "out", "--seed", 5)
    assert Path("out").read_bytes() == in_order([lines], 5)


def test_a_file_that_is_cut_while_it_is_mapped_gives_an_error(files, monkeypatch):
    Path("a").write_bytes(b"".join(files[0]))

    def cut_and_take(*arguments):
        faulthandler.disable()  # or pytest would report the child's crash
        os.truncate("a", 0)
        return take_bytes(*arguments)

    monkeypatch.setattr(shuffle_in_memory, "take_bytes", cut_and_take)
    assert "a was changed or replaced" in refusal("shuffle", "a", "-o", "out")
    assert not os.path.exists("out")


def test_a_pipe_is_not_read_if_the_output_cannot_be_written():
    Path("file").touch()
    with subprocess.Popen([*FEEDLINE, "shuffle", "-o", "file/out"], stdin=-1, stderr=-1) as job:
        assert job.wait(timeout=60) == 1
        assert b"Cannot write in" in job.stderr.read()


def test_lines_may_end_in_a_carriage_return():
    Path("mac").write_bytes(b"a\rb\rc\rd\r")
    run("shuffle", "mac", "-o", "out", "--seed", 5)
    assert Path("out").read_bytes() == in_order([[b"a\n", b"b\n", b"c\n", b"d\n"]], 5)


def test_many_files_and_runs_need_few_descriptors():
    files = [[b"%d %b\n" % (number, b"x" * 1000)] for number in range(200)]
    for number, lines in enumerate(files):
        Path(f"{number:03}.txt").write_bytes(lines[0])
    subprocess.run(
        [
            *FEEDLINE,
            *["shuffle", ".", "-o", "out", "--seed", "5", "--memory", "2K", "--workers", "2"],
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)),
        check=True,
    )
    assert Path("out").read_bytes() == in_order(files, 5)


@pytest.mark.parametrize("budget_bytes", [1 << 20, 1], ids=["in memory", "out of memory"])
@pytest.mark.parametrize("count", [3, 4, 5])
def test_all_orders_are_equally_likely(folder, count, budget_bytes):
    sorter = Sorter(shuffle_scatter.LINE, 1, Spool(str(folder), "run"), budget_bytes, 1, 63)
    orders = list(itertools.permutations(range(count)))
    seen = Counter()
    for seed in range(max(6 * len(orders), 240)):
        keys = [*record_keys(seed, 0, np.arange(2)), *record_keys(seed, 1, np.arange(count - 2))]
        lines = [
            (
                None,
                Items(np.array([(key, 0, 1)], shuffle_scatter.LINE), [np.array([line], np.uint8)]),
            )
            for line, key in enumerate(keys)
        ]
        runs = [spilled.address for spilled in sorter.scatter(lines) if spilled]
        assert len(runs) == (count if budget_bytes == 1 else 1)
        seen[tuple(b"".join(x.columns[0].tobytes() for x in sorter.in_order(runs, range(2))))] += 1
    assert set(seen) <= set(orders)
    assert chisquare([seen[order] for order in orders]).pvalue > 0.001


@pytest.mark.parametrize("inputs", [["a"], ["a", "b"]], ids=["mapped", "through scratch"])
def test_the_time_of_a_phase_includes_its_wait_for_the_disk(monkeypatch, inputs):
    for name in inputs:
        Path(name).write_text(f"one\n{name}\n")
    monkeypatch.setattr(local, "sync", lambda path, **_: time.sleep(0.2 * os.path.isfile(path)))
    report = run("shuffle", *inputs, "-o", "out", "--workers", 1).err
    assert float(re.search(r"Writing: .* in (\S+) s", report)[1]) >= 0.2
