"""Every engine against its maker's library, on text chosen to break it."""

import json
import random
import string
import sys
import unicodedata

import pytest
from support import families
from support.families import FAMILIES, IS_REWRITE, added, byte_level, split
from support.vocabularies import PROSE

from feedline.tokenizing.engines import choose_engine, interface, with_gigatoken, word_cache
from feedline.tokenizing.files import TokenizerFiles
from feedline.tokenizing.reference import load_tokenizer, open_reference
from feedline.tokenizing.truncating import TruncatingEncoder

SIZE = 8000  # of the vocabularies that are built
BY_WORD_CACHE = ("T5", "Flan-T5", "BERT uncased", "BERT cased")
BITS = [
    *" \t\n\r" * 6, *"\v\f\0\x04\x1c\x7f\x85\xa0\xad\u1680\u2003\u2028\u200b\u200d\u3000\ufeff",
    *"\u0301\u0308\u0600\u0d4e\u0e33\uff9e\uff76\ufe0f\U0001f3fb\u1100\u1161ΣİſßﬁÅ½²٣東京🙂\u088f",
    *"{}^~`<\\/,.。▁é7", "\r\n", "   ", " " * 19, "'s", "'S", "'ll", "'ſ", "e", "the", "The",
    "1234567", "...", "=====", "x" * 70, "y" * 120, "<tool_call>", "<b>", "[REF]", "<0x41>",
    " the", "\ufffd",
]  # fmt: skip


def spec_of(family):
    made = FAMILIES[family](SIZE)
    return made if isinstance(made, dict) else json.loads(made.read_bytes())


def engine_of(spec):
    return choose_engine(open_reference(TokenizerFiles("test", json.dumps(spec).encode(), {})))


def assert_same(engine, library, texts):
    if isinstance(library, dict):
        library = families.library_encoder(library)
    results = zip(texts, engine.encode(texts).rows(), library(texts), strict=True)
    if wrong := [text for text, found, wanted in results if found != wanted]:
        pytest.fail(f"{len(wrong)} texts differ, such as {min(wrong, key=len)!a}")


