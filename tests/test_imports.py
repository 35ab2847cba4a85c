"""No module imports itself by way of others. import-linter sees only circles between packages."""

import ast
import graphlib
from pathlib import Path

import feedline


def imported_modules(path, modules):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_there_is_no_circle_of_imports():
    package = Path(feedline.__file__).parent
    modules = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        modules[".".join(parts).removesuffix(".__init__")] = path
    imports = {name: set(imported_modules(path, modules)) for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises at a circle
    assert order.index("feedline.storage.s3_store") < order.index("feedline.storage")
