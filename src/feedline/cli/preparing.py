"""The batch commands: prepare, shuffle, merge and index."""

import contextlib
import os
import shutil
import sys
import tempfile
from enum import StrEnum
from typing import Annotated

import typer

from feedline.cli import jobs
from feedline.cli.terminal import print_line
from feedline.errors import FeedlineError
from feedline.reporting import Reporter


class OnError(StrEnum):
    fail = "fail"
    skip = "skip"


class EngineChoice(StrEnum):
    auto = "auto"
    reference = "reference"


class SpecialTokens(StrEnum):
    text = "text"
    parse = "parse"


Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders or globs.")]
Shuffle = Annotated[bool, typer.Option("--shuffle", help="Put the documents in a uniform order.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The seed of --shuffle.")]


def prepare(
    inputs: Inputs,
    output: jobs.Prefix,
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME_OR_PATH",
            help="A Hugging Face name, a folder, a tokenizer.json or a SentencePiece model.",
        ),
    ],
    key: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD",
            help="The field to read; a.b for a nested one.  [default: text; for chats, messages]",
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Read conversations; only the assistant's text has loss.")
    ] = False,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use this in place of the tokenizer's.")
    ] = None,
    chat_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A variable for the chat template. Repeatable."),
    ] = None,
    special_tokens: Annotated[
        SpecialTokens | None,
        typer.Option(help="What a control token spelled in a text becomes.  [default: text]"),
    ] = None,
    shuffle: Shuffle = False,
    seed: Seed = 0,
    count: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the first N documents.")
    ] = None,
    no_eod: Annotated[bool, typer.Option("--no-eod", help="Add no end token.")] = False,
    eod_token: Annotated[
        str | None, typer.Option(metavar="TEXT", help="End each document with this token.")
    ] = None,
    on_error: Annotated[
        OnError, typer.Option(help="Stop at a bad record, or drop and list it.")
    ] = OnError.fail,
    pack: jobs.Pack = None,
    too_long: jobs.TooLong = None,
    max_record_size: jobs.RecordSize = "256M",
    engine: Annotated[
        EngineChoice, typer.Option(help="Both give the same ids; the reference is slower.")
    ] = EngineChoice.auto,
    workers: jobs.Workers = None,
    memory: jobs.Memory = "4G",
    scratch: jobs.Scratch = None,
    overwrite: jobs.Overwrite = False,
) -> None:
    """Tokenize JSONL, Parquet or Arrow files into a Megatron dataset.

    \b
    Example:
      feedline prepare 'web/*.jsonl.zst' -o data/web --tokenizer openai-community/gpt2 --shuffle
    """
    with jobs.executor_of(workers, memory, scratch, overwrite) as executor:
        from feedline.corpus.blocks import open_corpus
        from feedline.preparing.pack_options import PackOptions
        from feedline.preparing.prepare import prepare as run
        from feedline.preparing.prepare_options import PrepareOptions, plan_preparation
        from feedline.tokens.writer import output_prefix

        prefix = output_prefix(output)
        if key is None:
            key = "messages" if chat else "text"
        packing = PackOptions.of(pack, too_long)
        options = PrepareOptions(
            key=key,
            shuffle=shuffle,
            seed=seed,
            count=count,
            no_eod=no_eod,
            eod_token=eod_token,
            on_error=on_error.value,
            max_record_bytes=jobs.record_bytes(max_record_size),
            chat=chat,
            chat_template=chat_template,
            chat_options=chat_option or (),
            special_tokens=special_tokens.value if special_tokens else None,
        )
        entries = jobs.inputs_of(executor, inputs, prefix)
        corpus = open_corpus(entries, options.max_record_bytes, None if chat else key)
        _note_idle_seed(executor.report, seed, shuffle)
        plan = plan_preparation(executor, tokenizer, engine, options)
        manifest = run(executor, corpus, prefix, plan.packed(packing))
        if count and manifest.documents + manifest.records.get("too_long", 0) < count:
            executor.report.say(f"The input has fewer documents than --count {count}.")
        jobs.show_dataset(executor, prefix, manifest)


