import json
import os

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers
from support.training import write_pairs, write_tokenizer

import feedline
from feedline import FeedlineError


def loader_of(path, part="train", source=None, **changes):
    data = {
        "objective": "seq2seq",
        "tokenizer": write_tokenizer(path.parent / "tokenizer"),
        "seq_length": 5,
        "target_length": 3,
        "batch_size": 2,
        "shuffle": "none",
        "sources": {"pairs": {"path": path} | (source or {})},
    }
    return feedline.Loader({"data": data | changes}, split=part)


def write(folder, *records):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "pairs.jsonl"


def test_rows_are_padded_or_cut_keep_their_end_token_and_count_the_loss(tmp_path):
    path = write(tmp_path, {"q": "w1", "a": "w2 w3 w4"}, {"q": "w1 w2 w3 w4 w5", "a": ""})
    source = {"input_key": "q", "target_key": "a", "input_prefix": "w0 "}
    batch = next(loader_of(path, source=source))
    assert batch["encoder_tokens"].tolist() == [[3, 4, 1, 0, 0], [3, 4, 5, 6, 1]]
    assert batch["encoder_mask"].tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
    assert batch["labels"].tolist() == [[5, 6, 1], [1, 0, 0]]
    assert batch["decoder_tokens"].tolist() == [[0, 5, 6], [0, 1, 0]]
    assert batch["loss_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert (batch["input_cut"].tolist(), batch["target_cut"].tolist()) == ([0, 2], [1, 0])


def test_rows_equal_those_of_transformers_t5_tokenizer(tmp_path):
    name, texts = "google-t5/t5-small", ["Janet’s ducks lay 16 eggs per day. " * 3, "Ça va?"]
    path = write(tmp_path, *({"input": text, "target": "x"} for text in texts))
    batch = next(loader_of(path, tokenizer=name, seq_length=20))
    theirs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, max_length=20, padding="max_length", truncation=True
    )
    assert batch["encoder_tokens"].tolist() == theirs.input_ids
    assert batch["encoder_mask"].tolist() == theirs.attention_mask


def test_the_order_is_pinned(tmp_path):
    write_pairs(path := tmp_path / "pairs.jsonl")
    assert loader_of(path, shuffle="full", batch_size=6).batch(13)["sample"].tolist() == [
        0,
        53,
        56,
        11,
        39,
        78,
    ]


def test_validation_takes_the_last_records_once_and_masks_its_padding(tmp_path):
    path = write(tmp_path, *({"input": f"w{n}", "target": "w0"} for n in range(10)))
    batches = list(loader_of(path, "valid", split="7,3"))
    rows = [row for b in batches for row in zip(b["encoder_tokens"], b["loss_mask"], strict=True)]
    assert [tokens[0] for tokens, mask in rows if mask.any()] == [10, 11, 12]
    assert len(rows) == 4


def test_pairs_on_s3_give_the_same_batches_and_take_the_same_state(tmp_path, s3):
    write_pairs(path := tmp_path / "pairs.jsonl")
    local = loader_of(path, shuffle="full")
    next(local)
    with loader_of(path, shuffle="full", source={"path": s3.put("p", path.read_bytes())}) as remote:
        remote.load_state_dict(local.state_dict())
        for _ in range(5):
            assert next(remote)["encoder_tokens"].tolist() == next(local)["encoder_tokens"].tolist()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input": "w0", "answer": "w1"}, r'no field "target" \(this record has: input, answer\)'),
        ({"input": None, "target": "w1"}, 'field "input" holds null'),
        ({"input": "w0", "target": ["w1"]}, "not text"),
        (["w0", "w1"], "JSON object"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, message):
    path = write(tmp_path, {"input": "w0", "target": 7}, record)
    with pytest.raises(FeedlineError, match=f"line 2: .*{message}"):
        next(loader_of(path))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_tables_and_dotted_keys_give_the_same_rows(tmp_path, kind):
    records = [{"pair": {"q": f"w{n}", "a": n}, "answer": f"w{n + 1}"} for n in range(4)]
    path = write(tmp_path, *records)
    if kind != "jsonl":
        save = pyarrow.parquet.write_table if kind == "parquet" else pyarrow.feather.write_feather
        save(pyarrow.Table.from_pylist(records), path := path.with_suffix(f".{kind}"))
    batch = loader_of(path, source={"input_key": "pair.q", "target_key": "answer"}).batch(1)
    assert batch["encoder_tokens"][:, :2].tolist() == [[5, 1], [6, 1]]
    assert batch["labels"][:, :2].tolist() == [[6, 1], [7, 1]]
    with pytest.raises(FeedlineError, match=r'no field "pair\.x".*pair\.q, pair\.a'):
        loader_of(path, source={"input_key": "pair.x", "target_key": "answer"})
    with pytest.raises(FeedlineError, match=r'no field "target".*answer'):
        loader_of(path, source={"input_key": "pair.q"})


def test_a_field_with_a_dot_in_its_name_comes_before_a_nested_one(tmp_path):
    path = write(tmp_path, {"a.b": "w1", "a": {"b": "w2"}, "target": ""})
    assert next(loader_of(path, source={"input_key": "a.b"}))["encoder_tokens"][0, 0] == 4


def test_a_line_of_20_gb_is_refused(tmp_path):
    (path := tmp_path / "pairs.jsonl").write_text('{"input": "' + "a" * 99)
    os.truncate(path, 20 << 30)
    with pytest.raises(FeedlineError, match=r"line 1: .*longer than"):
        loader_of(path)
