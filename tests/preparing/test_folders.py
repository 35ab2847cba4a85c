"""Which files of people's real folders count as input, and what the user hears about the others."""

import gzip
import json
import os
import random
import re
import shutil
import warnings
from pathlib import Path

import pytest
from support.commands import documents_in, jsonl, manifest_of, pair_bytes, run, sentences

from feedline import Loader, SpeechManifests
from feedline.errors import FeedlineWarning
from feedline.storage.staging import StagingFolder

pytestmark = pytest.mark.filterwarnings("error::feedline.errors.FeedlineWarning")

SPARK = [
    "_SUCCESS",
    "_committed_123",
    "_spark_metadata/0.json",
    "_temporary/0/attempt_1/part-0.json",
    "day=1/_temporary/part-0.json",
    "part-1.json._COPYING_",
]
TABLE_LOGS = {
    "Delta": ["_delta_log/00000.json", "_change_data/cdc-0.json"],
    "Iceberg": ["metadata/v1.metadata.json", "metadata/snap-1.avro", "metadata/version-hint.text"],
}


def write(folder, names):
    """Each file has one record, whose text is the file's name."""
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(jsonl([name]))


def inputs_of(prefix):
    return [os.path.relpath(entry["path"], "in") for entry in manifest_of(prefix)["inputs"]]


@pytest.mark.parametrize("name", ["in", "in/**/*.json"])
def test_the_bookkeeping_of_spark_and_hadoop_is_left_out_and_named(prepare, name):
    data = ["day=1/part-0.json", "metadata/rows.json"]
    write("in", [*data, *SPARK])
    Path("in/.#part-0.json").symlink_to("/nowhere")
    assert re.search(r"other tools' bookkeeping .*in/_", prepare(name).err)
    assert inputs_of("out") == data


def test_bookkeeping_that_is_asked_for_by_name_is_read(prepare):
    write("in", SPARK)
    for name in ("in/_temporary", "in/_temporary/**/*.json", "*/_temporary/0/*/*"):
        prepare(name)
        assert inputs_of("out") == ["_temporary/0/attempt_1/part-0.json"]


@pytest.mark.parametrize("kind", TABLE_LOGS)
def test_a_table_s_log_is_left_out_with_a_warning_of_old_versions(kind):
    write("in", ["data/part-0.json", *TABLE_LOGS[kind]])
    with pytest.warns(FeedlineWarning, match="in: a Delta or Iceberg table"):
        run("shuffle", "in", "-o", "out", "--workers", 1)
    assert Path("out").read_bytes() == jsonl(["data/part-0.json"])


def test_other_names_with_an_underscore_are_read_with_a_warning(prepare):
    write("in", ["_mine/a.jsonl", "b_.jsonl"])
    with pytest.warns(FeedlineWarning, match=r"_mine/a\.jsonl: read as data"):
        prepare("in")
    assert inputs_of("out") == ["_mine/a.jsonl", "b_.jsonl"]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: os.symlink("v2", "in/latest"), r"latest/a\.jsonl, .*v2/a\.jsonl"),
        (lambda: os.link("in/v2/a.jsonl", "in/b.jsonl"), r"b\.jsonl, .*v2/a\.jsonl"),
        (lambda: shutil.copy("in/v2/a.jsonl", "in/v2/a (1).jsonl"), r"\(1\)\.jsonl, .*a\.jsonl"),
        (
            lambda: Path("in/v2/a.jsonl.gz").write_bytes(gzip.compress(jsonl(["v2/a.jsonl"]))),
            r"a\.jsonl, .*a\.jsonl\.gz",
        ),
        (lambda: write("in", ["v2/a-00000-of-00001.jsonl"]), r"of-00001\.jsonl, .*a\.jsonl"),
    ],
    ids=["link", "hard link", "copy", "archive", "shards"],
)
def test_a_file_that_comes_twice_is_named(prepare, make, names):
    write("in", ["v2/a.jsonl", "v2/c.jsonl"])
    prepare("in")
    prepare("in", "in")  # that is on purpose
    make()
    for name in ("in", "in/**/*.json*"):
        with pytest.warns(FeedlineWarning, match=f"{names} .* may come twice"):
            prepare(name)