def hard_texts(count, seed=0):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(BITS, k=draw.randint(0, 9))) for _ in range(count)]
    letters = string.ascii_lowercase * 3 + string.printable
    return texts + ["".join(draw.choices(letters, k=60)) for _ in range(count // 10)]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_equal_those_of_the_makers_library(family, tmp_path, monkeypatch):
    monkeypatch.setattr(interface, "_FRAGMENT_CHARACTERS", 1)  # so that every cut is tried
    path = families.write(FAMILIES[family](SIZE), tmp_path)
    engine = choose_engine(load_tokenizer(path))
    assert engine.name == ("word cache" if family in BY_WORD_CACHE else "gigatoken")
    library = families.makers_encoder(path)
    assert_same(engine, library, [*PROSE[::8], *hard_texts(6000)])
    assert_same(engine, library, hard_texts(300))  # now from the caches
    assert_same(engine, library, [])
    for text in [*PROSE[:3], *hard_texts(1500, seed=1)]:
        fragments = engine.cuts.split(text, 1)
        if len(fragments) > 1:
            assert [id_ for ids in library(fragments) for id_ in ids] == library([text])[0]


def test_characters_newer_than_the_library_are_left_to_it():
    import gigatoken

    spec = spec_of("GPT-2")
    points = [*range(0x800, 0x900), *range(0x1C00, 0x1D00), *range(0x10900, 0x11E00)]
    texts = [f"{chr(point)}'s" for point in points]
    engine = engine_of(spec)
    assert_same(engine, spec, texts)
    bare = gigatoken.Tokenizer.from_json(json.dumps(spec)).encode_batch_list(texts, parallel=False)
    assert bare != engine.reference.encode(texts)


def test_a_python_with_newer_unicode_tables_asks_the_library(monkeypatch):
    monkeypatch.setattr(unicodedata, "unidata_version", "17.0.0")
    monkeypatch.setattr(unicodedata, "category", lambda character: "Lo")
    spec = spec_of("GPT-2")
    assert_same(engine_of(spec), spec, ["\u088f's", "é's"])


def test_a_control_piece_in_text_stays_text_though_gigatokens_own_loader_finds_it():
    import gigatoken

    texts = ["the C<s> flag", "a</s>b", "[INST] x [REF]y"]
    library = families.makers_encoder(families.MISTRAL_V7)
    assert_same(choose_engine(load_tokenizer(families.MISTRAL_V7)), library, texts)
    bare = gigatoken.Tokenizer.from_sentencepiece(families.MISTRAL_V7).encode_batch_list(texts)
    assert all(found != wanted for found, wanted in zip(bare, library(texts), strict=True))


@pytest.mark.parametrize(
    ("options", "engine_name"),
    [
        ({}, "gigatoken"),  # NFKC, and extra white space removed
        ({"user_defined_symbols": ["<b>", "he"], "split_by_whitespace": False}, "gigatoken"),
        ({"byte_fallback": False}, "reference"),
        ({"model_type": "unigram", "vocab_size": 700}, "reference"),
    ],
)
def test_a_sentencepiece_model_with_other_options(options, engine_name, tmp_path):
    path = families.write(families.trained_model(**options), tmp_path)
    engine = choose_engine(load_tokenizer(path))
    assert engine.name == engine_name
    assert_same(engine, families.makers_encoder(path), [*PROSE[:5], *hard_texts(2000)])


def test_a_character_that_a_model_cannot_spell_is_left_to_the_library():
    spec = spec_of("Llama 2")
    model = spec["model"]
    pieces = [piece for piece in model["vocab"] if not piece.startswith("<0x")]
    model |= {"vocab": {piece: id_ for id_, piece in enumerate(pieces)}, "byte_fallback": False}
    engine = engine_of(spec)
    assert engine.name == "gigatoken"
    assert_same(engine, spec, hard_texts(1000))


@pytest.mark.parametrize("family", ["Qwen 2 and 3", "Llama 3"])
def test_tokens_outside_the_byte_alphabet_are_never_given(family):
    spec = spec_of(family) | {"added_tokens": []}
    library_without_them = families.library_encoder(spec)
    vocab = spec["model"]["vocab"].copy()
    for token in (" ", "  ", "\n", " the", "東", "京", "東京"):
        vocab[token] = len(vocab)
    spec["model"] |= {"vocab": vocab, "merges": [["東", "京"], *spec["model"]["merges"]]}
    engine = engine_of(spec)
    assert engine.name == "gigatoken"
    texts = [" ", "a  ", "a the", "\n", "東", "東京", *hard_texts(300)]
    assert_same(engine, library_without_them if IS_REWRITE else spec, texts)
    assert engine.reference.encode(texts) == library_without_them(texts)


@pytest.mark.parametrize(
    "steps",
    [
        [split(families.SPLITS["llama3"][0], "Removed", invert=True), byte_level()],
        [
            split(
                r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}"
                r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
            ),
            byte_level(),
        ],
        [
            split(r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"),
            {"type": "Sequence", "pretokenizers": [byte_level()]},
        ],
        [{"type": "Digits", "individual_digits": True}, byte_level(use_regex=True)],
    ],
)
def test_another_spelling_of_a_known_split_is_fast_too(steps):
    spec = spec_of("Llama 3") | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    engine = engine_of(spec)
    assert engine.name == "gigatoken"
    flat = [inner for step in steps for inner in step.get("pretokenizers", [step])]  # as 1.x needs
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": flat}
    assert_same(engine, spec, hard_texts(2000))


def test_a_merge_that_is_listed_twice_has_the_librarys_rank():
    spec = spec_of("Qwen 2 and 3")
    spec["model"]["merges"] = spec["model"]["merges"] + spec["model"]["merges"][:20]
    assert_same(engine_of(spec), spec, PROSE[:3])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": {"end_of_word_suffix": "</w>"}}, "end of words"),
        ({"pre_tokenizer": byte_level(True) | {"add_prefix_space": True}}, "add_prefix_space"),
        ({"normalizer": {"type": "Lowercase"}}, "the normalizer Lowercase"),
        (
            {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split(r"\w+"), byte_level()]}},
            "split pattern",
        ),
    ],
)
def test_an_untested_configuration_goes_to_the_reference_with_the_reason(change, reason):
    spec = spec_of("Llama 3")
    spec |= change | {"model": spec["model"] | change.get("model", {})}
    engine = engine_of(spec)
    assert engine.name == "reference"
    assert reason in engine.why_slow


