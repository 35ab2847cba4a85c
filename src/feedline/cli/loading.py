"""`feedline plan` and `feedline trace`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feedline.errors import FeedlineError, printable

if TYPE_CHECKING:
    from feedline.tracing.plan import Forecast, RunPlan

_SHOWN_DOCUMENTS = 8

Source = Annotated[
    str, typer.Argument(metavar="RECIPE_OR_RUN", help="A TOML recipe, or a run's output_dir.")
]
State = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A saved state_dict() as JSON, to follow changes mid-run."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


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
) -> None:
    """Show what a run will draw from each source: its size, share, tokens and epochs.

    \b
    Example:
      feedline plan recipe.toml --steps 100000 --plot plan.png
    """
    import msgspec

    from feedline.cli.plot import save_plot

    forecast = _forecast(source, steps, state)
    if plot is not None:
        save_plot(forecast.curves(), plot)
    summary = forecast.summary()
    if as_json:
        print(json.dumps(msgspec.to_builtins(summary)))
    else:
        _print_plan(summary)


def _forecast(source: str, steps: int | None, state: str | None) -> "Forecast":
    from feedline.tracing.opening import open_for_looking
    from feedline.tracing.plan import Forecast

    if _is_rl(source):
        from feedline.tracing.rl_trace import open_mixer

        mixer, usual_steps = open_mixer(source, state)
        return Forecast(mixer._mix, steps or usual_steps, None)
    opened = open_for_looking(source, state, _note)
    return Forecast(opened.mix, steps or opened.usual_steps(), opened.data.sample_tokens)


def _print_plan(summary: "RunPlan") -> None:
    print(f"{summary.steps:,} steps of {summary.batch_size:,} samples\n")
    lines = [("source", "size (samples)", "share", "samples drawn", "tokens drawn", "epochs")]
    for source in summary.sources:
        size, samples = f"{source.size:,}", f"{source.samples:,}"
        tokens = "-" if source.tokens is None else f"{source.tokens:,}"
        share, epochs = f"{source.share:.2%}", f"{source.epochs:,.2f}"
        lines.append((printable(source.name), size, share, samples, tokens, epochs))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *numbers in lines:
        print(name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), sep="  ")
    for warning in summary.warnings:
        print(f"Warning: {printable(warning)}")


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
    if step is not None and (file, line, steps) == (None, None, None):
        result = _trace_step(source, step, state)
        print(json.dumps(result) if as_json else _trace_text(result))
    elif step is None and file is not None and line is not None:
        found = _steps_with(source, file, line, steps, state)
        if as_json:
            print(json.dumps({"version": 1, "file": file, "line": line, "steps": found}))
        else:
            where = f"{printable(file)}, line {line:,}"
            print(f"{where}: in {'steps' if found else 'no step'}", *found)
    else:
        raise FeedlineError("Give either --step N, or --file PATH and --line N.")


def _trace_step(source: str, step: int, state: str | None) -> dict[str, Any]:
    from feedline.tracing.opening import open_for_looking
    from feedline.tracing.trace import trace_step

    if _is_rl(source):
        from feedline.tracing import rl_trace

        return rl_trace.trace_step(source, step, state)
    return trace_step(open_for_looking(source, state, _note), step, _note)


def _steps_with(
    source: str, file: str, line: int, steps: int | None, state: str | None
) -> list[int]:
    from feedline.tracing.opening import open_for_looking
    from feedline.tracing.trace import steps_with

    if _is_rl(source):
        from feedline.tracing import rl_trace

        found = rl_trace.steps_with(source, file, line, state)
        return [step for step in found if steps is None or step < steps]
    return steps_with(open_for_looking(source, state, _note), file, line, steps, _note)


def _trace_text(result: dict[str, Any]) -> str:
    lines = [f"Step {result['step']:,}"]
    for number, row in enumerate(result["rows"]):
        lines.append(f"row {number}: {row['source']}, epoch {row['epoch']}, sample {row['sample']}")
        for entry in row["documents"][:_SHOWN_DOCUMENTS]:
            origin = f"{entry['file']}, line {entry['line']}" if entry["file"] else "no origin"
            lines.append(f"  {origin} (document {entry['document']} of {entry['dataset']})")
        if (more := len(row["documents"]) - _SHOWN_DOCUMENTS) > 0:
            lines.append(f"  and {more:,} more; --json lists all")
        if row["text"]:
            lines.append(f"  | {row['text']}")
    return "\n".join(map(printable, lines))


def _is_rl(source: str) -> bool:
    from feedline import storage
    from feedline.runs.files import open_recipe, read_run

    if run := read_run(storage.as_path(source)):
        return run.kind == "rl"
    tables = open_recipe(source).tables
    return "rl" in tables and "data" not in tables


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def register(app: typer.Typer) -> None:
    app.command()(plan)
    app.command()(trace)