def test_shards_of_an_earlier_shuffle_are_named_whether_read_or_left():
    write("in", ["a.jsonl"])
    for folder in ("other", "in"):
        run("shuffle", "in", "-o", f"{folder}/mix.jsonl", "--shards", 2, "--workers", 1)
    with pytest.warns(FeedlineWarning, match=r"mix-00000-of-00002\.jsonl.* not replaced"):
        run("shuffle", "in/a.jsonl", "-o", "other/mix.jsonl", "--shards", 1, "--workers", 1)
    Path("in/a.jsonl").write_bytes(jsonl(["new"]))
    with pytest.warns(FeedlineWarning, match=r"mix-00000-of-00002\.jsonl.* among the inputs"):
        run("shuffle", "in", "-o", "in/mix.jsonl", "--shards", 1, "--workers", 1)


def leave_unfinished(output):
    staging = StagingFolder(os.path.abspath(output))
    staging.close(keep=True)


def test_an_unfinished_output_among_the_inputs_is_named_unless_it_is_the_job_s_own(prepare):
    write("in", ["a.jsonl"])
    leave_unfinished("in/out")
    prepare("in", output="in/out")
    leave_unfinished("in/b.jsonl")
    for name in ("in", "in/*.jsonl"):
        with pytest.warns(FeedlineWarning, match=r"in/b\.jsonl: the job .* has not finished"):
            prepare(name)


@pytest.mark.parametrize("leave", [leave_unfinished, lambda p: Path(p + ".bin").touch()])
def test_a_glob_of_datasets_names_one_that_is_unfinished(prepare, leave):
    write("in", ["a.jsonl"])
    prepare("in", output="parts/a")
    leave("parts/b")
    with pytest.warns(FeedlineWarning, match="parts/b: left out"):
        run("merge", "parts/*", "-o", "all", "--workers", 1)
    with pytest.warns(FeedlineWarning, match="parts/b: left out"):
        Loader({"data": {"seq_length": 2, "batch_size": 1, "blend": "parts/*"}}).close()


def test_merge_names_a_copy_even_where_another_name_is_given_twice(prepare):
    Path("in.jsonl").write_bytes(jsonl(sentences(20)))
    for name in ("a", "b"):
        prepare("in.jsonl", output=name)
    with pytest.warns(FeedlineWarning, match="seem to hold the same bytes"):
        run("merge", "a", "a", "b", "-o", "all", "--workers", 1)


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (
            ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
            ["data/test-0.json"],
        ),
        (["train/a.jsonl", "train/deep/b.jsonl"], ["validation/a.jsonl", "test/a.jsonl"]),
        (["c4-train.0.json"], ["c4-validation.0.json"]),
        (["train_v2/a.jsonl"], ["dev_v2/a.jsonl"]),
    ],
)
def test_several_splits_are_named_with_the_glob_that_gives_the_training_one(prepare, train, others):
    write("in", [*train, *others])
    with pytest.warns(FeedlineWarning, match="several splits") as caught:
        prepare("in")
    message = str(caught[0].message)
    assert all(name in message for name in others)
    prepare(re.search("name '(.*)'", message)[1])
    assert inputs_of("out") == train


def test_words_that_only_contain_a_split_s_name_are_none(prepare):
    write("in", ["test/train.jsonl", "test/latest.jsonl", "test/devices.jsonl"])
    prepare("in")


