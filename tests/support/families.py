"""Today's tokenizers as files, and their makers' libraries. It works under any `tokenizers`.

The real files come from the Hub and from their makers' packages, which `make test` unpacks into the
environment's folder `makers`. A tokenizer.json that cannot be had is built here, as transformers
converts it, from the real split pattern and the nearest real vocabulary.
"""

import base64
import contextlib
import functools
import io
import json
import sys
from pathlib import Path

import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from support.vocabularies import PROSE

MAKERS = Path(sys.prefix, "makers")
IS_REWRITE = not tokenizers.__version__.startswith("0.")

LLAMA3_RANKS = MAKERS / "llama_models/llama3/tokenizer.model"
LLAMA4_RANKS = MAKERS / "llama_models/llama4/tokenizer.model"
QWEN_RANKS = MAKERS / "dashscope/resources/qwen.tiktoken"
TEKKEN = MAKERS / "mistral_common/data/tekken_240911.json"
MISTRAL_V1 = MAKERS / "mistral_common/data/tokenizer.model.v1"
MISTRAL_V7 = MAKERS / "mistral_common/data/mistral_instruct_tokenizer_241114.model.v7"
OLMO2 = MAKERS / "olmo_data/tokenizers/allenai_dolma2.json"
NEOX = MAKERS / "olmo_data/tokenizers/allenai_gpt-neox-olmo-dolma-v1_5.json"

SPLITS = {
    "llama3": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    "qwen2": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    "qwen3.5": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    "o200k": [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def hub_json(name):
    return Path(hf_hub_download(name, "tokenizer.json"))


def added(content, special=False, **flags):
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": 0, "content": content, **defaults, "special": special} | flags


def spec_with(model, added_tokens=(), **components):
    empty = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": [*added_tokens], **empty, "model": model} | components


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def byte_level(use_regex=False):
    flags = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def _every_merge(vocab, rank):
    pairs = [(token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token))]
    pairs = [pair for pair in pairs if pair[0] in vocab and pair[1] in vocab]
    return sorted(pairs, key=lambda pair: rank(*pair))


@functools.cache
def _byte_level_model(path, size):
    if path == TEKKEN:
        encoded = [token["token_bytes"] for token in json.loads(path.read_bytes())["vocab"]]
        encoded = encoded[: 131072 - 1000]
    else:
        encoded = path.read_text().split()[::2]
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    spelling = {byte: 256 + place for place, byte in enumerate(others)}
    tokens = (base64.b64decode(text).decode("latin-1") for text in encoded[:size])
    vocab = {token.translate(spelling): rank for rank, token in enumerate(tokens)}
    merges = _every_merge(vocab, lambda a, b: (vocab[a + b], vocab[a], vocab[b]))
    return {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True}


def byte_level_spec(ranks, patterns, size, ignore_merges=True, **components):
    steps = [*map(split, patterns), byte_level()]
    model = _byte_level_model(ranks, size) | {"ignore_merges": ignore_merges}
    tokens = [added("<|endoftext|>", special=True), added("<tool_call>")]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return spec_with(model, tokens, pre_tokenizer=pre_tokenizer, decoder=byte_level(), **components)


def sentencepiece_spec(size, extra_tokens=(), **components):
    """Mistral's first vocabulary, which has Llama 2's form."""
    library = sentencepiece.SentencePieceProcessor(str(MISTRAL_V1))
    pieces = library.id_to_piece(list(range(library.get_piece_size())))
    scores = {piece: library.get_score(id_) for id_, piece in enumerate(pieces)}
    kept = [piece for id_, piece in enumerate(pieces) if id_ < (size or 10**9) or len(piece) == 1]
    vocab = {piece: id_ for id_, piece in enumerate(kept)}
    merges = _every_merge(vocab, lambda a, b: (-scores[a + b], -len(a), -len(b)))
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>"}
    tokens = [added(token, special=True) for token in ("<unk>", "<s>", "</s>")]
    model |= {"byte_fallback": True, "fuse_unk": True}
    return spec_with(model, [*tokens, *extra_tokens], **components)


def trained_model(**options):
    """A small SentencePiece BPE model with byte fallback."""
    model = io.BytesIO()
    lines = (line for text in PROSE[:20] for line in text.splitlines())
    options = {"model_type": "bpe", "vocab_size": 1200, "byte_fallback": True} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, minloglevel=2, num_threads=1, **options
    )
    return model.getvalue()


_NFC = {"normalizer": {"type": "NFC"}}
_GEMMA_RUNS = [run * length for run in "\n\t▁" for length in range(2, 9)] + ["\n", "<b>"]

