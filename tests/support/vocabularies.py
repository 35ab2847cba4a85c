"""Small tokenizers of the families that users bring, trained on Python's own help text."""

import functools
import io
from pydoc_data.topics import topics

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as cutters

from feedline.tokenizing.patterns import LLAMA3 as LLAMA3_SPLIT
from feedline.tokenizing.patterns import QWEN2 as QWEN2_SPLIT

PROSE = [topics[name] for name in sorted(topics)]


def _byte_level(specials, split=None, size=1500, **settings):
    from tokenizers import trainers  # 1.x has none, and imports this module for the rest

    tokenizer = Tokenizer(models.BPE(**settings))
    steps = [cutters.ByteLevel(add_prefix_space=False, use_regex=split is None)]
    steps = [cutters.Split(Regex(split), "isolated"), *steps] if split else steps
    tokenizer.pre_tokenizer, tokenizer.decoder = cutters.Sequence(steps), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=cutters.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*PROSE[:25], "Grüße 東京は雨 1234567 ÉCOLE'S " * 50], trainer)
    tokenizer.add_special_tokens(specials)
    return tokenizer


@functools.cache
def gpt():
    return _byte_level(["<|endoftext|>"], size=400).to_str()


@functools.cache
def llama3():
    """A regex split, a beginning token, and ids past 65,535."""
    reserved = [f"<|reserved_{number}|>" for number in range(64_500)]
    specials = [*reserved, "<|begin_of_text|>", "<|end_of_text|>"]
    tokenizer = _byte_level(specials, LLAMA3_SPLIT, ignore_merges=True)
    begin = "<|begin_of_text|>", tokenizer.token_to_id("<|begin_of_text|>")
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{begin[0]} $A", special_tokens=[begin]
    )
    return tokenizer.to_str()


@functools.cache
def llama3_small():
    return _byte_level(["<|end_of_text|>"], LLAMA3_SPLIT, ignore_merges=True).to_str()


@functools.cache
def qwen2():
    """Composes characters first, and has an added token that is not special."""
    tokenizer = _byte_level(["<|endoftext|>"], QWEN2_SPLIT)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<tool_call>"])
    return tokenizer.to_str()


@functools.cache
def sentencepiece_model():
    import sentencepiece

    model = io.BytesIO()
    lines = (line for text in PROSE[:15] for line in text.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=400, minloglevel=2, num_threads=1
    )
    return model.getvalue()


def hub_file(name, file="tokenizer.json"):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, file)
