"""`feedline megatron-preprocess`: the bytes of Megatron's `preprocess_data.py`, quirks included."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import storage
from feedline.arrays import Ragged
from feedline.corpus.texts import Texts
from feedline.errors import FeedlineError, printable, suggestion
from feedline.jobs.executor import Executor
from feedline.preparing.prepare import Preparation, SortKeys
from feedline.preparing.prepare_options import describe
from feedline.preparing.tokenize import Tokenizing
from feedline.tokenizing.encoder import Encoded, Encoder, assemble, choose_engine
from feedline.tokenizing.files import TokenizerFiles, find_tokenizer
from feedline.tokenizing.reference import Template, open_reference
from feedline.tokens.layout import dtype_for

_SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
_BERT = ("BertWordPieceLowerCase", "BertWordPieceCase")
TYPES = ("HuggingFaceTokenizer", "GPT2BPETokenizer", "NullTokenizer", *_SENTENCEPIECE, *_BERT)


@dataclass(frozen=True)
class Flags:
    tokenizer_type: str
    tokenizer_model: str | None
    vocab_file: str | None
    merge_file: str | None
    vocab_size: int | None
    append_eod: bool
    round_robin: int  # partitions that lines are dealt into, and that are then joined

    def needed(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            flag = "--" + name.replace("_", "-")
            raise FeedlineError(f"--tokenizer-type {self.tokenizer_type} needs {flag}.")
        return value


def plan_keys(executor: Executor, flags: Flags, keys: Sequence[str]) -> list[Preparation]:
    if flags.tokenizer_type not in TYPES:
        raise FeedlineError(
            f"--tokenizer-type {flags.tokenizer_type} is not supported. "
            + suggestion(flags.tokenizer_type, TYPES)
        )
    if flags.tokenizer_type == "NullTokenizer":
        reference, vocab_size = None, flags.needed("vocab_size")
        eod_id = vocab_size - 1 if flags.append_eod else None

        def encode(texts: Texts) -> Encoded:
            return assemble(_numbers(texts, vocab_size), texts.counts, Template(), eod_id, True)
    else:
        reference = open_reference(executor.on_rank_zero(lambda: _files(flags)), match_special=True)
        vocab_size = reference.vocab_size
        eod_id = reference.eos_id if flags.append_eod else None
        if flags.append_eod and eod_id is None:
            eod_id = reference.token_id(reference.files.named_token("sep") or "[SEP]")
            if eod_id is None:
                raise FeedlineError(f"--append-eod: {reference.name} names no end token.")
        encoder = Encoder(choose_engine(reference), eod_id, as_megatron=True)
        describe(executor, encoder)

        def encode(texts: Texts) -> Encoded:
            return encoder.encode(texts.texts, texts.counts)

    order = _dealt(flags.round_robin) if flags.round_robin > 1 else None
    return [
        Preparation(
            Tokenizing(key, encode, dtype_for(vocab_size), keep_empty=True),
            reference, eod_id, "megatron-preprocess", asdict(flags) | {"key": key}, order,
        )
        for key in keys
    ]  # fmt: skip


def _files(flags: Flags) -> TokenizerFiles:
    if flags.tokenizer_type == "HuggingFaceTokenizer":
        if flags.vocab_file or flags.merge_file:
            raise FeedlineError(
                "HuggingFaceTokenizer does not support --vocab-file or --merge-file."
            )
        return find_tokenizer(flags.needed("tokenizer_model"))
    if flags.tokenizer_type in _SENTENCEPIECE:
        path = storage.absolute(flags.needed("tokenizer_model"))
        return TokenizerFiles(path, storage.read_bytes(path), {})
    from tokenizers import implementations

    vocab = flags.needed("vocab_file")
    try:
        if flags.tokenizer_type in _BERT:
            lower = flags.tokenizer_type == "BertWordPieceLowerCase"
            tokenizer = implementations.BertWordPieceTokenizer(vocab, lowercase=lower)
            tokenizer.add_special_tokens([] if lower else [f"<extra_id_{n}>" for n in range(100)])
        else:
            tokenizer = implementations.ByteLevelBPETokenizer(vocab, flags.needed("merge_file"))
            tokenizer.add_special_tokens(["<|endoftext|>"])
    except FeedlineError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise FeedlineError(f"The vocabulary {vocab} cannot be read: {error}") from None
    return TokenizerFiles(storage.absolute(vocab), tokenizer.to_str().encode(), {})


def _numbers(texts: Texts, vocab_size: int) -> Ragged:
    rows: list[list[int]] = []
    for record, text in zip(
        np.repeat(range(len(texts.counts)), texts.counts), texts.texts, strict=True
    ):
        try:
            rows.append([int(word) for word in text.split(" ")])
            if not 0 <= min(rows[-1]) <= max(rows[-1]) < vocab_size:
                rows.pop()
                raise ValueError
        except ValueError:
            rows.append([])
            cause = (
                f'"{printable(text[:40])}" is not ids under {vocab_size:,} with one space between.'
            )
            texts.bad.setdefault(int(record), cause)
    return Ragged.of(rows)


def _dealt(partitions: int) -> SortKeys:
    """Keys that spread each record's final place over the 64-bit range."""

    def keys(file: int, records: NDArray[np.int64], counts: Sequence[int]) -> NDArray[np.uint64]:
        total = sum(counts)
        rounds, hands = np.divmod(sum(counts[:file]) + records, partitions)
        places = hands * (total // partitions) + np.minimum(hands, total % partitions) + rounds
        return np.asarray(places, np.uint64) * np.uint64((2**64 - 1) // total)

    return keys
