"""What the commands print goes through here, so that users' text cannot steer the terminal.

File names, source names and records may hold escape sequences and line breaks. They are escaped
here, once, and so the code that builds a message need not think of it.
"""

import sys
import warnings
from typing import Any, TextIO

from feedline.errors import FeedlineWarning, printable

_USUAL_FORMAT = warnings.formatwarning


def print_line(text: str = "", *, file: TextIO | None = None, flush: bool = False) -> None:
    """Print exactly one line. Control characters in it, line breaks too, are shown escaped."""
    print(printable(text), file=file, flush=flush)


def print_error(message: str) -> None:
    """Later lines are indented, so a line break in a file's name cannot pass for other output."""
    first, *others = message.split("\n")
    print_line(f"feedline: {first}", file=sys.stderr)
    for line in others:
        print_line(f"  {line}", file=sys.stderr)


def show_warnings_plainly() -> None:
    """Show feedline's warnings without the file and line of code that Python adds."""
    warnings.formatwarning = _format_warning


def _format_warning(message: Any, category: type[Warning], *place: Any, **more: Any) -> str:
    if issubclass(category, FeedlineWarning):
        return f"Warning: {message}\n"  # `warn` has escaped it
    return _USUAL_FORMAT(message, category, *place, **more)
