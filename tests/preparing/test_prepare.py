import errno
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
from support import vocabularies
from support.commands import (
    attempt,
    documents_in,
    files_in,
    jsonl,
    manifest_of,
    origins_in,
    pair_bytes,
    refusal,
    run,
    sentences,
)
from tokenizers import Tokenizer

from feedline.corpus.texts import TextReader


def test_documents_origins_and_counts_are_those_of_the_input(prepare, corpus, expected):
    ending = prepare(corpus)
    texts = [*sentences(150, 1), "end", *sentences(80, 2), *sentences(3, 3, longest=900)]
    assert documents_in("out") == expected(texts)
    lines = {"a.jsonl": [*range(1, 151), 153], "b.jsonl.gz": range(1, 81), "d.jsonl": [1, 2, 3]}
    assert origins_in("out") == [(name, line) for name in lines for line in lines[name]]
    assert "Read 235 records: kept 234, dropped 1 (1 empty)." in ending.out
    assert "Engine: gigatoken. End token: <|endoftext|>" in ending.err
    assert sorted(os.listdir()) == ["corpus", "out.bin", "out.idx", "out.meta"]
    assert "structure, id range, checksums" in run("verify", "out").out


@pytest.mark.parametrize("order", [[], ["--shuffle"], ["--count", 170]])
def test_no_byte_depends_on_workers_memory_or_engine(prepare, corpus, order):
    prepare(corpus, *order, output="a/out")
    prepare(corpus, *order, "--workers", 3, "--memory", "6K", "--scratch", "temp", output="b/out")
    prepare(corpus, *order, "--workers", 2, "--engine", "reference", output="c/out")
    assert files_in("a") == files_in("b") == files_in("c")
    assert os.listdir("temp") == []


def test_blocks_that_outrun_a_slow_one_go_through_scratch_to_the_same_bytes(
    prepare, corpus, monkeypatch
):
    prepare("corpus/a.jsonl", output="a/out")
    read = TextReader.read

    def first_block_waits(reader, block):
        """Until the other worker has had to write some of its blocks to scratch."""
        while block.file_range.start == 0 and not list(Path().glob("b/*/*.scratch/documents.*")):
            time.sleep(0.01)
        return read(reader, block)

    monkeypatch.setattr(TextReader, "read", first_block_waits)
    prepare("corpus/a.jsonl", "--workers", 2, output="b/out")
    assert files_in("a") == files_in("b")


def test_an_id_that_does_not_fit_the_dtype_is_refused(prepare):
    spec = json.loads(vocabularies.gpt())
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [128_000], "tokens": ["<s>"]}},
    }
    Path("retrained.json").write_text(json.dumps(spec))
    Path("in.jsonl").write_bytes(jsonl(["one"]))
    message = prepare("in.jsonl", "--tokenizer", "retrained.json", call=refusal)
    assert "128000" in message.replace(",", "")
    assert not os.path.exists("out.idx")


def test_shuffled_is_shuffle_and_then_prepare_with_the_first_origins(prepare, corpus):
    prepare(corpus, "--shuffle", "--seed", 7)
    run("shuffle", corpus, "-o", "lines.jsonl", "--seed", 7)
    prepare("lines.jsonl", output="two-steps")
    prepare(corpus, output="plain")
    assert pair_bytes("out") == pair_bytes("two-steps") != pair_bytes("plain")
    by_origin = dict(zip(origins_in("plain"), documents_in("plain"), strict=True))
    assert [by_origin[origin] for origin in origins_in("out")] == documents_in("out")
    run("verify", "out")


@pytest.mark.parametrize("order", [[], ["--shuffle"]])
def test_count_keeps_the_start_of_the_order(prepare, corpus, order):
    prepare(corpus, *order, output="all")
    for count in (1, 9, 150, 151, 152, 233, 234, 1000):
        prepare(corpus, *order, "--count", count, "--workers", 1 + count % 2)
        assert documents_in("out") == documents_in("all")[:count]
        assert origins_in("out") == origins_in("all")[:count]
        records = manifest_of("out")["records"]
        assert min(records.values()) >= 0
        assert 2 * records["read"] == sum(records.values())
        run("verify", "out")


