"""What the demo works on: this Python's own text, and a recipe."""

import ast
import contextlib
import json
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from feedline import storage
from feedline.errors import FeedlineError

STEPS = 150

RECIPE = f"""\
[data]
objective = "span_corruption"
seq_length = 48
batch_size = 16
seed = 1234
split = "95,5"

[data.sources.prose]
path = "data/prose"
weight = 0.7

[data.sources.code]
path = "data/code"
weight = 0.3

[model]
d_model = 64
heads = 4
encoder = {{ layers = 2, positions = "relative" }}
decoder = {{ layers = 2, positions = "relative" }}

[parallel]
pipeline = 4
split_rank = 2
microbatches = 4

[train]
steps = {STEPS}
lr = 0.01
warmup_steps = 10
decay = "inverse_sqrt"
eval_every = 25
eval_steps = 2
output_dir = "run"
"""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SHORTEST_DOCSTRING = 80


def write_sources(prose_path: Path, code_path: Path) -> None:
    """Help topics and docstrings are the prose; top-level functions and classes are the code."""
    prose = list(_help_topics())
    code = []
    library = Path(sysconfig.get_path("stdlib"))
    for name, source, module in _modules(library):
        lines = source.split("\n")
        definitions = [node for node in module.body if isinstance(node, _DEFINITIONS)]
        members = [n for node in definitions for n in node.body if isinstance(n, _DEFINITIONS)]
        docstrings = [ast.get_docstring(module), *map(ast.get_docstring, definitions + members)]
        prose += [(name, text) for text in docstrings if text and len(text) >= _SHORTEST_DOCSTRING]
        code += [(name, "\n".join(lines[n.lineno - 1 : n.end_lineno])) for n in definitions]
    if not code:
        raise FeedlineError(
            f"The demo reads Python's own source files, and {library} has none. "
            "Run it with a full installation of Python."
        )
    _write_records(prose_path, prose)
    _write_records(code_path, code)


def _help_topics() -> Iterator[tuple[str, str]]:
    with contextlib.suppress(ImportError):  # some distributions package them separately
        from pydoc_data.topics import topics

        yield from sorted(topics.items())


def _modules(library: Path) -> Iterator[tuple[str, str, ast.Module]]:
    for path in sorted(library.glob("*.py")):
        try:
            source = path.read_text(encoding="utf-8")
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(source)
        except (OSError, SyntaxError, ValueError):
            continue
        yield path.name, source, module


def _write_records(path: Path, texts: Iterable[tuple[str, str]]) -> None:
    lines = (json.dumps({"from": name, "text": text}) + "\n" for name, text in texts)
    storage.write_bytes(str(path), "".join(lines).encode())
