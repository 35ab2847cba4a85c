"""Datasets with any loss mask, and reading marks and pieces as docs/formats.md describes them."""

import json
import random
import struct
from pathlib import Path

import numpy as np
from support.commands import manifest_of

from feedline.arrays import Ragged
from feedline.cli import jobs
from feedline.corpus.blocks import open_corpus
from feedline.preparing.pack_options import PackOptions
from feedline.preparing.prepare import Preparation, prepare
from feedline.preparing.tokenize import Tokenizing
from feedline.tokenizing.encoder import Encoded


def random_chats(count, longest, seed=0):
    """Each is (ids, loss): a question, then an answer. No id occurs twice."""
    draw = random.Random(seed)
    chats = []
    next_id = 1000
    for _ in range(count):
        length = draw.randint(2, longest)
        question = draw.randint(1, length - 1)
        loss = (
            [0] * question + [1] + [int(draw.random() < 0.8) for _ in range(question + 1, length)]
        )
        chats.append((list(range(next_id, next_id + length)), loss))
        next_id += length
    return chats


def write_masked(prefix, chats, pack=None, too_long=None, **keys):
    """Through `prepare`, from PREFIX.jsonl, with an encoder that needs no tokenizer."""
    prefix = str(Path(prefix).absolute())
    lines = [json.dumps({"text": json.dumps(chat)}) + "\n" for chat in chats]
    Path(f"{prefix}.jsonl").write_text("".join(lines))
    how = Tokenizing("text", _encode, np.dtype("uint16"), masked=True)
    plan = Preparation(how, reference=None, eod_id=None, command="prepare", **keys)
    with jobs.executor_of(workers=1) as executor:
        corpus = open_corpus(jobs.inputs_of(executor, [f"{prefix}.jsonl"]), 1 << 20, "text")
        prepare(executor, corpus, prefix, plan.packed(PackOptions.of(pack, too_long)))
    return prefix


def _encode(texts):
    chats = [json.loads(text) for text in texts.texts]
    kept = [(ids, loss) for ids, loss in chats if any(loss)]
    return Encoded(
        sequences=Ragged.of([ids for ids, _ in kept]),
        counts=np.array([any(loss) for _, loss in chats], np.int64),
        loss=np.array([bit for _, loss in kept for bit in loss], bool),
        dropped={"no_loss": [n for n, (_, loss) in enumerate(chats) if not any(loss)]},
    )


def tokens_in(prefix):
    return np.fromfile(f"{prefix}.bin", manifest_of(prefix)["dtype"]).tolist()


def marks_in(prefix):
    """Two lists with an entry for each token: whether it has loss, and starts a piece."""
    stored = np.frombuffer(Path(f"{prefix}.meta/marks.bin").read_bytes()[24:], np.uint8)
    bits = np.unpackbits(stored, bitorder="little")[: 2 * manifest_of(prefix)["tokens"]]
    return bits[0::2].tolist(), bits[1::2].tolist()


def pieces_in(prefix):
    """(row, offset, length, document, offset in that) of each piece."""
    return list(struct.iter_unpack("<QIIQQ", Path(f"{prefix}.meta/pieces.bin").read_bytes()[16:]))


def unpacked(prefix):
    """(ids, loss) of each true document. The rows must be laid out as promised."""
    row_length = manifest_of(prefix)["packing"]["row_length"]
    tokens = tokens_in(prefix)
    loss, starts = marks_in(prefix)
    documents = [([], []) for _ in range(manifest_of(prefix)["documents"])]
    covered = [0] * len(tokens)
    wanted_starts = [0] * (len(tokens) + 1)
    for row, offset, length, document, inside in sorted(pieces_in(prefix), key=lambda p: p[3:]):
        place = slice(row * row_length + offset, row * row_length + offset + length)
        assert offset + length <= row_length
        assert inside == len(documents[document][0])
        assert not any(covered[place])
        covered[place] = [1] * length
        wanted_starts[place.start] = wanted_starts[place.stop] = 1
        documents[document][0].extend(tokens[place])
        documents[document][1].extend(loss[place])
    assert starts == wanted_starts[:-1]
    assert all(is_covered or not bit for is_covered, bit in zip(covered, loss, strict=True))
    return documents
