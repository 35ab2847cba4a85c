"""Paths and glob patterns as text. Nothing here looks at a file."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Sequence

from feedline.errors import FeedlineError

PathLike = str | os.PathLike[str]

S3_SCHEME = "s3://"
WILDCARD = re.compile(r"[*?\[]")


def as_path(path: PathLike) -> str:
    """A path that a user gave, checked and as a string."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise FeedlineError(f"{path!r} is not a path.")
    if re.match(r"\w+:/+[^/]*:.*@", text):  # the message must not repeat it
        raise FeedlineError(
            "A path holds credentials (KEY:SECRET@). Take them out, and set AWS_PROFILE, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    scheme = re.match(r"[a-zA-Z][\w+]*://|s3:/", text)
    if scheme and scheme[0] != S3_SCHEME:
        raise FeedlineError(f'A path is local or begins with "s3://", not with "{scheme[0]}".')
    return os.path.expanduser(text)


def is_bucket(path: str) -> bool:
    return path.startswith(S3_SCHEME) and path.rstrip("/").count("/") < 3


def is_pattern(path: str) -> bool:
    return bool(WILDCARD.search(path))


def join(folder: str, *names: str) -> str:
    return os.path.join(folder, *names)


def parent(path: str) -> str:
    return os.path.dirname(path.rstrip("/")) or "."


def resolve(path: str, base: str | None) -> str:
    """Where `path` is, if relative paths start at the folder `base`."""
    path = os.path.expanduser(path)
    if base is None or _is_absolute(path):
        return path
    scheme, separator, folder = base.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(folder, path))


def split_pattern(pattern: str, base: str | None) -> tuple[str, list[str]]:
    """The folder where matching starts, and a pattern for each level below it.

    Only `pattern` has wildcards. A `[` or `*` in `base`, or in the home folder, stands for itself.
    """
    if base is not None and not _is_absolute(pattern):
        pattern = posixpath.normpath(pattern)
    literal_start = WILDCARD.split(pattern)[0]
    folder = literal_start[: literal_start.rfind("/") + 1]
    return resolve(folder, base), pattern[len(folder) :].split("/")


def name_matches(name: str, pattern: str) -> bool:
    """As in a shell, a wildcard does not match the dot that begins a hidden name."""
    is_hidden = name.startswith(".") and not pattern.startswith(".")
    return not is_hidden and fnmatch.fnmatchcase(name, pattern)


def path_matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether a file's path matches, level by level. `**` stands for any number of levels."""
    if not names or not patterns:
        return not names and not patterns
    if not name_matches(names[0], patterns[0]):
        return patterns[0] == "**" and path_matches(names, patterns[1:])
    if patterns[0] == "**" and (
        path_matches(names[1:], patterns) or path_matches(names, patterns[1:])
    ):
        return True
    return path_matches(names[1:], patterns[1:])


def _is_absolute(path: str) -> bool:
    return "://" in path or os.path.isabs(path)
