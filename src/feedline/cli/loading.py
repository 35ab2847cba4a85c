"""`feedline plan` and `feedline trace`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feedline.cli.terminal import print_line
from feedline.errors import FeedlineError, printable
from feedline.reporting import Reporter

if TYPE_CHECKING:
    from feedline.tracing.plan import RunPlan

_SHOWN_DOCUMENTS = 8

Source = Annotated[
    str, typer.Argument(metavar="RECIPE_OR_RUN", help="A TOML recipe, or a run's output_dir.")
]
State = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A saved state_dict() as JSON, to follow changes mid-run."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class _Remarks(Reporter):
    """Remarks go to stderr, so that stdout holds the result alone."""

    def say(self, text: str) -> None:
        print_line(text, file=sys.stderr)


def plan(
    source: Source,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="By default the recipe's, or as many as the data would fill."
        ),
    ] = None,
    state: State = None,
    as_json: Json = False,
    plot: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Draw shares and epochs into a .png, .svg or .pdf."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe."),
    ] = None,
) -> None:
    """Show what a run will draw from each source: its size, share, tokens and epochs.

    \b
    Examples:
      feedline plan recipe.toml --steps 100000 --plot plan.png
      feedline plan runs/t5 --steps 120000 --set data.sources.code.weight=0.5
    """
    import msgspec

    from feedline.cli.plot import save_plot
    from feedline.tracing.opening import open_for_tracing
    from feedline.tracing.plan import Forecast

    forecast = Forecast(open_for_tracing(source, state, _Remarks(), settings or ()), steps)
    if plot is not None:
        save_plot(forecast.curves(), plot)
    summary = forecast.summary()
    if as_json:
        print_line(json.dumps(msgspec.to_builtins(summary)))
    else:
        _print_plan(summary)


def _print_plan(summary: "RunPlan") -> None:
    sizes = [f"{entry.batch_size:,} samples from step {entry.step:,}" for entry in summary.ramp]
    if sizes:
        print_line(f"{summary.steps:,} steps: {', '.join(sizes)}")
    else:
        print_line(f"{summary.steps:,} steps of {summary.batch_size:,} samples")
    print_line()
    table: list[tuple[str, ...]] = [
        ("source", "size (samples)", "share", "samples drawn", "tokens drawn", "epochs")
    ]
    for source in summary.sources:
        table.append(
            (
                printable(source.name),  # its width is that of what is shown
                f"{source.size:,}",
                f"{source.share:.2%}",
                f"{source.samples:,}",
                "-" if source.tokens is None else f"{source.tokens:,}",
                f"{source.epochs:,.2f}",
            )
        )
    counts = [source.loss_tokens for source in summary.sources]
    if any(count is not None for count in counts):
        column = ["tokens with loss", *("-" if n is None else f"{n:,}" for n in counts)]
        table = [(*row[:-1], cell, row[-1]) for row, cell in zip(table, column, strict=True)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *numbers in table:
        print_line("  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]))
    for warning in summary.warnings:
        print_line(f"Warning: {warning}")


def trace(
    source: Source,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The step to show, from 0 as in metrics.jsonl."),
    ] = None,
    file: Annotated[
        str | None, typer.Option(metavar="PATH", help="An input file, or the end of its path.")
    ] = None,
    line: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Its line or row; they count from 1.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Search only the first N steps for that line."),
    ] = None,
    state: State = None,
    as_json: Json = False,
) -> None:
    """Show the documents, files and lines in a step's batch, or the steps that held a line.

    This covers runs fed by feedline only: Megatron's own loader puts the same data in another
    order. If the mix changed during the run, give the run's folder or --state.

    \b
    Examples:
      feedline trace runs/t5 --step 48112
      feedline trace recipe.toml --state state.json --file part-07.jsonl --line 31
    """
    from feedline.tracing.opening import open_for_tracing
    from feedline.tracing.trace import VERSION, steps_with, trace_step

    remarks = _Remarks()
    if step is not None and file is None and line is None and steps is None:
        result = trace_step(open_for_tracing(source, state, remarks), step, remarks)
        if as_json:
            print_line(json.dumps(result))
        else:
            _print_step(result)
    elif step is None and file is not None and line is not None:
        found = steps_with(open_for_tracing(source, state, remarks), file, line, steps, remarks)
        if as_json:
            print_line(json.dumps({"version": VERSION, "file": file, "line": line, "steps": found}))
        elif found:
            print_line(f"{file}, line {line:,}: in steps {' '.join(map(str, found))}")
        else:
            print_line(f"{file}, line {line:,}: in no step")
    else:
        raise FeedlineError("Give either --step N, or --file PATH and --line N.")


def _print_step(result: dict[str, Any]) -> None:
    print_line(f"Step {result['step']:,}")
    for number, row in enumerate(result["rows"]):
        print_line(f"row {number}: {row['source']}, epoch {row['epoch']}, sample {row['sample']}")
        for entry in row["documents"][:_SHOWN_DOCUMENTS]:
            origin = f"{entry['file']}, line {entry['line']}" if entry["file"] else "no origin"
            print_line(f"  {origin} (document {entry['document']} of {entry['dataset']})")
        if (more := len(row["documents"]) - _SHOWN_DOCUMENTS) > 0:
            print_line(f"  and {more:,} more; --json lists all")
        if row["text"]:
            print_line(f"  | {row['text']}")


def register(app: typer.Typer) -> None:
    app.command()(plan)
    app.command()(trace)