def shuffle(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT...]", help="Files, folders or globs.  [default: stdin]"),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="[default: stdout]")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="[default: drawn, and shown]")
    ] = None,
    shards: Annotated[
        int | None,
        typer.Option(min=1, max=99_999, metavar="N", help="Cut the output into N equal files."),
    ] = None,
    header: Annotated[
        bool, typer.Option("--header", help="Keep the files' first line on top of each output.")
    ] = False,
    max_record_size: jobs.RecordSize = "256M",
    workers: jobs.Workers = None,
    memory: jobs.Memory = "4G",
    scratch: jobs.Scratch = None,
    overwrite: jobs.Overwrite = False,
) -> None:
    """Shuffle the lines of files of any size, compressed ones too.

    \b
    Example:
      feedline shuffle 'web/*.jsonl.gz' -o web.jsonl --seed 1 --shards 16
    """
    with contextlib.ExitStack() as stack:
        executor = stack.enter_context(jobs.executor_of(workers, memory, scratch, overwrite))
        from feedline import storage
        from feedline.preparing.shuffle import ShuffleOptions
        from feedline.preparing.shuffle import shuffle as run

        paths = list(inputs or ["-"])
        target = storage.as_path(output or "-")
        pipes = [path for path in (*paths, target) if _is_pipe(path)]
        if pipes and executor.group.size > 1:
            raise FeedlineError("Several ranks cannot share a pipe. Name the input and -o FILE.")
        if shards and target in pipes:
            raise FeedlineError("--shards needs -o FILE, after which the shards are named.")
        if pipes and target not in pipes:  # what has been read from a pipe cannot be read again
            storage.check_writable(storage.parent(target))
        folder = stack.enter_context(_temporary_folder(executor.resources.scratch)) if pipes else ""
        paths = [_saved(path, folder, n) if path in pipes else path for n, path in enumerate(paths)]
        stream = None
        if target in pipes:
            stream = sys.stdout.buffer if target == "-" else stack.enter_context(open(target, "wb"))
            target = os.path.join(folder, "output")
        elif not target.endswith("/"):
            target = storage.real_path(target)

        options = ShuffleOptions(seed, shards, header, jobs.record_bytes(max_record_size))
        entries = jobs.inputs_of(executor, paths, target, any_lines=True)
        done = run(executor, entries, target, options, stream)
        if stream:
            where = ""
        elif shards:
            where = f" into {shards} shards, from {done.outputs[0]} on"
        else:
            where = f" into {target}"
        if executor.is_rank_zero:
            print_line(
                f"Shuffled {done.lines:,} lines{where}; dropped {done.blank_lines:,} blank lines.",
                file=sys.stderr if stream else sys.stdout,
            )


def merge(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="PREFIX_OR_FOLDER...", help="Datasets, in the order wanted."),
    ],
    output: jobs.Prefix,
    shuffle: Shuffle = False,
    seed: Seed = 0,
    pack: jobs.Pack = None,
    too_long: jobs.TooLong = None,
    workers: jobs.Workers = None,
    memory: jobs.Memory = "4G",
    scratch: jobs.Scratch = None,
    overwrite: jobs.Overwrite = False,
) -> None:
    """Join datasets into one, end to end or shuffled, or pack them anew.

    \b
    Example:
      feedline merge data/web data/code -o data/all --shuffle
    """
    with jobs.executor_of(workers, memory, scratch, overwrite) as executor:
        from feedline.preparing.merge import merge as run
        from feedline.preparing.pack_options import PackOptions
        from feedline.tokens.writer import output_prefix

        prefix = output_prefix(output)
        jobs.check_same_inputs(executor, inputs)
        _note_idle_seed(executor.report, seed, shuffle)
        packing = PackOptions.of(pack, too_long)
        manifest = run(executor, inputs, prefix, seed if shuffle else None, packing)
        jobs.show_dataset(executor, prefix, manifest)


def index(inputs: Inputs, workers: jobs.Workers = None, scratch: jobs.Scratch = None) -> None:
    """Build the line indexes that give random access to JSONL files.

    \b
    Example:
      feedline index 'math/*.jsonl'
    """
    with jobs.executor_of(workers, scratch=scratch) as executor:
        from feedline.preparing.index import index as run

        entries = jobs.inputs_of(executor, inputs)
        for result in run(executor, entries):
            state = "written to" if result.built else "is up to date in"
            path = entries[result.file].path
            if executor.is_rank_zero:
                print_line(f"{path}: {result.records:,} records; index {state} {result.location}")


def _note_idle_seed(report: Reporter, seed: int, shuffle: bool) -> None:
    if seed and not shuffle:
        report.say("--seed has no effect without --shuffle: the documents keep their order.")


def _is_pipe(path: str) -> bool:
    special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return special or path in ("-", "/dev/stdin", "/dev/stdout")


def _temporary_folder(parent: str | None) -> "tempfile.TemporaryDirectory[str]":
    if parent:
        os.makedirs(parent, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="feedline-", dir=parent)


def _saved(pipe: str, folder: str, number: int) -> str:
    """A copy on disk, which workers can read by range."""
    path = os.path.join(folder, f"standard input {number + 1}" if number else "standard input")
    with open(0 if pipe == "-" else pipe, "rb") as source, open(path, "wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 20)
    return path


def register(app: typer.Typer) -> None:
    for command in (prepare, shuffle, merge, index):
        app.command()(command)
