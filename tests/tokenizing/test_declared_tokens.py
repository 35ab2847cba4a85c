"""Tokens that a folder declares outside its main file, against transformers."""

import json
import shutil

import pytest
from support import families, vocabularies
from support.commands import documents_in, jsonl, manifest_of, refusal, run
from support.families import IS_REWRITE, added, spec_with

from feedline import FeedlineError, Loader
from feedline.tokenizing.engines import choose_engine
from feedline.tokenizing.reference import load_tokenizer

needs_transformers = pytest.mark.skipif(IS_REWRITE, reason="transformers needs tokenizers 0.2x")

WORDS = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}
SPEC = spec_with(
    {"type": "WordLevel", "vocab": WORDS, "unk_token": "<unk>"},
    [added("<s>", special=True) | {"id": 1}, added("</s>", special=True) | {"id": 2}],
    pre_tokenizer={"type": "WhitespaceSplit"},
)
FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
DECODER = {"9": {"content": "<|end|>", "special": True}, "7": {"content": "<think>"}}
FOLDERS = {
    "added_tokens_decoder": {
        "tokenizer_config.json": FAST | {"added_tokens_decoder": DECODER, "eos_token": "<|end|>"},
        "added_tokens.json": {"<ignored>": 5},
    },
    "added_tokens.json": {
        "tokenizer_config.json": FAST | {"eos_token": "<|end|>"},
        "added_tokens.json": {"<|end|>": 6, "<think>": 5},
    },
    "a stale special_tokens_map.json": {
        "tokenizer_config.json": FAST
        | {"added_tokens_decoder": DECODER, "eos_token": "</s>", "pad_token": "<pad>"},
        "special_tokens_map.json": {"bos_token": "<stale>"},
    },
    "both lists, and settings that are no tokens": {
        "tokenizer_config.json": FAST
        | {"extra_special_tokens": {"image_token": "<image>"}, "additional_special_tokens": ["<x>"]}
        | {"eos_token": "</s>", "odd_token": {"a": 1}},
    },
    "named tokens": {
        "tokenizer_config.json": FAST
        | {"pad_token": "<pad>", "image_token": "<image>", "additional_special_tokens": ["<x>"]},
        "special_tokens_map.json": {"eos_token": {"content": "<|end|>"}, "bos_token": "<s>"}
        | {"additional_special_tokens": ["<y>"]},
    },
}


