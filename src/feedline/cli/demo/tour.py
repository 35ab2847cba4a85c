"""The demo's steps. Each command is the real one, in a process of its own."""

import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import typer

from feedline import storage
from feedline.cli.demo import material
from feedline.cli.demo.tokenizer import VOCAB_SIZE, train_tokenizer
from feedline.cli.terminal import print_line
from feedline.errors import FeedlineError, require_extra
from feedline.loading.loader import Loader
from feedline.loading.objectives.vocabulary import Vocabulary
from feedline.ranks import find_launch
from feedline.ranks.signals import on_sigterm
from feedline.runs.checkpoints import latest_checkpoint
from feedline.runs.files import METRICS_FILE
from feedline.runs.metrics import read_metrics
from feedline.tokenizing.files import JSON_NAME
from feedline.training.checkpoints import Checkpoint
from feedline.training.planning import model_inputs

_SOURCES = ("prose", "code")
_MARKER = ".feedline-demo"
_BAR_COLUMNS = 40
_TIMED_SECONDS = 0.3


def run_demo(name: str) -> None:
    started = time.monotonic()
    folder = _claim(name)
    _prepare(folder)
    _mix(folder / "recipe.toml")
    try:
        require_extra("train", "The rest of the demo, which trains a T5 on four pipeline stages,")
    except FeedlineError as missing:
        print_line()
        print_line(f"{missing} Then run the demo again.")
    else:
        _train(folder)
    print_line()
    print_line(f"The demo took {time.monotonic() - started:.0f} s. Its files are in {folder}.")


def _claim(name: str) -> Path:
    if find_launch():
        raise FeedlineError("The demo starts its own ranks. Run it without a launcher.")
    path = storage.as_path(name)
    storage.require_file_system(path, f"{name}: the demo needs a local folder.")
    # A path that begins with "-" would pass for a flag in the commands.
    folder = Path(path).absolute() if path.startswith("-") else Path(path)
    if folder.exists() and not (folder / _MARKER).exists() and any(folder.iterdir()):
        raise FeedlineError(f"{name} holds other files than a demo's. Name a new or empty folder.")
    storage.write_bytes(str(folder / _MARKER), b"")
    return folder


def _prepare(folder: Path) -> None:
    """What an earlier demo made is kept: its run, or the user's changes, may rest on it."""
    raw = [folder / "raw" / f"{name}.jsonl" for name in _SOURCES]
    tokenizer = folder / "tokenizer"
    _heading("Two sources from this Python's own text, and a tokenizer")
    if not all(path.exists() for path in raw):
        material.write_sources(*raw)
    for path in raw:
        records = path.read_bytes().count(b"\n")
        print_line(f"{path}: {records:,} records, {path.stat().st_size / 1e6:.1f} MB")
    if not (tokenizer / JSON_NAME).exists():
        train_tokenizer(tokenizer, raw)
    print_line(f"{tokenizer}: byte-level BPE with {VOCAB_SIZE:,} tokens")
    _heading("Shuffle and tokenize them into Megatron's format")
    for path in raw:
        prefix = folder / "data" / path.stem
        _run("prepare", path, "-o", prefix, "--tokenizer", tokenizer, "--shuffle")


def _mix(recipe: Path) -> None:
    _heading("Mix them")
    if not recipe.exists():
        storage.write_bytes(str(recipe), material.RECIPE.encode())
    _run("plan", recipe)
    print_line()
    print_line(f">>> loader = feedline.Loader({str(recipe)!r})")
    print_line(">>> batch = next(loader)")
    with Loader(recipe) as loader:
        batch = next(loader)
        vocabulary, _ = model_inputs(loader)
        _, first_row_of_each_source = np.unique(batch["source"], return_index=True)
        for row in first_row_of_each_source:
            print_line(f"row {row}: {loader.sources[batch['source'][row]]} #{batch['sample'][row]}")
            print_line(f"  input:  {_decoded(batch['encoder_tokens'][row], vocabulary)}")
            print_line(f"  target: {_decoded(batch['labels'][row], vocabulary)}")
        print_line(_speed(loader))
    _heading("Follow any step back to its lines, without reading the steps before it")
    _run("trace", recipe, "--step", 1_000_000, head=10)


def _decoded(ids: Any, vocabulary: Vocabulary) -> str:
    """Sentinels show as <0>, <1>, ..."""
    marks = {token: f"<{number}>" for number, token in enumerate(vocabulary.sentinels)}
    text = ""
    for is_sentinel, group in itertools.groupby(ids.tolist(), marks.__contains__):
        if is_sentinel:
            text += "".join(marks[token] for token in group)
        else:
            text += vocabulary.tokenizer.decode(group)
    return " ".join(text.split())


def _speed(loader: Loader) -> str:
    started = time.perf_counter()
    batches = 0
    tokens = 0
    for batch in loader:
        batches += 1
        tokens += batch["encoder_tokens"].size + batch["labels"].size
        if time.perf_counter() - started > _TIMED_SECONDS:
            break
    seconds = time.perf_counter() - started
    return f"The loader serves {batches / seconds:,.0f} batches/s, {tokens / seconds:,.0f} tokens/s"


def _train(folder: Path) -> None:
    run = folder / "run"
    settings = []
    if checkpoint := latest_checkpoint(str(run)):
        steps = Checkpoint(checkpoint).manifest.steps + material.STEPS
        settings = ["--set", f"train.steps={steps}"]
    _heading("Train a small T5 on four pipeline stages, on the CPU")
    _run("train", folder / "recipe.toml", *settings)
    _show_losses([line for line in read_metrics(str(run / METRICS_FILE)) if line.get("loss")])
    _heading("Draw the curves, and export the model for transformers")
    _run("plot", run, "-o", folder / "curves.png")
    _run("export", run, "-o", folder / "model")


def _show_losses(lines: list[dict[str, Any]]) -> None:
    """Up to ten steps, closer together at the start, where the loss moves most."""
    places = {round((len(lines) - 1) * (tenth / 9) ** 2) for tenth in range(10)}
    shown = [lines[place] for place in sorted(places)]
    highest = max(line["loss"] for line in shown)
    print_line()
    print_line(" step   loss")
    for line in shown:
        bar = "#" * round(_BAR_COLUMNS * line["loss"] / highest)
        print_line(f"{line['step']:5} {line['loss']:6.2f}  {bar}")


def _heading(text: str) -> None:
    print_line(flush=True)
    typer.secho(f"== {text}", bold=True)


def _run(*arguments: object, head: int | None = None) -> None:
    """Show a command and run it. `head` keeps only so many lines of its output."""
    words = [str(argument) for argument in arguments]
    pipe = f" | head -n {head}" if head else ""
    print_line(f"$ feedline {shlex.join(words)}{pipe}", flush=True)
    command = [sys.executable, "-P", "-m", "feedline", *words]
    # Each stage would need a GPU of its own, and most machines have fewer than four.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    stdout = subprocess.PIPE if head else None
    with (
        subprocess.Popen(command, stdout=stdout, env=environment) as process,
        on_sigterm(process.terminate),
    ):
        try:
            output = process.communicate()[0] or b""
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            process.wait()
            raise
    sys.stdout.buffer.writelines(output.splitlines(keepends=True)[:head])
    if status := process.returncode:  # the command has said why
        raise typer.Exit(status if status > 0 else 128 - status)