# Each gives a path, a tokenizer.json as a dict, or a file's bytes. `size` shortens what is built.
FAMILIES = {
    "GPT-2": lambda size: hub_json("openai-community/gpt2"),
    "SmolLM2": lambda size: hub_json("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "GPT-NeoX": lambda size: NEOX,
    "OLMo 2": lambda size: OLMO2,
    "Llama 3": lambda size: byte_level_spec(LLAMA3_RANKS, SPLITS["llama3"], size),
    "Llama 4 and GPT-OSS": lambda size: byte_level_spec(LLAMA4_RANKS, SPLITS["o200k"], size),
    "Qwen 2 and 3": lambda size: byte_level_spec(QWEN_RANKS, SPLITS["qwen2"], size, False, **_NFC),
    "Qwen 3.5": lambda size: byte_level_spec(QWEN_RANKS, SPLITS["qwen3.5"], size, False, **_NFC),
    "DeepSeek V3": lambda size: byte_level_spec(LLAMA3_RANKS, SPLITS["deepseek"], size, False),
    "tekken": lambda size: byte_level_spec(
        TEKKEN, [json.loads(TEKKEN.read_bytes())["config"]["pattern"]], size
    ),
    "Llama 3, tokenizer.model": lambda size: LLAMA3_RANKS,
    "Llama 4, tokenizer.model": lambda size: LLAMA4_RANKS,
    "Qwen, qwen.tiktoken": lambda size: QWEN_RANKS,
    "tekken, tekken.json": lambda size: TEKKEN,
    "Llama 2": lambda size: sentencepiece_spec(
        size,
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES],
        },
    ),
    "Mistral": lambda size: sentencepiece_spec(
        size,
        [added("<tool_call>")],
        pre_tokenizer={
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
    ),
    "Gemma": lambda size: sentencepiece_spec(
        size,
        [added(run) for run in _GEMMA_RUNS],
        normalizer=MARK_SPACES,
        pre_tokenizer=split("", "MergedWithPrevious") | {"pattern": {"String": " "}},
    ),
    "Mistral v1, tokenizer.model": lambda size: MISTRAL_V1,
    "Mistral v7, tokenizer.model": lambda size: MISTRAL_V7,
    "Gemma, tokenizer.model": lambda size: trained_model(
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        split_digits=True,
        user_defined_symbols=_GEMMA_RUNS,
    ),
    "T5": lambda size: hub_json("google-t5/t5-small"),
    "Flan-T5": lambda size: hub_json("google/flan-t5-small"),
    "BERT uncased": lambda size: hub_json("google-bert/bert-base-uncased"),
    "BERT cased": lambda size: hub_json("google-bert/bert-base-cased"),
}


def write(made, folder):
    """The path of what a family's function gave."""
    if isinstance(made, Path):
        assert made.exists(), f"{made} is missing. `make test` installs it."
        return made
    Path(folder).mkdir(parents=True, exist_ok=True)
    if isinstance(made, bytes):
        path = Path(folder, "tokenizer.model")
        path.write_bytes(made)
    else:
        path = Path(folder, "tokenizer.json")
        path.write_text(json.dumps(made, ensure_ascii=False), encoding="utf-8")
    return path


@contextlib.contextmanager
def makers_importable():
    """Only for a moment: transformers changes its ways when it finds mistral_common."""
    sys.path.append(str(MAKERS))
    try:
        yield
    finally:
        sys.path.remove(str(MAKERS))
        for name in [name for name in sys.modules if name.startswith("mistral_common")]:
            del sys.modules[name]


def library_encoder(spec):
    """`tokenizers` alone, of either generation: a function from texts to lists of ids."""
    spec = spec | {"truncation": None, "padding": None}
    library = tokenizers.Tokenizer.from_str(json.dumps(spec))
    encode = library.compile().encode_batch if IS_REWRITE else library.encode_batch_fast
    return lambda texts: [found.ids for found in encode(texts, add_special_tokens=False)]


def makers_tokenizer(path):
    with makers_importable():
        if path == TEKKEN:
            from mistral_common.tokens.tokenizers.tekken import Tekkenizer

            return Tekkenizer.from_file(path)
        if path == LLAMA3_RANKS:
            from llama_models.llama3.tokenizer import Tokenizer
        else:
            from llama_models.llama4.tokenizer import Tokenizer
        return Tokenizer(path)


def _qwen_encoder():
    """Its package imports a whole web client, so only the tokenizer's module is run."""
    source = (MAKERS / "dashscope/tokenizers/qwen_tokenizer.py").read_text()
    module = {"Tokenizer": object}
    exec(source.replace("from .tokenizer_base import Tokenizer", ""), module)
    module["_CHUNK_SIZE"] = 10**9  # this client cuts long texts, and the model's tokenizer does not
    library = module["QwenTokenizer"](str(QWEN_RANKS))
    return lambda texts: [library.encode(text, allowed_special=set()) for text in texts]


def makers_encoder(path):
    """The maker's own library for a file: a function from texts to lists of ids."""
    if path in (TEKKEN, LLAMA3_RANKS, LLAMA4_RANKS):
        library = makers_tokenizer(path)
        return lambda texts: [library.encode(text, bos=False, eos=False) for text in texts]
    if path == QWEN_RANKS:
        return _qwen_encoder()
    if path.read_bytes().startswith(b"{"):
        return library_encoder(json.loads(path.read_bytes()))
    library = sentencepiece.SentencePieceProcessor(str(path))
    return lambda texts: [library.encode(text) for text in texts]