def test_count_does_not_reach_a_bad_record_after_it(prepare):
    Path("in.jsonl").write_bytes(jsonl(sentences(40)) + b"broken\n" + jsonl(sentences(40)))
    prepare("in.jsonl", "--count", 40, "--workers", 3)
    assert manifest_of("out")["records"]["read"] == 40
    assert "line 41" in prepare("in.jsonl", "--count", 41, call=refusal)


def test_a_list_is_one_document_of_several_sequences(prepare, expected):
    Path("in.jsonl").write_bytes(jsonl([["one", "", "two", ""], [], [""], "three"]))
    prepare("in.jsonl")
    [[one], [two], three] = expected(["one", "two", "three"])
    assert documents_in("out") == [[one[:-1], two], three]
    assert manifest_of("out")["records"]["empty"] == 2


def test_a_llama3_document_has_its_beginning_one_end_and_int32_ids(prepare):
    Path("llama.json").write_text(vocabularies.llama3())
    library = Tokenizer.from_file("llama.json")
    texts = sentences(30)
    Path("in.jsonl").write_bytes(jsonl(texts))
    assert "gigatoken" in prepare("in.jsonl", "--tokenizer", "llama.json").err
    end = library.token_to_id("<|end_of_text|>")
    assert documents_in("out") == [[[*library.encode(text).ids, end]] for text in texts]
    assert documents_in("out")[0][0][0] == library.token_to_id("<|begin_of_text|>") > 65_535
    assert manifest_of("out")["dtype"] == "int32"


def test_a_t5_document_ends_in_one_end_token_whatever_it_spells(prepare):
    Path("in.jsonl").write_bytes(jsonl(["a </s> b <extra_id_0><pad>", " \n", ["x", "y"]]))
    assert "word cache" in prepare("in.jsonl", "--tokenizer", "google-t5/t5-small").err
    [spelt], listed = documents_in("out")
    assert [id_ for id_ in spelt if id_ < 2 or id_ >= 32_000] == [1] == spelt[-1:]
    assert listed == [[3, 226], [3, 63, 1]]


def test_a_tokenizer_without_an_end_token_needs_a_choice(prepare):
    Path("in.jsonl").write_bytes(jsonl(["hello"]))
    bert = "in.jsonl", "--tokenizer", "google-bert/bert-base-uncased"
    assert '--eod-token "[SEP]"' in prepare(*bert, call=refusal)
    assert "not one token" in prepare(*bert, "--eod-token", "two words", call=refusal)
    assert os.listdir() == ["in.jsonl"]
    for choice, last in (
        (["--no-eod"], []),
        (["--eod-token", "[SEP]"], []),
        (["--eod-token", "."], [1012]),
    ):
        prepare(*bert, *choice)
        assert documents_in("out") == [[[101, 7592, 102, *last]]]


def test_a_result_that_differs_from_the_reference_is_not_published(prepare, corpus, monkeypatch):
    from feedline.tokenizing.engines import FastEngine

    encode = FastEngine.encode
    wrong = lambda self, texts: (right := encode(self, texts))._replace(ids=right.ids ^ 1)  # noqa: E731
    monkeypatch.setattr(FastEngine, "encode", wrong)
    assert "other ids than the reference" in prepare(corpus, call=refusal)
    assert os.listdir() == ["corpus"]


