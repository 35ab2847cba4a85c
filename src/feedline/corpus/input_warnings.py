"""Lists of input files that are probably not what the user meant: they are read, with a warning."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import xxhash

from feedline import storage
from feedline.corpus.compression import without_archive_suffix
from feedline.errors import warn
from feedline.storage.blobs import Blob
from feedline.threads import map_all

T = TypeVar("T")

_SHOWN_PATHS = 3
_PROBE_BYTES = 16 << 10
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=(\.[^./]*)*$)")
# The words by which Hugging Face datasets finds a repository's splits in its paths.
_SPLIT = re.compile(
    r"(?<![^-._ 0-9/])"
    r"(?:(?P<train>train|training)|(?P<validation>validation|valid|dev|val)"
    r"|(?P<test>test|testing|eval|evaluation))"
    r"(?=[-._ 0-9/])"
)


def list_paths(paths: Sequence[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(paths[:_SHOWN_PATHS])
    if len(paths) > _SHOWN_PATHS:
        return f"{shown} and {len(paths) - _SHOWN_PATHS:,} more"
    return shown


def unsharded_path(path: str) -> str:
    """`web.jsonl` for `web-00003-of-00016.jsonl`. Any other path stays as it is."""
    return _SHARD.sub("", path)


def warn_of_repeats(blobs: Sequence[Blob]) -> None:
    """Of links and copies, of a file beside its archive, and of shards from two shuffles."""
    paths = list(dict.fromkeys(blob.path for blob in blobs))
    _warn_of_groups(_same_content(blobs), "seem to hold the same bytes")
    _warn_of_groups(_groups(paths, without_archive_suffix), "differ in name only by compression")
    shardings = []
    for shards in _groups(paths, unsharded_path):
        one_of_each = {_shard_count(path): path for path in reversed(shards)}
        if len(one_of_each) > 1:
            shardings.append(sorted(one_of_each.values()))
    _warn_of_groups(shardings, "seem to be of one corpus that was cut into shards twice")


def warn_of_links(paths: Sequence[str]) -> None:
    """For those who cannot afford to probe thousands of shards: this reads none of them."""
    if len(paths) > 1:
        _warn_of_groups(_groups(paths, storage.real_path), "are one file")


def warn_of_splits(paths: Sequence[str]) -> None:
    """A download from the Hub has its test rows beside its training rows."""
    # The folder that all files share says nothing about their splits.
    shared = os.path.commonprefix(list(paths))  # noqa: RUF071 (commonpath would spoil "s3://")
    root = shared.rpartition("/")[0] + "/"
    by_split: dict[str, list[re.Match[str]]] = defaultdict(list)
    for path in paths:
        if found := _SPLIT.search(path, len(root)):
            by_split[str(found.lastgroup)].append(found)
    if len(by_split) < 2:
        return
    splits = ", ".join(f"{name} ({found[0].string})" for name, found in sorted(by_split.items()))
    wanted = "train" if "train" in by_split else min(by_split)
    globs = sorted({_glob_of_split(found) for found in by_split[wanted]})
    warn(
        f"The input has files of several splits, and all are read: {splits}. For the {wanted} "
        f"split alone, name {list_paths([repr(glob) for glob in globs])}."
    )


def _glob_of_split(found: re.Match[str]) -> str:
    """Of the files whose paths are the same up to the split's name, and the character after it."""
    start = found.string[: found.end() + 1]
    if start.endswith("/"):
        return start + "**"
    return start + ("*/**" if "/" in found.string[len(start) :] else "*")


def _same_content(blobs: Sequence[Blob]) -> list[list[str]]:
    """Only files whose sizes are equal are probed, at their start, middle and end."""
    suspects = [blob for group in _groups(blobs, lambda b: b.size) for blob in group if blob.size]
    probed = zip(suspects, map_all(_probe, suspects, threads=16), strict=True)
    groups = _groups(probed, lambda entry: (entry[0].size, entry[1]))
    return [[blob.path for blob, _ in group] for group in groups]


def _probe(blob: Blob) -> int:
    if blob.size <= 3 * _PROBE_BYTES:
        return xxhash.xxh3_64_intdigest(blob.read(0, blob.size))
    last = blob.size - _PROBE_BYTES
    parts = [blob.read(offset, _PROBE_BYTES) for offset in (0, last // 2, last)]
    return xxhash.xxh3_64_intdigest(b"".join(parts))


def _shard_count(path: str) -> str | None:
    found = _SHARD.search(path)
    return found[1] if found else None


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that share their key with another."""
    by_key = defaultdict(list)
    for item in items:
        by_key[key(item)].append(item)
    return [group for group in by_key.values() if len(group) > 1]


def _warn_of_groups(groups: list[list[str]], finding: str) -> None:
    if not groups:
        return
    others = f", as do {len(groups) - 1:,} more sets of files" if len(groups) > 1 else ""
    warn(
        f"{list_paths(groups[0])} {finding}{others}. All are read, so their records may come "
        "twice. To read them once, remove the extra files or name the others with a glob."
    )
