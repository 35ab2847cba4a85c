"""From the options of `feedline prepare` to what it does."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from feedline.jobs.executor import Executor
from feedline.order.corpus import record_keys
from feedline.preparing.prepare import Preparation
from feedline.preparing.tokenize import Tokenizing
from feedline.tokenizing.encoder import Encoder, choose_eod
from feedline.tokenizing.engines import choose_engine
from feedline.tokenizing.files import find_tokenizer
from feedline.tokenizing.reference import open_reference
from feedline.tokens.layout import dtype_for
from feedline.tokens.meta import check_recordable


@dataclass(frozen=True)
class PrepareOptions:
    """The options that decide the output's bytes. The manifest records them by these names."""

    key: str
    shuffle: bool
    seed: int
    count: int | None
    no_eod: bool
    eod_token: str | None
    on_error: str
    max_record_bytes: int


def plan_preparation(
    executor: Executor, tokenizer: str, engine: str, options: PrepareOptions
) -> Preparation:
    check_recordable([tokenizer, options.key, options.eod_token or ""])
    files = executor.on_rank_zero(lambda: find_tokenizer(tokenizer))
    reference = open_reference(files, end_token=options.eod_token)
    eod_id = choose_eod(reference, options.no_eod, options.eod_token)
    encoder = Encoder(choose_engine(reference, engine), eod_id)
    for line in encoder.describe():
        executor.report.say(line)
    tokenizing = Tokenizing(
        key=options.key,
        encode=lambda texts: encoder.encode(texts.texts, texts.counts),
        dtype=dtype_for(reference.vocab_size),
        skip_bad=options.on_error == "skip",
    )

    def sort_keys(file: int, records: NDArray[np.int64], _: Sequence[int]) -> NDArray[np.uint64]:
        return record_keys(options.seed, file, records)

    recorded = asdict(options)
    if not options.shuffle:
        recorded["seed"] = None
    return Preparation(
        tokenizing=tokenizing,
        reference=reference,
        eod_id=eod_id,
        command="prepare",
        options=recorded,
        sort_keys=sort_keys if options.shuffle else None,
        count=options.count,
    )
