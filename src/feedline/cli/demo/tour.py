"""The demo's steps. Each command is the real one, in a process of its own."""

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
from feedline.errors import FeedlineError, printable, require_extra
from feedline.loading.loader import Loader
from feedline.loading.vocabulary import Vocabulary
from feedline.ranks import find_launch
from feedline.runs.files import METRICS_FILE
from feedline.training.checkpoints import Checkpoint, complete_checkpoints
from feedline.training.job import model_inputs
from feedline.training.metrics import read_metrics
from feedline.training.processes import on_sigterm

_SOURCES = ("prose", "code")
_MARKER = ".feedline-demo"
_BAR_COLUMNS = 40
_TIMED_SECONDS = 0.3


def run_demo(name: str) -> None:
    started, folder = time.monotonic(), _claim(name)
    _prepare(folder)
    _mix(folder / "recipe.toml")
    try:
        require_extra("train", "The rest of the demo, which trains a T5 on four pipeline stages,")
    except FeedlineError as missing:
        print(f"\n{missing}\nThen run the demo again.")
    else:
        _train(folder)
    print(f"\nThe demo took {time.monotonic() - started:.0f} s. Its files are in {folder}.")


def _claim(name: str) -> Path:
    if find_launch():
        raise FeedlineError("The demo starts its own ranks. Run it without a launcher.")
    path = storage.as_path(name)
    storage.require_file_system(path, f"{name}: the demo needs a local folder.")
    folder = Path(path).absolute() if path.startswith("-") else Path(path)
    if folder.exists() and not (folder / _MARKER).exists() and any(folder.iterdir()):
        raise FeedlineError(f"{name} holds other files than a demo's. Name a new or empty folder.")
    storage.write_bytes(str(folder / _MARKER), b"")
    return folder


def _prepare(folder: Path) -> None:
    """What an earlier demo made is kept: its run, or the user's changes, may rest on it."""
    raw, tokenizer = [folder / "raw" / f"{name}.jsonl" for name in _SOURCES], folder / "tokenizer"
    _heading("Two sources from this Python's own text, and a tokenizer")
    if not all(path.exists() for path in raw):
        material.write_sources(*raw)
    for path in raw:
        records = path.read_bytes().count(b"\n")
        print(f"{path}: {records:,} records, {path.stat().st_size / 1e6:.1f} MB")
    if not (tokenizer / "tokenizer.json").exists():
        material.train_tokenizer(raw, tokenizer)
    print(f"{tokenizer}: byte-level BPE with {material.VOCAB_SIZE:,} tokens")
    _heading("Shuffle and tokenize them into Megatron's format")
    for path in raw:
        prefix = folder / "data" / path.stem
        _run("prepare", path, "-o", prefix, "--tokenizer", tokenizer, "--shuffle")


def _mix(recipe: Path) -> None:
    _heading("Mix them")
    if not recipe.exists():
        storage.write_bytes(str(recipe), material.RECIPE.encode())
    _run("plan", recipe)
    print(f"\n>>> loader = feedline.Loader({str(recipe)!r})\n>>> batch = next(loader)")
    with Loader(recipe) as loader:
        batch, vocabulary = next(loader), model_inputs(loader)[0]
        for row in np.unique(batch["source"], return_index=True)[1]:
            print(f"row {row}: {loader.sources[batch['source'][row]]} #{batch['sample'][row]}")
            print(f"  input:  {_decoded(batch['encoder_tokens'][row], vocabulary)}")
            print(f"  target: {_decoded(batch['labels'][row], vocabulary)}")
        print(_speed(loader))
    _heading("Follow any step back to its lines, without reading the steps before it")
    _run("trace", recipe, "--step", 1_000_000, head=10)


def _decoded(ids: Any, vocabulary: Vocabulary) -> str:
    """Sentinels show as <0>, <1>, ..."""
    marks = {token: f"<{number}>" for number, token in enumerate(vocabulary.sentinels)}
    text, run = "", list[int]()
    for token in ids.tolist():
        if token in marks:
            text, run = text + vocabulary.tokenizer.decode(run) + marks[token], []
        else:
            run.append(token)
    return printable(" ".join((text + vocabulary.tokenizer.decode(run)).split()))


def _speed(loader: Loader) -> str:
    started, batches, tokens = time.perf_counter(), 0, 0
    for batch in loader:
        batches, tokens = batches + 1, tokens + batch["encoder_tokens"].size + batch["labels"].size
        if time.perf_counter() - started > _TIMED_SECONDS:
            break
    seconds = time.perf_counter() - started
    return f"The loader serves {batches / seconds:,.0f} batches/s, {tokens / seconds:,.0f} tokens/s"


def _train(folder: Path) -> None:
    run, settings = folder / "run", []
    if checkpoints := complete_checkpoints(str(run)):
        steps = Checkpoint(checkpoints[-1]).manifest.steps + material.STEPS
        settings = ["--set", f"train.steps={steps}"]
    _heading("Train a small T5 on four pipeline stages")
    _run("train", folder / "recipe.toml", *settings)
    _show_losses([line for line in read_metrics(str(run / METRICS_FILE)) if line.get("loss")])
    _heading("Draw the curves, and export the model for transformers")
    _run("plot", run, "-o", folder / "curves.png")
    _run("export", run, "-o", folder / "model")


def _show_losses(lines: list[dict[str, Any]]) -> None:
    """Up to ten steps, closer together at the start, where the loss moves most."""
    shown = [lines[n] for n in sorted({round((len(lines) - 1) * (i / 9) ** 2) for i in range(10)})]
    highest = max(line["loss"] for line in shown)
    print("\n step   loss")
    for line in shown:
        bar = "#" * round(_BAR_COLUMNS * line["loss"] / highest)
        print(f"{line['step']:5} {line['loss']:6.2f}  {bar}")


def _heading(text: str) -> None:
    print(flush=True)
    typer.secho(f"== {text}", bold=True)


def _run(*arguments: object, head: int | None = None) -> None:
    """Show a command and run it. `head` keeps only so many lines of its output."""
    words = [str(argument) for argument in arguments]
    print(f"$ feedline {shlex.join(words)}" + (f" | head -n {head}" if head else ""), flush=True)
    command = [sys.executable, "-P", "-m", "feedline", *words]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE if head else None) as process,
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
