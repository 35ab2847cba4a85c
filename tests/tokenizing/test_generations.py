"""tokenizers 0.2x and 1.x give the same results. `make test` runs this folder under each."""

import hashlib
import json
import subprocess
import sys

import pytest
import tokenizers
from support import families
from support.families import FAMILIES, IS_REWRITE, byte_level, spec_with, split

from feedline import FeedlineError
from feedline.tokenizing import megatron_files
from feedline.tokenizing.engines import choose_engine
from feedline.tokenizing.exporting import export_tokenizer
from feedline.tokenizing.reference import load_tokenizer

BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}
SPELLS_BYTES = {"type": "BPE", "vocab": BYTES, "merges": [], "byte_fallback": True}
COUNTS_WORDS = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
POINTS = [*range(0x20, 0x3400), *range(0xA700, 0xAC00), *range(0x10500, 0x12700)]
POINTS += [*range(0x16100, 0x17000), *range(0x1CC00, 0x1FC00), 0x10FFFE]

# With the hash of the ids that tokenizers 0.23.3 gives.
UNICODE_STEPS = [
    ("normalizer", {"type": "NFC"}, "cf5408c61eb435c9"),
    ("normalizer", {"type": "NFKD"}, "6281f97cd0fa1162"),
    ("pre_tokenizer", {"type": "BertPreTokenizer"}, "960aca38655f0ca9"),
    ("pre_tokenizer", {"type": "Punctuation", "behavior": "Isolated"}, "1e67b3e4ffcef597"),
    ("pre_tokenizer", {"type": "Digits", "individual_digits": False}, "b76831839a4745ad"),
]


def short_hash(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@pytest.mark.parametrize(("role", "step", "pinned"), UNICODE_STEPS)
def test_rare_characters_get_the_ids_of_the_earlier_generation(role, step, pinned, tmp_path):
    spec = spec_with(SPELLS_BYTES if role == "normalizer" else COUNTS_WORDS, **{role: step})
    forms = [f"a\u0345{c}\u0334 {c}\u0307{c}{c} 1{c}!{c}" for c in map(chr, POINTS)]
    texts = [" ".join(forms[start : start + 20]) for start in range(0, len(forms), 20)]
    texts += ["\U00011935\U00011930 \U000113c2\U000113b8", "\U0010fffe2200\U0010ffff\u0898"]
    assert short_hash(load_tokenizer(families.write(spec, tmp_path)).encode(texts)) == pinned
    assert (short_hash(families.library_encoder(spec)(texts)) != pinned) == IS_REWRITE


def test_a_real_bert_encodes_a_character_that_only_the_later_generation_calls_punctuation():
    tokenizer = load_tokenizer("google-bert/bert-base-uncased")
    assert tokenizer.encode(["Café a\u061db!"]) == [[7668, 100, 999]]


def test_a_file_that_the_later_generation_saved_loads_under_both(tmp_path):
    """It is the same tokenizer, on the same engine."""
    specs = [FAMILIES[name](600) for name in ("Llama 3", "DeepSeek V3", "Llama 2", "Mistral")]
    specs += [specs[0] | {"pre_tokenizer": byte_level(True) | {"add_prefix_space": True}}]
    paths = [families.write(spec, tmp_path / str(n)) for n, spec in enumerate(specs)]
    paths += [FAMILIES[name](None) for name in ("SmolLM2", "T5", "Flan-T5", "BERT cased")]
    script = """
import sys; sys.path.insert(0, sys.prefix + "/tokenizers-1")
from tokenizers import Tokenizer
for number, path in enumerate(sys.argv[2:]):
    Tokenizer.from_file(path).save(f"{sys.argv[1]}/saved-{number}.json")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path, *paths], check=True)
    for number, path in enumerate(paths):
        assert json.loads((tmp_path / f"saved-{number}.json").read_text())["version"] == "2.0"
        original = load_tokenizer(path)
        saved = load_tokenizer(tmp_path / f"saved-{number}.json")
        assert saved.digest == original.digest
        assert choose_engine(saved).name == choose_engine(original).name
        (ids,) = original.encode([" The  mill, 42 東京"])
        assert saved.decode(ids) == original.decode(ids)


def test_a_pattern_in_the_later_generations_own_syntax_is_refused_with_the_way_out(tmp_path):
    pattern = {"pattern": "a{1,3}+", "syntax": "fancy_regex"}
    spec = spec_with(COUNTS_WORDS, pre_tokenizer=split(pattern), version="2.0")
    with pytest.raises(FeedlineError, match=r"saved by tokenizers 1\.x.*tokenizers<1"):
        load_tokenizer(families.write(spec, tmp_path))


def test_a_tokenizer_that_only_the_earlier_generation_runs_says_what_to_install(tmp_path):
    path = families.write(spec_with(COUNTS_WORDS, pre_tokenizer=byte_level(True)), tmp_path)
    if IS_REWRITE:
        with pytest.raises(FeedlineError, match='pip install "tokenizers<1"'):
            load_tokenizer(path).encode(["a b"])
    else:
        assert load_tokenizer(path).encode(["a b"]) == [[0, 0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("openai-community/gpt2", " Grüße, 東京!<|endoftext|>"),
        ("google-t5/t5-small", "Grüße,<unk>!</s>"),
        ("google-bert/bert-base-uncased", "[CLS] gruße, 東 京! [SEP]"),
    ],
)
def test_decoding_is_the_same(name, text):
    tokenizer = load_tokenizer(name)
    (ids,) = tokenizer.encode([" Grüße, 東京!"])
    prefix, suffix = tokenizer.template
    found = tokenizer.decode([*prefix, *ids, *(suffix or [tokenizer.eos_id]), 10**6, -1])
    assert found == text.replace(",<unk>", ", <unk>")


def test_megatrons_bare_vocabularies_are_stored_as_the_first_release_stored_them(tmp_path):
    words, vocab, merges = (str(tmp_path / name) for name in ("words", "vocab", "merges"))
    (tmp_path / "words").write_bytes('[PAD]\r\n[UNK]\n[CLS]\n[SEP]\n"é \n\n##\\\n'.encode())
    (tmp_path / "vocab").write_text(json.dumps({"Ġa": 2, "Ġ": 1, "a": 0}))
    (tmp_path / "merges").write_text("#version: 0.2\nĠ a\n", encoding="utf-8")
    ours = [megatron_files.bert_files(words, lowercase) for lowercase in (True, False)]
    ours = [files.content.decode() for files in (*ours, megatron_files.gpt2_files(vocab, merges))]
    if not IS_REWRITE:
        build = tokenizers.implementations
        theirs = [build.BertWordPieceTokenizer(words, lowercase=case) for case in (True, False)]
        theirs[1].add_special_tokens([f"<extra_id_{number}>" for number in range(100)])
        theirs.append(build.ByteLevelBPETokenizer(vocab, merges))
        theirs[2].add_special_tokens(["<|endoftext|>"])
        assert ours == [library.to_str() for library in theirs]
    assert short_hash(ours) == "736748c80a3b0e1d"


def test_an_exported_tokenizer_has_its_appended_tokens_and_ends_each_text(tmp_path):
    load_tokenizer(families.write(FAMILIES["Llama 3"](300), tmp_path)).save(str(tmp_path / "saved"))
    folders = str(tmp_path / "saved"), str(tmp_path / "exported")
    export_tokenizer(*folders, appended_tokens=["<0>", "<1>"], eos_id=300, pad_id=300)
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "exported/tokenizer.json"))
    library = library.compile() if IS_REWRITE else library
    assert library.encode("!<1>").ids == [0, 303, 300]
