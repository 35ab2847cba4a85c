"""`feedline plot`: a panel for each kind of number in a run's metrics.jsonl."""

import io
import math
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from feedline.cli.terminal import print_line
from feedline.errors import FeedlineError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curves = dict[str, list[tuple[int, float]]]  # (step, value) by name

_FORMATS = ("png", "svg", "pdf")
_FIRST_PANELS = ("loss", "valid_loss", "reward", "valid_reward", "prompts", "epochs")
_MAX_PANELS = 36
_MAX_LEGEND = 12
_MAX_POINTS = 2000


def plot(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's folder, or its metrics.jsonl.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")
    ],
) -> None:
    """Draw the curves of a training or RL run, finished or not.

    \b
    Example:
      feedline plot runs/t5 -o curves.png
    """
    plot_run(run, output)
    print_line(f"Wrote {output}")


def plot_run(run: str, output: str) -> None:
    from feedline import storage
    from feedline.runs.files import METRICS_FILE
    from feedline.runs.metrics import read_metrics

    run = storage.as_path(run)
    path = run if run.endswith(".jsonl") else storage.join(run, METRICS_FILE)
    if not storage.exists(path):
        raise FeedlineError(f"There is no {path}. Give the output_dir of a run that has started.")
    panels = group_curves(read_metrics(path))
    if not panels:
        raise FeedlineError(f"{path} holds no numbers yet. Let the run take a step.")
    save_plot(panels, output)


def save_plot(panels: dict[str, Curves], output: str) -> None:
    from feedline import storage

    kind = os.path.splitext(output)[1].removeprefix(".").lower()
    if kind not in _FORMATS:
        raise FeedlineError(f"{output}: end the name with .png, .svg or .pdf.")
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(panels).savefig(picture, format=kind, dpi=120)
    storage.write_bytes(storage.as_path(output), picture.getvalue())


def group_curves(lines: Iterable[dict[str, Any]]) -> dict[str, Curves]:
    """Keys `panel/name` share a panel, with the key `panel` itself as the name ""."""
    panels: dict[str, Curves] = {}
    for line in lines:
        for key, value in line.items():
            if key != "step" and type(value) in (int, float) and abs(value) < 1e300:
                panel, _, name = key.partition("/")
                panels.setdefault(panel, {}).setdefault(name, []).append((line["step"], value))
    first = [panel for panel in _FIRST_PANELS if panel in panels]
    return {panel: panels[panel] for panel in [*first, *panels]}


def draw(panels: dict[str, Curves]) -> "Figure":
    from matplotlib.figure import Figure

    shown = list(panels)[:_MAX_PANELS]
    columns = min(3, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(4.6 * columns, 3.2 * rows), layout="constrained")
    names = dict.fromkeys(name for title in shown for name in panels[title])
    colours = {name: f"C{number}" for number, name in enumerate(names)}
    for number, title in enumerate(shown, 1):
        _draw_panel(figure.add_subplot(rows, columns, number), title, panels[title], colours)
    if len(shown) < len(panels):
        figure.suptitle(f"The first {len(shown)} of {len(panels)} panels")
    return figure


def _draw_panel(axes: "Axes", title: str, curves: Curves, colours: dict[str, str]) -> None:
    for name, points in curves.items():
        steps, values = _thinned(points).T
        marker = "." if len(steps) <= 30 else None
        axes.plot(steps, values, color=colours[name], linewidth=1.2, marker=marker)
    axes.set_title(_label(title), parse_math=False)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    if any(curves):
        names = list(curves)[:_MAX_LEGEND]
        more = f"{len(names)} of {len(curves)}" if len(names) < len(curves) else None
        # Texts are set afterwards: matplotlib would hide a label that starts with "_".
        legend = axes.legend(axes.lines[: len(names)], ["-"] * len(names), fontsize=8, title=more)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=_label(name or "all"), parse_math=False)


def _thinned(points: list[tuple[int, float]]) -> Any:
    """An array [points, 2]. A long curve keeps each part's extremes, so a spike still shows."""
    import numpy as np

    array = np.array(points, np.float64)
    if len(array) <= _MAX_POINTS:
        return array
    kept = []
    for part in np.array_split(array, _MAX_POINTS // 2):
        extremes = sorted((part[:, 1].argmin(), part[:, 1].argmax()))
        kept.append(part[extremes])
    return np.concatenate(kept)


def _label(name: str) -> str:
    text = printable(name)
    return text if len(text) <= 40 else text[:39] + "…"


def register(app: typer.Typer) -> None:
    app.command()(plot)
