"""The files that a `manifest_path` names, in NeMo's notations and in feedline's."""

import re
from collections.abc import Iterator, Sequence

from feedline import storage
from feedline.corpus.finding import find_source_files
from feedline.corpus.input_warnings import warn_of_splits
from feedline.errors import FeedlineError

ManifestPaths = storage.PathLike | Sequence["ManifestPaths"]

# NeMo takes other marks in place of braces, since shells and Hydra give braces a meaning.
_RANGE = r"(?:[{(\[<]|_OP_)(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})(?:[})\]>]|_CL_)"
_CHOICES = r"(?:\{|_OP_)(?P<choices>[^{}]*?,[^{}]*?)(?:\}|_CL_)"
_GROUP = re.compile(f"{_RANGE}|{_CHOICES}")
_MANIFEST_NAME = re.compile(r"\.jsonl?(\.(gz|zst|bz2|xz))?$")


def manifest_files(paths: ManifestPaths) -> Iterator[str]:
    """Absolute paths, in the order given. A file of that very name comes before any notation."""
    if isinstance(paths, Sequence) and not isinstance(paths, str | bytes):
        for path in paths:  # NeMo's buckets are lists of lists
            yield from manifest_files(path)
        return
    text = storage.as_path(paths)
    items = _split_at_commas(text)
    group = _GROUP.search(text)
    if (len(items) == 1 and not group) or _is_literal(text):
        yield from _files_of(text)
    elif len(items) > 1:
        yield from manifest_files([item.strip() for item in items if item.strip()])
    elif group:
        for member in _members(group):
            yield from manifest_files(text[: group.start()] + member + text[group.end() :])


def _is_literal(text: str) -> bool:
    """Several URLs in one string are not asked for: that may be too long for a key."""
    return text.count("://") < 2 and (storage.exists(text) or storage.is_folder(text))


def _split_at_commas(text: str) -> list[str]:
    """A comma inside a group, as in `{train,dev}.json`, does not end a path."""
    masked = _GROUP.sub(lambda group: "_" * len(group[0]), text)
    return [text[item.start() : item.end()] for item in re.finditer(r"(?:^|(?<=,))[^,]*", masked)]


def _members(group: re.Match[str]) -> Iterator[str]:
    """As in a shell: both ends count, and a leading zero gives all numbers one width."""
    if group["choices"]:
        yield from group["choices"].split(",")
        return
    ends = (group["first"], group["last"])
    is_padded = any(end.startswith("0") and len(end) > 1 for end in ends)
    width = max(map(len, ends)) if is_padded else 1
    first, last = map(int, ends)
    step = 1 if first <= last else -1
    for number in range(first, last + step, step):
        yield str(number).zfill(width)


def _files_of(path: str) -> list[str]:
    """A file, the matches of a glob, or the manifests in a folder.

    Those below the folder are left out: a tarred dataset lists its rows again in
    `sharded_manifests/`.
    """
    if _MANIFEST_NAME.search(path) or storage.exists(path) or not storage.is_folder(path):
        return [storage.absolute(file) for file in find_source_files(path)]
    if files := list(filter(_MANIFEST_NAME.search, storage.glob("*", storage.absolute(path)))):
        warn_of_splits(files)
        return files
    raise FeedlineError(f"{path} has no .json or .jsonl file. Name the manifests.")
