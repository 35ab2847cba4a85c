"""Packing: placing documents, `prepare --pack`, and Loader on packed, masked data.

Usage: python benchmarks/packing.py [placing] [preparing] [loading] [traffic] [big]

Without names it runs all but `big`, which has 10 GB of input and needs 20 GB of disk. LightBinPack
needs `make bench-env`, and `traffic` a MinIO server, as in s3.py.
"""

import importlib.util
import os
import shutil
import statistics
import sys
import time
from itertools import pairwise

import numpy as np
from harness import FEEDLINE, PEERS, WORK, corpus, measure, race, table, tokenizer_file

# isort: split
from loading import BATCH, LENGTH, rate
from support import s3_server
from support.marked import write_masked
from support.proxy import Proxy

import feedline
from feedline.arrays import offsets_of
from feedline.jobs.workers import reuse_freed_memory
from feedline.order.best_fit import group_starts, place_documents

OUT = WORK / "packing"
DOCUMENTS = 10_000_000


def placing():
    """Lengths are log-normal with a median of 400 tokens, and cut at a row."""
    reuse_freed_memory()  # as every job does
    draw = np.random.default_rng(0)
    lengths = np.clip(draw.lognormal(6, 1, DOCUMENTS).astype(np.int64), 1, LENGTH)

    def ours():
        offsets = offsets_of(lengths)
        cuts = [*offsets.searchsorted(group_starts(int(offsets[-1]), LENGTH)), DOCUMENTS]
        return sum(place_documents(lengths[a:b], LENGTH).rows for a, b in pairwise(cuts))

    ways = {"feedline, group by group": ours}
    sys.path.append(str(PEERS))
    if importlib.util.find_spec("lightbinpack"):
        import lightbinpack

        as_list = lengths.tolist()  # its input, which is not timed
        ways["LightBinPack obfd, all at once"] = lambda: len(lightbinpack.obfd(as_list, LENGTH))
    else:
        print("LightBinPack is not installed, and is left out.")
    results = []
    for name, place in ways.items():
        start = time.process_time()
        rows = place()
        seconds = time.process_time() - start
        results.append((name, seconds, f"{lengths.sum() / (rows * LENGTH):.3%}"))
    first = results[0][1]
    rows = [(name, seconds, seconds / first, fill) for name, seconds, fill in results]
    table((f"Placing {DOCUMENTS:,} documents", "CPU seconds", "Time / first", "Fill"), rows)


def prepare(*words):
    return [
        *FEEDLINE,
        "prepare",
        "-o",
        OUT / "data",
        "--tokenizer",
        tokenizer_file("GPT-2"),
        *words,
    ]


def preparing():
    path = corpus("docs-1g")
    commands = {"prepare": prepare(path), "prepare --pack": prepare(path, "--pack", LENGTH)}
    table(("GPT-2, docs-1g", "Seconds", "Time / first", "Peak MB"), race(commands, OUT, rounds=3))


def big():
    path = corpus("docs-1g")
    commands = {f"{n} x docs-1g": prepare(*[path] * n, "--pack", LENGTH) for n in (1, 10)}
    table(("prepare --pack", "Seconds", "Time / first", "Peak MB"), race(commands, OUT, rounds=1))


def datasets(copies):
    """The same tokens, plain and packed: 1.4M in a copy, some 700 in a document, half with loss."""
    folder = OUT / f"datasets-{copies}"
    if not folder.exists():
        folder.mkdir(parents=True)
        draw = np.random.default_rng(0)
        lengths = np.clip(draw.lognormal(6.2, 1, 2000).astype(np.int64), 2, LENGTH).tolist()
        chats = [
            (draw.integers(50_000, size=n).tolist(), [0] * (n // 2) + [1] * (n - n // 2))
            for n in lengths
        ]
        masked = write_masked(OUT / "masked", chats)
        with feedline.TokenWriter(folder / "plain", "uint16") as writer:
            for ids in [np.array(ids, np.uint16) for ids, _ in chats] * copies:
                writer.add_document(ids)
        measure([*FEEDLINE, "merge", *[masked] * copies, "-o", folder / "packed", "--pack", LENGTH])
    return folder


def recipe(prefix, **keys):
    return {"data": {"seq_length": LENGTH, "batch_size": BATCH, "blend": [str(prefix)], **keys}}


def loading():
    folder = datasets(copies=250)  # as many tokens as loading.py reads from
    bounds = {"eod_mask_loss": True, "reset_position_ids": True, "cu_seqlens": True}
    recipes = {
        "plain": recipe(folder / "plain"),
        "packed and masked": recipe(folder / "packed"),
        'plain, documents = "index"': recipe(folder / "plain", documents="index", **bounds),
    }
    files = [path for path in folder.rglob("*") if path.is_file()]
    rounds = [[rate(feedline.Loader(r), files) for r in recipes.values()] for _ in range(3)]
    rates = list(map(statistics.median, zip(*rounds, strict=True)))
    rows = [(name, found, found / rates[0]) for name, found in zip(recipes, rates, strict=True)]
    table(("Loader", "M tokens/s", "Rate / first"), rows)


def traffic():
    """Two epochs in block order, with all that opening reads."""
    folder = datasets(copies=20)
    with s3_server.serving(OUT) as server, Proxy(server.endpoint) as proxy:
        s3_server.isolate(os.environ, proxy.endpoint)
        bucket = server.new_bucket()
        bucket.upload(folder)
        source = {"path": f"{bucket.url}/packed", "max_epochs": 2}
        data = {"seq_length": LENGTH, "batch_size": BATCH, "shuffle": "block", "lanes": 32}
        with feedline.Loader({"data": data | {"sources": {"chats": source}}}) as loader:
            samples = sum(len(batch["tokens"]) for batch in loader)
        fetched = sum(request.reply_bytes for request in proxy.requests)
        row = ("packed and masked", f"{fetched / (samples * LENGTH * 2):.3f}", len(proxy.requests))
    table(("From S3, uint16", "Bytes fetched / used", "Requests"), [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (placing, preparing, loading, traffic, big)}
    shutil.rmtree(OUT, ignore_errors=True)
    for name in sys.argv[1:] or list(parts)[:-1]:
        parts[name]()
    shutil.rmtree(OUT, ignore_errors=True)