def test_a_glob_leaves_out_the_side_files_of_a_dataset_unless_it_asks_for_them():
    write("in", ["a.jsonl", "web.meta/manifest.json", "web.meta/skipped.jsonl"])
    said = run("shuffle", "in/**/*.jsonl", "-o", "out", "--workers", 1).err
    assert re.search(r"feedline's own files .*in/web\.meta/", said)
    assert Path("out").read_bytes() == jsonl(["a.jsonl"])
    run("shuffle", "in/*.meta/*.jsonl", "-o", "out", "--workers", 1)
    assert Path("out").read_bytes() == jsonl(["web.meta/skipped.jsonl"])
    os.remove("in/web.meta/manifest.json")  # now it is the user's own folder
    run("shuffle", "in/**/*.jsonl", "-o", "out", "--workers", 1)
    assert len(Path("out").read_bytes().splitlines()) == 2


def seq2seq_rows(pattern, tokenizer):
    source = {"path": pattern, "input_key": "text", "target_key": "text", "max_epochs": 1}
    data = {"objective": "seq2seq", "tokenizer": str(tokenizer), "sources": {"a": source}}
    lengths = {"seq_length": 8, "target_length": 8, "batch_size": 1}
    return len(list(Loader({"data": data | lengths})))


def speech_rows(pattern, tokenizer):
    return len(SpeechManifests({"a": {"manifest_path": pattern}}))


@pytest.mark.parametrize("count_rows", [seq2seq_rows, speech_rows])
@pytest.mark.parametrize(
    ("other", "text", "warning", "rows"),
    [
        ("_temporary/0/train-0.json", "b", "other tools' bookkeeping .*in/_temporary/", 1),
        ("test-0.json", "b", "several splits", 2),
        ("train-0 (1).json", "a", "the same bytes", 2),
    ],
)
def test_a_source_s_glob_follows_the_same_rules(tokenizer, count_rows, other, text, warning, rows):
    for name, content in ("train-0.json", "a"), (other, text):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        row = {"text": content, "audio_filepath": "a.wav", "duration": 1}
        Path("in", name).write_text(json.dumps(row))
    with pytest.warns(FeedlineWarning, match=warning):
        assert count_rows("in/**/*.json", tokenizer) == rows


def test_a_glob_of_datasets_names_one_that_comes_again_through_a_link(prepare):
    write("in", ["a.jsonl"])
    prepare("in", output="parts/v2/a")
    os.symlink("v2", "parts/latest")
    with pytest.warns(FeedlineWarning, match=r"latest/a\.bin, .*v2/a\.bin are one file"):
        Loader({"data": {"seq_length": 2, "batch_size": 1, "blend": "parts/*/a"}}).close()


NAMES = ["a", "B", "a.b", "a b", "a-b", "é", "_x", ".hidden", "_temporary", "x.meta", "test", "[1]"]


@pytest.mark.parametrize("seed", range(5))
def test_a_folder_and_its_copy_on_s3_give_the_same_dataset(prepare, s3, seed):
    draw = random.Random(seed)
    files = {"first.jsonl": jsonl(["first"])}
    for number in range(14):
        suffix = draw.choice([".jsonl", ".json", ".jsonl.gz", ".md"])
        content = jsonl(sentences(draw.choice([0, 1, 30]), number))
        name = "/".join(draw.choices(NAMES, k=draw.randint(1, 3))) + suffix
        files[name] = gzip.compress(content) if suffix.endswith(".gz") else content
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content)
        s3.put(f"in/{name}", content)
        if draw.random() < 0.3:  # the marker that a console makes for a folder
            s3.put(os.path.dirname(f"in/{name}") + "/", b"")
    s3.put("in2/beside.jsonl", jsonl(["beside"]))
    for name in ("in", "in/**/*.json*"):
        said = []
        for root, output in (os.getcwd(), "here"), (s3.url, "there"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FeedlineWarning)
                err = prepare(f"{root}/{name}", "--shuffle", output=output).err
            lines = [line for line in err.splitlines() if line.startswith("Left out")]
            lines += [str(entry.message) for entry in caught if entry.category is FeedlineWarning]
            said.append([line.replace(root, "") for line in lines])
        assert said[0] == said[1]
        assert pair_bytes("here") == pair_bytes("there")
        assert len(documents_in("here")) > 1
