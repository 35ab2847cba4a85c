"""`feedline megatron-preprocess`: the bytes of Megatron's `preprocess_data.py`, quirks included."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.arrays import Ragged
from feedline.corpus.texts import Texts
from feedline.errors import FeedlineError, printable, suggestion
from feedline.jobs.executor import Executor
from feedline.preparing.prepare import Preparation, SortKeys
from feedline.preparing.tokenize import Tokenizing
from feedline.tokenizing import megatron_files
from feedline.tokenizing.encoder import Encoded, Encoder, assemble
from feedline.tokenizing.engines import choose_engine
from feedline.tokenizing.files import TokenizerFiles, find_tokenizer
from feedline.tokenizing.reference import Reference, Template, open_reference
from feedline.tokens.layout import dtype_for

_SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
_BERT = ("BertWordPieceLowerCase", "BertWordPieceCase")
_OTHERS = ("HuggingFaceTokenizer", "GPT2BPETokenizer", "TikTokenizer", "NullTokenizer")
TYPES = (*_OTHERS, *_SENTENCEPIECE, *_BERT)


@dataclass(frozen=True)
class Flags:
    tokenizer_type: str
    tokenizer_model: str | None
    vocab_file: str | None
    merge_file: str | None
    vocab_size: int | None
    append_eod: bool
    round_robin: int  # partitions that lines are dealt into, and that are then joined
    tiktoken_pattern: str | None = None
    tiktoken_num_special_tokens: int | None = None
    tiktoken_special_tokens: list[str] | None = None

    def recorded(self) -> dict[str, Any]:
        """For the manifest. TikTokenizer's flags stand there only when they are given."""
        return {
            name: value
            for name, value in asdict(self).items()
            if value is not None or not name.startswith("tiktoken_")
        }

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
    tiktoken_flags = [name for name in flags.recorded() if name.startswith("tiktoken_")]
    if tiktoken_flags and flags.tokenizer_type != "TikTokenizer":
        flag = "--" + tiktoken_flags[0].replace("_", "-")
        raise FeedlineError(f"{flags.tokenizer_type} does not support {flag}.")
    if flags.tokenizer_type == "NullTokenizer":
        reference = None
        vocab_size = flags.needed("vocab_size")
        eod_id = vocab_size - 1 if flags.append_eod else None

        def encode(texts: Texts) -> Encoded:
            ids = _numbers(texts, vocab_size)
            return assemble(ids, texts.counts, Template(), eod_id, as_megatron=True)
    else:
        files = executor.on_rank_zero(lambda: _tokenizer_files(flags))
        reference = open_reference(files, match_special=True)
        vocab_size = reference.vocab_size
        eod_id = _eod_id(reference) if flags.append_eod else None
        encoder = Encoder(choose_engine(reference), eod_id, as_megatron=True)
        for line in encoder.describe():
            executor.report.say(line)

        def encode(texts: Texts) -> Encoded:
            return encoder.encode(texts.texts, texts.counts)

    dtype = dtype_for(vocab_size)
    return [
        Preparation(
            tokenizing=Tokenizing(key=key, encode=encode, dtype=dtype, keep_empty=True),
            reference=reference,
            eod_id=eod_id,
            command="megatron-preprocess",
            options=flags.recorded() | {"key": key},
            sort_keys=_dealt(flags.round_robin) if flags.round_robin > 1 else None,
        )
        for key in keys
    ]


def _tokenizer_files(flags: Flags) -> TokenizerFiles:
    if flags.tokenizer_type == "HuggingFaceTokenizer":
        if flags.vocab_file or flags.merge_file:
            raise FeedlineError(
                "HuggingFaceTokenizer does not support --vocab-file or --merge-file."
            )
        return find_tokenizer(flags.needed("tokenizer_model"))
    if flags.tokenizer_type == "TikTokenizer":
        return megatron_files.tiktoken_files(
            flags.needed("tokenizer_model"),
            pattern=flags.tiktoken_pattern,
            vocab_size=flags.vocab_size,
            special_count=flags.tiktoken_num_special_tokens,
            special_tokens=flags.tiktoken_special_tokens,
        )
    if flags.tokenizer_type in _SENTENCEPIECE:
        return megatron_files.sentencepiece_files(flags.needed("tokenizer_model"))
    if flags.tokenizer_type in _BERT:
        lowercase = flags.tokenizer_type == "BertWordPieceLowerCase"
        return megatron_files.bert_files(flags.needed("vocab_file"), lowercase)
    return megatron_files.gpt2_files(flags.needed("vocab_file"), flags.needed("merge_file"))


def _eod_id(reference: Reference) -> int:
    """The end token, or else BERT's separator."""
    eod_id = reference.eos_id
    if eod_id is None:
        eod_id = reference.token_id(reference.files.named_token("sep") or "[SEP]")
    if eod_id is None:
        raise FeedlineError(f"--append-eod: {reference.name} names no end token.")
    return eod_id


def _numbers(texts: Texts, vocab_size: int) -> Ragged:
    """NullTokenizer's ids. A record with a text that is no list of ids is noted as bad."""
    rows: list[list[int]] = []
    records = np.repeat(range(len(texts.counts)), texts.counts)
    for record, text in zip(records.tolist(), texts.texts, strict=True):
        try:
            ids = [int(word) for word in text.split(" ")]
        except ValueError:
            ids = []
        if not ids or min(ids) < 0 or max(ids) >= vocab_size:
            ids = []
            shown = printable(text[:40])
            cause = f'"{shown}" is not ids under {vocab_size:,} with one space between.'
            texts.bad.setdefault(record, cause)
        rows.append(ids)
    return Ragged.of(rows)


def _dealt(partitions: int) -> SortKeys:
    """The order of records that are dealt into partitions in turn, which are then joined.

    The keys spread each record's final place over the 64-bit range.
    """

    def keys(file: int, records: NDArray[np.int64], counts: Sequence[int]) -> NDArray[np.uint64]:
        total = sum(counts)
        rounds, partition = np.divmod(sum(counts[:file]) + records, partitions)
        starts = partition * (total // partitions) + np.minimum(partition, total % partitions)
        places = starts + rounds
        return np.asarray(places, np.uint64) * np.uint64((2**64 - 1) // total)

    return keys
