"""What the name of a tokenizer or a model stands for: a path, or a repository on the Hub."""

from dataclasses import dataclass
from typing import Literal

from feedline import storage
from feedline.errors import MissingFileError, warn
from feedline.storage.hub import is_repository_name


@dataclass(frozen=True)
class Location:
    kind: Literal["file", "folder", "hub"]
    path: str  # absolute; for "hub", the repository's name


def locate(name: str, base: str | None, what: str, *, folders_only: bool = False) -> Location:
    """Look in `base`, the recipe's folder; else in the working directory; else take a Hub name.

    `what` names the thing in messages, as in "The tokenizer". The Hub is not asked. Raises
    `MissingFileError` if there is no such path and no repository could have that name.
    """
    name = storage.as_path(name)
    expected = storage.resolve(name, base)
    if found := _find(expected, folders_only):
        return found
    if expected != name and (found := _find(name, folders_only)):
        warn(
            f"{what} {name} is not beside the recipe, in {base}, so {found.path} is used, from "
            "the working directory. Write that path in the recipe to get the same from anywhere."
        )
        return found
    if is_repository_name(name):
        return Location("hub", name)
    raise MissingFileError(
        f"{what} {expected} {'is not a folder' if folders_only else 'does not exist'}."
    )


def _find(path: str, folders_only: bool) -> Location | None:
    if not folders_only and storage.exists(path):
        return Location("file", storage.absolute(path))
    if storage.is_folder(path):
        return Location("folder", storage.absolute(path))
    return None
