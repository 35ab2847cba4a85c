"""Every engine against `tokenizers` itself, on text chosen to break it."""

import json
import random
import string
import sys
import unicodedata

import pytest
from support import vocabularies
from tokenizers import Tokenizer

from feedline.arrays import Ragged
from feedline.tokenizing import fast_bpe, word_cache
from feedline.tokenizing.encoder import choose_engine
from feedline.tokenizing.files import TokenizerFiles
from feedline.tokenizing.reference import open_reference

ENGINES = {
    "openai-community/gpt2": "gigatoken",
    "llama3_small": "gigatoken",
    "qwen2": "gigatoken",
    "google-t5/t5-small": "word cache",
    "google/flan-t5-small": "word cache",
    "google-bert/bert-base-uncased": "word cache",
    "google-bert/bert-base-cased": "word cache",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "reference",
}
BITS = [
    *" \t\n\r" * 6, *"\v\f\0\x1c\x7f\x85\xa0\xad\u1680\u2003\u2028\u200b\u200d\u3000\ufeff\ufffd▁",
    *"\u0301\u0308\u0600\u0d4e\u0e33\uff9e\uff76\ufe0f\U0001f3fb\u1100\u1161ΣİſßﬁÅ½²٣東京🙂\u088f",
    *"{}^~`<\\", "\r\n", "   ", "'s", "'S", "'ll", "e", "the", "The", "1234567", "...", "=====",
    "x" * 70, "y" * 120, "<tool_call>",
]  # fmt: skip


def spec_of(name):
    if "/" not in name:
        return json.loads(getattr(vocabularies, name)())
    with open(vocabularies.hub_file(name), encoding="utf-8") as file:
        return json.load(file)


def engine_of(spec):
    return choose_engine(open_reference(TokenizerFiles("test", json.dumps(spec).encode(), {})))


def assert_same(engine, spec, texts):
    library = Tokenizer.from_str(json.dumps(spec))
    library.no_truncation()
    library.no_padding()
    wanted = [e.ids for e in library.encode_batch_fast(texts, add_special_tokens=False)]
    found = engine.encode(texts)
    if any(a.tolist() != b.tolist() for a, b in zip(found, Ragged.of(wanted), strict=True)):
        wrong = [text for row, text in enumerate(texts) if found.row(row) != wanted[row]]
        pytest.fail(f"{len(wrong)} texts differ, such as {min(wrong, key=len)!a}")


def hard_texts(count, seed=0):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(BITS, k=draw.randint(0, 9))) for _ in range(count)]
    letters = string.ascii_lowercase * 3 + string.printable
    return texts + ["".join(draw.choices(letters, k=60)) for _ in range(count // 10)]


@pytest.mark.parametrize("name", ENGINES)
def test_ids_equal_the_library(name):
    spec = spec_of(name)
    engine = engine_of(spec)
    assert engine.name == ENGINES[name]
    assert_same(engine, spec, [*vocabularies.PROSE[::4], *hard_texts(6000)])
    assert_same(engine, spec, hard_texts(300))  # now from the caches
    assert_same(engine, spec, [])


def test_characters_newer_than_the_library_are_left_to_it():
    import gigatoken

    spec = spec_of("openai-community/gpt2")
    points = [*range(0x800, 0x900), *range(0x1C00, 0x1D00), *range(0x10900, 0x11E00)]
    texts = [f"{chr(point)}'s" for point in points]
    engine = engine_of(spec)
    assert_same(engine, spec, texts)
    bare = gigatoken.Tokenizer.from_json(json.dumps(spec)).encode_batch_list(texts, parallel=False)
    assert bare != engine.reference.encode(texts)


@pytest.mark.parametrize("name", ["gpt", "llama3_small"])
def test_tokens_outside_the_byte_alphabet_are_never_given(name):
    spec = spec_of(name) | {"added_tokens": []}
    vocab = spec["model"]["vocab"]
    for token in (" ", "  ", "\n", " the", "東", "京", "東京"):
        vocab[token] = len(vocab)
    spec["model"]["merges"].insert(0, ["東", "京"])
    engine = engine_of(spec)
    assert engine.name == "gigatoken"
    assert_same(engine, spec, [" ", "a  ", "a the", "\n", "東", "東京", *hard_texts(300)])


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"end_of_word_suffix": "</w>"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}},
        {"normalizer": {"type": "Lowercase"}},
    ],
)
def test_an_untested_configuration_goes_to_the_reference(change):
    spec = spec_of("gpt")
    spec |= change | {"model": spec["model"] | change.get("model", {})}
    assert engine_of(spec).name == "reference"


@pytest.mark.parametrize("name", ["gpt", "google-t5/t5-small"])
def test_added_tokens_truncation_and_padding_change_nothing(name):
    from tokenizers import AddedToken

    library = Tokenizer.from_str(json.dumps(spec_of(name)))
    rules = {"normalized": False, "single_word": True, "lstrip": True}
    library.add_tokens([AddedToken("the", **rules), AddedToken("e ...", normalized=False)])
    library.enable_truncation(3)
    library.enable_padding(length=50)
    spec = json.loads(library.to_str())
    engine = engine_of(spec)
    assert engine.name != "reference"
    assert_same(engine, spec, hard_texts(3000))


@pytest.mark.parametrize("name", ["gpt", "google-t5/t5-small"])
def test_emptying_a_cache_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 100)
    monkeypatch.setattr(word_cache, "_BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(fast_bpe, "_GROWTH_BYTES", -(10**12))
    engine = engine_of(spec := spec_of(name))
    for seed in range(3):
        assert_same(engine, spec, hard_texts(500, seed))


def test_no_character_that_joins_a_grapheme_is_taken_for_safe():
    import regex

    for kinds, flagged in (
        (("Extend", "SpacingMark", "ZWJ"), word_cache._may_extend),
        (("Prepend",), word_cache._may_prepend),
    ):
        pattern = "|".join(rf"\p{{Grapheme_Cluster_Break={kind}}}" for kind in kinds)
        joining = regex.findall(pattern, "".join(map(chr, range(sys.maxunicode + 1))))
        assert len(joining) > 20
        assert [unicodedata.name(c) for c in joining if not flagged(c)] == []
