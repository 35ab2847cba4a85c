"""Rank files against their makers' libraries. test_engines.py has the ids of ordinary text."""

import base64
import json
import shutil

import pytest
import tiktoken
from support import families
from support.commands import documents_in, jsonl, manifest_of, refusal, run
from support.families import LLAMA3_RANKS, LLAMA4_RANKS, TEKKEN
from support.vocabularies import PROSE
from tiktoken_ext import openai_public

from feedline import FeedlineError
from feedline.tokenizing.engines import choose_engine
from feedline.tokenizing.patterns import BYTE_ALPHABET
from feedline.tokenizing.reference import load_tokenizer
from feedline.tokenizing.reference.known_encodings import KNOWN_ENCODINGS

TEXTS = [*PROSE[:2], "It'S 1234567 x\n  ", "a <|endoftext|> </s> <mask>   \n", "東京は雨 🙂"]


def rank_lines(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def small_tekken(count=700):
    tekken = json.loads(TEKKEN.read_bytes())
    tekken["config"] |= {"default_vocab_size": count + 30, "default_num_special_tokens": 30}
    return tekken | {"vocab": tekken["vocab"][:count]}


@pytest.fixture(scope="module")
def openai_ranks():
    """tiktoken's own files, byte for byte, rebuilt from vocabularies that hold them."""
    vocab = json.loads(families.hub_json("openai-community/gpt2").read_bytes())["model"]["vocab"]
    del vocab["<|endoftext|>"]
    r50k = {bytes(map(BYTE_ALPHABET.index, token)): vocab[token] for token in vocab}
    llama = [line.split() for line in LLAMA3_RANKS.read_bytes().splitlines()[:100_256]]
    return {
        "r50k_base": r50k,
        "p50k_base": r50k | {b" " * length: 50255 + length for length in range(2, 26)},
        "cl100k_base": {base64.b64decode(token): int(rank) for token, rank in llama},
    }


@pytest.mark.parametrize("name", ["r50k_base", "p50k_base", "cl100k_base"])
def test_tiktokens_files_give_tiktokens_ids(name, openai_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: openai_ranks[name])
    library = tiktoken.Encoding(**getattr(openai_public, name)())
    (tmp_path / "any-name").write_bytes(rank_lines(openai_ranks[name]).replace(b"\n", b"\r\n"))
    engine = choose_engine(load_tokenizer(tmp_path / "any-name"))
    assert engine.name == "gigatoken"
    assert engine.encode(TEXTS).rows() == list(map(library.encode_ordinary, TEXTS))
    reference = engine.reference
    assert (reference.eos_id, reference.vocab_size) == (library.eot_token, library.n_vocab)


def test_the_rules_of_o200k_are_tiktokens(monkeypatch):
    """The file itself is in no package."""
    hashes = []
    monkeypatch.setattr(
        openai_public, "load_tiktoken_bpe", lambda _, expected_hash: hashes.append(expected_hash)
    )
    theirs = openai_public.o200k_base()
    rules = KNOWN_ENCODINGS[hashes[0]]
    assert (rules.pattern, rules.special_tokens) == (theirs["pat_str"], theirs["special_tokens"])


@pytest.mark.parametrize("path", [LLAMA3_RANKS, LLAMA4_RANKS], ids=["llama3", "llama4"])
def test_llamas_special_tokens_and_long_texts_are_metas(path):
    library = families.makers_tokenizer(path)
    engine = choose_engine(load_tokenizer(path))
    reference = engine.reference
    assert reference.encoding.rules.special_tokens == library.special_tokens
    assert (reference.eos_id, reference.pad_id) == (library.eos_id, library.pad_id)
    assert reference.vocab_size == library.n_words
    texts = ["a" + "international " * 30_000, "a " + "the." * 13_001 + " " * 25_003 + "b", "c"]
    wanted = [library.encode(text, bos=False, eos=False) for text in texts]
    assert engine.encode(texts).rows() == reference.encode(texts) == wanted
    assert wanted[0] != library.model.encode(texts[0])


def test_a_folder_with_tekken_is_prepared_and_its_copy_is_the_same_tokenizer(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tekken.json").write_text(json.dumps(small_tekken()))
    (tmp_path / "in.jsonl").write_bytes(jsonl(TEXTS))
    run("prepare", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--tokenizer", tmp_path / "model")
    with families.makers_importable():
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    library = Tekkenizer.from_file(tmp_path / "model/tekken.json")
    wanted = [[library.encode(text, bos=False, eos=True)] for text in TEXTS]
    assert documents_in(tmp_path / "out") == wanted
    copy = load_tokenizer(tmp_path / "out.meta/tokenizer")
    assert copy.digest == manifest_of(tmp_path / "out")["tokenizer"]["digest"]
    assert (copy.pad_id, copy.decode(wanted[-1][0])) == (library.pad_id, TEXTS[-1] + "</s>")
    assert [copy.token(id_) for id_ in range(30)] == list(map(library.id_to_piece, range(30)))


@pytest.mark.skipif(families.IS_REWRITE, reason="Megatron imports transformers")
@pytest.mark.parametrize("pattern", [None, "v1"])
def test_tiktokenizer_gives_megatrons_ids(tmp_path, pattern):
    from megatron.core.tokenizers.text.libraries.tiktoken_tokenizer import TikTokenTokenizer

    path = tmp_path / "vocab.json"
    path.write_text(json.dumps(small_tekken()["vocab"]))
    (tmp_path / "in.jsonl").write_bytes(jsonl(TEXTS))
    run(
        *("megatron-preprocess", "--input", tmp_path / "in.jsonl", "--append-eod"),
        *("--output-prefix", tmp_path / "out", "--tokenizer-type", "TikTokenizer"),
        *("--tokenizer-model", path, "--vocab-size", 600, "--tiktoken-num-special-tokens", 10),
        *(["--tiktoken-pattern", pattern] if pattern else []),
    )
    library = TikTokenTokenizer(str(path), None, 10, pattern=pattern or "v2", vocab_size=600)
    wanted = [[[*library.text_to_ids(text), library.eod]] for text in TEXTS]
    assert documents_in(tmp_path / "out_text_document") == wanted
    with pytest.raises(FeedlineError, match="--tokenizer-type TikTokenizer"):
        load_tokenizer(path)


def test_tiktokenizer_takes_a_whole_tekken_file(tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps(small_tekken()))
    (tmp_path / "in.jsonl").write_bytes(jsonl(["the [INST] end"]))
    words = ["megatron-preprocess", "--input", tmp_path / "in.jsonl", "--append-eod"]
    words += ["--output-prefix", tmp_path / "out", "--tokenizer-type", "TikTokenizer"]
    run(*words, "--tokenizer-model", tmp_path / "tekken.json")
    before, after = load_tokenizer(tmp_path / "tekken.json").encode(["the ", " end"])
    assert documents_in(tmp_path / "out_text_document") == [[[*before, 3, *after, 2]]]
    assert "neither a tekken.json" in refusal(*words, "--tokenizer-model", LLAMA3_RANKS)


def test_an_unknown_rank_file_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(rank_lines({bytes([n]): n for n in range(256)}))
    with pytest.raises(FeedlineError, match=r"rank file of tiktoken.*model's tokenizer\.json"):
        load_tokenizer(tmp_path)


def test_a_token_that_a_rank_file_cannot_have_is_refused(tmp_path):
    shutil.copy(LLAMA3_RANKS, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<new>"]}')
    with pytest.raises(FeedlineError, match='declares the token "<new>"'):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"default_vocab_size": 10**12}, "it lists 700"),
        ({"default_num_special_tokens": 10**9}, "default_num_special_tokens"),
        ({"version": "v13"}, "no special_tokens"),
        ({"pattern": "("}, "pattern of"),
    ],
)
def test_a_damaged_tekken_file_is_refused(tmp_path, change, cause):
    tekken = small_tekken()
    tekken["config"] |= change
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    with pytest.raises(FeedlineError, match=cause):
        load_tokenizer(tmp_path).encode(["a"])
