"""Finding files in local folders, without passing over any in silence.

`glob.glob` skips a folder that it cannot read, and both it and `os.walk` go round a loop of links
until the path is too long. Here the first is an error, and the second gives each file once.
"""

import os
from collections.abc import Iterator, Sequence

from feedline.errors import file_error
from feedline.storage.paths import is_pattern, name_matches
from feedline.storage.store import NameFilter

_FolderId = tuple[int, int]  # device and inode


def files_below(folder: str, keep: NameFilter) -> Iterator[str]:
    """All files in and below a folder. A dangling link counts as one, unless it is hidden."""
    for path, relative_path, entry in _walk(folder, keep):
        is_hidden = relative_path.startswith(".") or "/." in relative_path
        if not _is_folder(entry) and (not is_hidden or os.path.isfile(path)):
            yield path


def matching_files(folder: str, patterns: Sequence[str]) -> Iterator[str]:
    """The files whose path below `folder` matches, with one pattern for each level."""
    pattern, *deeper = patterns
    if pattern == "**":
        below = [path for path, _, entry in _walk(folder, _is_visible) if _is_folder(entry)]
        for path in [folder, *below]:
            yield from matching_files(path, deeper or ["*"])
        return
    if is_pattern(pattern):
        paths = [entry.path for entry in _entries(folder) if name_matches(entry.name, pattern)]
    else:
        paths = [os.path.join(folder, pattern)]
    for path in paths:
        if deeper:
            yield from matching_files(path, deeper)
        elif _has_entry(path) and not os.path.isdir(path):
            yield path


def _walk(
    folder: str, keep: NameFilter, relative_folder: str = "", above: tuple[_FolderId, ...] = ()
) -> Iterator[tuple[str, str, os.DirEntry[str]]]:
    """The path, relative path and entry of all that lies below a folder. Links are followed."""
    entries = _entries(folder)
    if entries:
        above = (*above, _folder_id(folder))
    for entry in entries:
        relative_path = relative_folder + entry.name
        if not _is_folder(entry):
            if keep(relative_path):
                yield entry.path, relative_path, entry
        elif keep(relative_path + "/") and _folder_id(entry.path) not in above:
            yield entry.path, relative_path, entry
            yield from _walk(entry.path, keep, relative_path + "/", above)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise file_error(folder, error) from None


def _has_entry(path: str) -> bool:
    """As `os.path.lexists`, but an error where a folder on the way may not be searched."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise file_error(path, error) from None
    return True


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or into a closed folder: opening it will say so
        return False


def _folder_id(folder: str) -> _FolderId:
    try:
        status = os.stat(folder)
    except OSError as error:
        raise file_error(folder, error) from None
    return status.st_dev, status.st_ino


def _is_visible(relative_path: str) -> bool:
    return not os.path.basename(relative_path.rstrip("/")).startswith(".")