def write_folder(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def assert_as_transformers(folder, texts):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    load_tokenizer(folder).save(str(folder / "saved"))
    for ours in (load_tokenizer(folder), load_tokenizer(folder / "saved")):
        assert ours.declared_tokens
        assert {token: ours.token_id(token) for token in theirs.get_vocab()} == theirs.get_vocab()
        assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
        wanted = theirs(texts, add_special_tokens=False)["input_ids"]
        assert choose_engine(ours).encode(texts).rows() == wanted
        assert ours.digest == load_tokenizer(folder).digest != ours.main_file_digest
    return theirs


@needs_transformers
@pytest.mark.parametrize("case", FOLDERS)
def test_beside_a_tokenizer_json(case, tmp_path):
    folder = write_folder(tmp_path, {"tokenizer.json": SPEC} | FOLDERS[case])
    theirs = assert_as_transformers(folder, ["a <think> b", "a<think>b", "<ignored>"])
    theirs.save_pretrained(tmp_path / "in-one-file")
    assert load_tokenizer(tmp_path / "in-one-file").digest == load_tokenizer(folder).digest


@needs_transformers
@pytest.mark.parametrize("legacy", [True, False])
def test_beside_llamas_sentencepiece_model(legacy, tmp_path):
    shutil.copy(families.MISTRAL_V1, tmp_path / "tokenizer.model")
    decoder = DECODER | {"8": {"content": "<tool>", "lstrip": True, "rstrip": True}}
    decoder = {number: token | {"normalized": False} for number, token in decoder.items()}
    config = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": decoder}
    write_folder(tmp_path, {"tokenizer_config.json": config | {"legacy": legacy}})
    texts = ["the <think> end", "<think>the end<think>", "a<think><think>\nb", "a <tool>  b c"]
    assert_as_transformers(tmp_path, texts)


@needs_transformers
@pytest.mark.parametrize("count", [{"extra_ids": 100}, {}])
def test_beside_t5s_sentencepiece_model(tmp_path, count):
    shutil.copy(vocabularies.hub_file("google-t5/t5-small", "spiece.model"), tmp_path)
    sentinels = [f"<extra_id_{number}>" for number in range(100)]
    config = {"tokenizer_class": "T5Tokenizer", "eos_token": "</s>"} | count
    write_folder(
        tmp_path,
        {
            "tokenizer_config.json": config | {"additional_special_tokens": sentinels},
            "added_tokens.json": {"<think>": 32100},
        },
    )
    assert_as_transformers(tmp_path, ["the <think> end", "the<think>end"])


def test_a_declared_end_token_ends_documents_and_its_spelling_stays_text(tmp_path):
    files = {"tokenizer.json": SPEC} | FOLDERS["added_tokens_decoder"]
    folder = write_folder(tmp_path / "tokenizer", files)
    (tmp_path / "in.jsonl").write_bytes(jsonl(["a <think> b <|end|>"]))
    run("prepare", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--tokenizer", folder)
    assert documents_in(tmp_path / "out") == [[[3, 5, 4, 0, 6]]]


def test_a_token_of_added_tokens_json_is_special_if_the_configuration_names_it(tmp_path):
    shutil.copy(families.MISTRAL_V1, tmp_path / "tokenizer.model")
    config = {"additional_special_tokens": ["<|im_end|>"]}
    write_folder(
        tmp_path, {"tokenizer_config.json": config, "added_tokens.json": {"<|im_end|>": 32000}}
    )
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.token_id("<|im_end|>") == 32000
    texts = ["a <|im_end|> b"]
    assert tokenizer.encode(texts) == families.makers_encoder(families.MISTRAL_V1)(texts)


def test_config_files_that_name_two_end_tokens_get_a_warning(tmp_path):
    files = {"tokenizer_config.json": {"eos_token": "</s>"}, "tokenizer.json": SPEC}
    write_folder(tmp_path, files | {"special_tokens_map.json": {"eos_token": "<s>"}})
    with pytest.warns(UserWarning, match="two end tokens"):
        assert load_tokenizer(tmp_path).eos_id == 2


def test_a_wrong_declaration_is_refused(tmp_path):
    config = {"added_tokens_decoder": {"5": {"text": "<think>"}}}
    write_folder(tmp_path, {"tokenizer.json": SPEC, "tokenizer_config.json": config})
    with pytest.raises(FeedlineError, match=r"declares a token wrongly.*content"):
        load_tokenizer(tmp_path)


def test_a_template_id_outside_the_vocabulary_is_never_wrapped(tmp_path):
    post_processor = {"type": "BertProcessing", "cls": ["<s>", 128_000], "sep": ["</s>", 2]}
    folder = write_folder(tmp_path, {"tokenizer.json": SPEC | {"post_processor": post_processor}})
    (tmp_path / "in.jsonl").write_bytes(jsonl(["a b"]))
    words = ["prepare", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--tokenizer", folder]
    with pytest.warns(UserWarning, match="adds the id 128,000, but it has only 5 ids"):
        assert "128,000" in refusal(*words)
    assert not (tmp_path / "out.idx").exists()


# What feedline 0.1.0 recorded for the folder below, of which it read only the main file.
FIRST_RELEASE_DIGEST = "b75bb6e7854f25709da52273d9ae362f"


@pytest.fixture
def old_and_new(tmp_path, monkeypatch):
    """Datasets `old` and `new`, without and with the tokens that the folder `tok` declares."""
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "tok", {"tokenizer.json": SPEC})
    (tmp_path / "in.jsonl").write_bytes(jsonl(["a <think> b a b b"] * 40))
    run("prepare", "in.jsonl", "-o", "old", "--tokenizer", "tok")
    assert manifest_of("old")["tokenizer"]["digest"] == FIRST_RELEASE_DIGEST
    write_folder(tmp_path / "tok", {"added_tokens.json": {"<think>": 5}})
    run("prepare", "in.jsonl", "-o", "new", "--tokenizer", "tok")


def loader_of(*names, **keys):
    sources = {name: {"path": name} for name in names}
    return Loader({"data": {"seq_length": 16, "batch_size": 2, "sources": sources} | keys})


@pytest.mark.parametrize("objective", ["causal", "span_corruption"])
def test_data_and_states_without_the_declared_tokens_mix_and_resume(old_and_new, objective):
    before = loader_of("old", objective=objective)
    next(before)
    state = before.state_dict()
    with pytest.warns(UserWarning, match="old lacks the tokens"):
        named = loader_of("old", objective=objective, tokenizer="tok")
    named.load_state_dict(state)
    assert next(named)["labels"].tolist() == next(before)["labels"].tolist()

    with pytest.warns(UserWarning, match="old lacks the tokens"):
        mixed = loader_of("old", "new", objective=objective)
    assert set(mixed.batch(0)["source"]) == {0, 1}
    if objective == "causal":
        mixed.load_state_dict(state)
        assert next(mixed)["step"] == 1
    else:  # the id of <think> is that of the run's first sentinel
        with pytest.raises(FeedlineError, match="new may hold tokens"):
            mixed.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*lacks the tokens")
def test_a_run_keeps_its_sentinels_when_data_with_declared_special_tokens_joins(
    old_and_new, tmp_path
):
    before = loader_of("old", objective="span_corruption")
    first_sentinel = next(before)["labels"][0, 0]
    (tmp_path / "tok/added_tokens.json").unlink()
    write_folder(tmp_path / "tok", {"tokenizer_config.json": {"mask_token": "<mask>"}})
    run("prepare", "in.jsonl", "-o", "new", "--tokenizer", "tok")
    mixed = loader_of("old", "new", objective="span_corruption")
    assert mixed.batch(0)["labels"][0, 0] == first_sentinel + 1
    with pytest.warns(UserWarning, match="goes on without them"):
        mixed.load_state_dict(before.state_dict())
    assert next(mixed)["labels"][:, 0].tolist() == [first_sentinel] * 2


def test_training_that_began_without_the_declared_tokens_resumes_and_traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "tok", {"tokenizer.json": SPEC})
    (tmp_path / "pairs.jsonl").write_text('{"input": "a <think>", "target": "b"}\n' * 20)
    (tmp_path / "recipe.toml").write_text(
        """
        [data]
        objective = "seq2seq"
        tokenizer = "tok"
        seq_length = 4
        target_length = 4
        batch_size = 2
        sources.pairs = { path = "pairs.jsonl", valid_path = "pairs.jsonl" }
        [model]
        d_model = 8
        heads = 2
        encoder = { layers = 1 }
        decoder = { layers = 1 }
        [train]
        steps = 1
        lr = 0.01
        eval_every = 1
        output_dir = "run"
        """
    )
    run("train", "recipe.toml")
    write_folder(tmp_path / "tok", {"added_tokens.json": {"<think>": 5}})
    with pytest.warns(UserWarning, match="goes on without them"):
        run("train", "recipe.toml", "--set", "train.steps=2")
        assert "pairs.jsonl" in run("trace", "run", "--step", 1).out
    assert (tmp_path / "run/checkpoints/step-00000002").exists()


def test_data_without_the_declared_tokens_merges_and_other_declared_tokens_do_not(
    old_and_new, tmp_path
):
    with pytest.warns(UserWarning, match="old lacks the tokens"):
        run("merge", "old", "new", "-o", "both")
    assert manifest_of("both")["tokenizer"] == manifest_of("new")["tokenizer"]
    write_folder(tmp_path / "tok", {"added_tokens.json": {"<tool>": 5}})
    run("prepare", "in.jsonl", "-o", "other", "--tokenizer", "tok")
    assert "different tokenizers" in refusal("merge", "old", "new", "other", "-o", "all")
    with pytest.raises(FeedlineError, match="different tokenizers"):
        loader_of("new", "other")