def test_skipped_records_are_listed_and_renumber_nothing(prepare):
    lines = jsonl(sentences(120)).splitlines(keepends=True)
    Path("good.jsonl").write_bytes(b"".join(lines))
    bad = sorted(random.Random(0).sample(range(120), 15))
    Path("in.jsonl").write_bytes(b"".join(b"{\n" if n in bad else x for n, x in enumerate(lines)))
    prepare("good.jsonl", "--shuffle", output="good")
    ending = prepare("in.jsonl", "--shuffle", "--on-error", "skip", "--workers", 2)
    kept = [line for _, line in origins_in("good") if line - 1 not in bad]
    assert [line for _, line in origins_in("out")] == kept
    listed = map(json.loads, Path("out.meta/skipped.jsonl").read_text().splitlines())
    assert [record["line"] - 1 for record in listed] == bad
    assert "kept 105, dropped 15 (15 bad)" in ending.out
    assert f"in.jsonl, line {bad[0] + 1}:" in ending.err


@pytest.mark.parametrize("call", ["pwrite", "replace", "fsync"])
def test_a_full_disk_at_any_point_keeps_the_old_dataset(prepare, monkeypatch, call):
    Path("old.jsonl").write_bytes(jsonl(["old"]))
    Path("new.jsonl").write_bytes(jsonl(["new"]))
    prepare("new.jsonl", output="new")
    real, failures = getattr(os, call), 0

    def failing(*arguments):
        nonlocal left
        if (left := left - 1) == -1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    for left in range(100):
        prepare("old.jsonl")
        before = pair_bytes("out")
        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            ending = prepare("new.jsonl", call=attempt)
        run("verify", "out")
        assert pair_bytes("out") == (before if ending.status else pair_bytes("new"))
        assert not ending.status or "No space left" in ending.err
        failures += bool(ending.status)
        if left >= 0:
            break
    assert failures >= 5


def test_names_that_are_not_utf8_are_refused_before_any_work(prepare):
    for name in ("caf\udce9.jsonl", "in.jsonl"):
        Path(name).write_bytes(jsonl(["text"]))
    for words in ["caf\udce9.jsonl"], ["in.jsonl", "--eod-token", "\udcff"]:
        message = prepare(*words, call=refusal)
        assert "is not valid UTF-8" in message
        assert "B/s" not in message


def test_text_cannot_spell_a_chosen_end_token():
    Path("qwen.json").write_text(vocabularies.qwen2())
    Path("in.jsonl").write_bytes(jsonl(["a<tool_call>b"]))
    run(
        "prepare", "in.jsonl", "-o", "out", "--tokenizer", "qwen.json", "--eod-token", "<tool_call>"
    )
    library = Tokenizer.from_file("qwen.json")
    [[[*text, end]]] = documents_in("out")
    assert end == library.token_to_id("<tool_call>") and end not in text
    assert library.decode(text) == "a<tool_call>b"


def test_verify_misses_the_tokenizer(prepare, corpus):
    prepare(corpus)
    shutil.rmtree("out.meta/tokenizer")
    assert "out.meta/tokenizer is missing" in refusal("verify", "out")


def test_too_little_space_is_found_before_any_work(prepare, monkeypatch):
    Path("in.jsonl").write_bytes(jsonl(sentences(1000)))
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    for message in prepare("in.jsonl", call=refusal), refusal("shuffle", "in.jsonl", "-o", "x"):
        assert "not enough space" in message
        assert "B/s" not in message
    assert os.listdir() == ["in.jsonl"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-o", "data/"], "is a folder"),
        (["--memory", "lots"], "not a size"),
        (["--tokenizer", "./none.json"], "does not exist"),
        (["--tokenizer", "corpus"], "has no tokenizer.json"),
        (["--tokenizer", "corpus/b.jsonl.gz"], "neither a tokenizer.json nor"),
        (["--no-eod", "--eod-token", "x"], "contradict"),
        (["none*.jsonl"], "matches no file"),
        (["none.jsonl"], "No such file"),
        (["--key", "body", "--on-error", "skip"], "all 235 records are empty or bad"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(prepare, corpus, words, cause):
    assert cause in prepare(corpus, *words, call=refusal)
    assert os.listdir() == ["corpus"]
