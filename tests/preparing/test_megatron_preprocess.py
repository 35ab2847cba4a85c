"""Against Megatron's own builder, fed by transformers as Megatron's script feeds it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from sentencepiece import SentencePieceProcessor
from support import vocabularies
from support.commands import documents_in, jsonl, pair_bytes, refusal, run, sentences
from transformers import AutoTokenizer

TEXTS = [
    *sentences(40),
    "",
    ["One.", "", "Two."],
    [],
    " a\tb\n",
    "<|endoftext|> </s> [SEP] <extra_id_0>",
]


def built(encode, eod):
    builder = IndexedDatasetBuilder("theirs.bin", dtype=np.uint16)
    for record in TEXTS:
        rows = list(filter(None, map(encode, record if isinstance(record, list) else [record])))
        if rows and eod is not None:
            rows[-1].append(eod)
        builder.add_document(torch.tensor([i for row in rows for i in row]), list(map(len, rows)))
    builder.finalize("theirs.idx")
    return pair_bytes("theirs")


def preprocess(kind, *words, texts=TEXTS, call=run):
    Path("in.jsonl").write_bytes(jsonl(texts))
    flags = (
        "--input",
        "in.jsonl",
        "--output-prefix",
        "out",
        "--workers",
        2,
        "--tokenizer-type",
        kind,
    )
    return call("megatron-preprocess", *flags, *words)


@pytest.mark.parametrize("eod", [["--append-eod"], []])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_hugging_face_tokenizers(name, eod):
    preprocess("HuggingFaceTokenizer", "--tokenizer-model", name, *eod)
    library = AutoTokenizer.from_pretrained(name)
    theirs = built(lambda text: library(text).input_ids, library.eos_token_id if eod else None)
    assert pair_bytes("out_text_document") == theirs


@pytest.mark.parametrize(
    ("kind", "name", "files"),
    [
        (
            "GPT2BPETokenizer",
            "openai-community/gpt2",
            {"vocab": "vocab.json", "merge": "merges.txt"},
        ),
        ("BertWordPieceLowerCase", "google-bert/bert-base-uncased", {"vocab": "vocab.txt"}),
        ("BertWordPieceCase", "google-bert/bert-base-cased", {"vocab": "vocab.txt"}),
    ],
)
def test_vocabulary_files(kind, name, files):
    flags = [f"--{role}-file={vocabularies.hub_file(name, file)}" for role, file in files.items()]
    preprocess(kind, *flags, "--append-eod")
    library = AutoTokenizer.from_pretrained(name)
    if kind == "BertWordPieceCase":
        library.add_tokens([f"<extra_id_{number}>" for number in range(100)], special_tokens=True)
    theirs = built(
        lambda text: library(text).input_ids, library.eos_token_id or library.sep_token_id
    )
    assert pair_bytes("out_text_document") == theirs


def test_sentencepiece():
    Path("sp.model").write_bytes(vocabularies.sentencepiece_model())
    preprocess("Llama2Tokenizer", "--tokenizer-model", "sp.model", "--append-eod")
    library = SentencePieceProcessor("sp.model")
    assert pair_bytes("out_text_document") == built(library.encode, library.eos_id())


def test_null_tokenizer_with_several_keys():
    Path("two.jsonl").write_text(json.dumps({"a": "1 2", "b": ["3", "69998"]}))
    flags = "--vocab-size", 70_000, "--append-eod"
    preprocess("NullTokenizer", *flags, "--input", "two.jsonl", "--json-keys", "a", "b")
    assert documents_in("out_a_document") == [[[1, 2, 69_999]]]
    assert documents_in("out_b_document") == [[[3], [69_998, 69_999]]]
    assert "line 2: " in preprocess("NullTokenizer", *flags, texts=["1", "70000"], call=refusal)


def test_partitions_deal_the_lines_unless_they_are_kept_in_sequence():
    texts, flags = list(map(str, range(200))), ("--vocab-size", 1000, "--partitions", 3)
    preprocess("NullTokenizer", *flags, texts=texts)
    assert documents_in("out_text_document") == [[[n]] for k in range(3) for n in range(k, 200, 3)]
    preprocess("NullTokenizer", *flags, "--keep-sequential-samples", texts=texts)
    assert documents_in("out_text_document") == [[[n]] for n in range(200)]


def test_the_advice_on_a_bad_record_names_flags_that_exist():
    message = preprocess("NullTokenizer", "--vocab-size", 9, "--json-keys", "txt", call=refusal)
    assert "Use --json-keys text" in message
    assert "`feedline prepare --on-error skip`" in message


def test_what_is_not_supported_is_refused_by_name():
    assert "--split-sentences" in preprocess("NullTokenizer", "--split-sentences", call=refusal)
    assert "SFTTokenizer is not supported" in preprocess("SFTTokenizer", call=refusal)
    assert "--tiktoken-pattern" in preprocess(
        "NullTokenizer", "--tiktoken-pattern=v1", call=refusal
    )
    assert "needs --vocab-file" in preprocess("GPT2BPETokenizer", call=refusal)