def test_the_word_cache_gives_way_to_the_faster_generation_of_the_library():
    model = {"type": "WordLevel", "vocab": {"<unk>": 0, "the": 1}, "unk_token": "<unk>"}
    spec = families.spec_with(model, pre_tokenizer={"type": "Whitespace"})
    engine = engine_of(spec)
    assert engine.name == ("reference" if IS_REWRITE else "word cache")
    assert_same(engine, spec, hard_texts(500))


@pytest.mark.parametrize("family", ["Llama 3", "Llama 2", "Gemma", "T5"])
@pytest.mark.parametrize("rules", [{"single_word": True, "lstrip": True}, {"rstrip": True}, {}])
def test_added_tokens_truncation_and_padding_change_nothing(family, rules, monkeypatch):
    monkeypatch.setattr(interface, "_FRAGMENT_CHARACTERS", 1)
    spec = spec_of(family)
    spec["added_tokens"] += [added("the", **rules), added("e ..."), added("7 e")][: 3 - len(rules)]
    spec["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0}
    engine = engine_of(spec)
    assert engine.name != "reference"
    assert_same(engine, spec, hard_texts(1500))


@pytest.mark.parametrize("family", ["Llama 3", "T5"])
def test_emptying_a_cache_changes_nothing(family, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 100)
    monkeypatch.setattr(word_cache, "_BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(with_gigatoken, "_GROWTH_BYTES", -(10**12))
    spec = spec_of(family)
    engine = engine_of(spec)
    for seed in range(3):
        assert_same(engine, spec, hard_texts(500, seed))


@pytest.mark.parametrize(
    ("family", "odd"), [("T5", "\f"), ("Qwen 2 and 3", "e\u0301"), ("Mistral", "<tool_call>")]
)
@pytest.mark.parametrize("sentence", ["the quick brown fox ", "東京は雨 東京。\n"])
def test_the_reference_sees_only_the_surroundings_of_an_odd_character(family, odd, sentence):
    spec = spec_of(family)
    spec["added_tokens"].append(added("<fim▁hole>"))  # a cut could fall inside it, but it is absent
    engine = engine_of(spec)
    engine.encode([sentence * 2])
    text = sentence * 2000 + odd + sentence * 2000
    seen = []
    encode_flat = engine.reference.encode_flat
    engine.reference.encode_flat = lambda texts: seen.extend(texts) or encode_flat(texts)
    assert_same(engine, spec, [text])
    assert len(odd) < sum(map(len, seen)) < 300


@pytest.mark.parametrize("family", ["T5", "Llama 3", "Llama 2"])
def test_a_long_text_is_truncated_and_counted_in_fragments(family):
    spec = spec_of(family)
    reference = engine_of(spec).reference
    texts = ["short", "the quick brown fox " * 10_000, "a b" + " " * 30_000 + "c d " * 20_000]
    wanted = [(ids[:63], len(ids)) for ids in families.library_encoder(spec)(texts)]
    seen = []
    encode_flat = reference.encode_flat
    reference.encode_flat = lambda texts: seen.extend(texts) or encode_flat(texts)
    assert TruncatingEncoder(reference).encode(texts, 63) == wanted
    assert max(map(len, seen)) < 31_000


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
