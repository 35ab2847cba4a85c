"""Files of models and tokenizers on the Hugging Face Hub.

The Hub's own client does the work, and honours HF_TOKEN, a stored login, its cache, HF_ENDPOINT and
HF_HUB_OFFLINE. What we add is care about absence. A tokenizer without its config file gives other
tokens, so "the Hub could not be asked" must never pass for "there is no such file".
"""

import os
import re
from dataclasses import dataclass

from feedline.errors import FeedlineError, MissingFileError


class HubUnreachableError(FeedlineError):
    """Neither the Hub nor its cache could say whether a file exists."""


class NoSuchRepositoryError(MissingFileError):
    """The Hub shows this user no repository of that name."""


@dataclass(frozen=True)
class FileList:
    names: frozenset[str]
    is_complete: bool  # False if the Hub could not be asked: `names` is what the cache holds


def is_repository_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def fetch(repository: str, file: str) -> str | None:
    """The local path of a repository's file, which is downloaded if the cache lacks it.

    None means that the Hub said there is no such file, now or when the cache was filled.
    """
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    try:
        return str(hf_hub_download(repository, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client passes on its transport's errors, of many types
        _raise_if_refused(repository, error)
        if try_to_load_from_cache(repository, file) is _CACHED_NO_EXIST:
            return None
        raise HubUnreachableError(
            f'{file} of "{repository}" is not in the Hugging Face cache, and could not be fetched '
            f"from the Hub ({_cause(error)}). Check the name, the network and HF_HUB_OFFLINE."
        ) from None


def list_files(repository: str) -> FileList:
    """The repository's files. If the Hub cannot be asked, those in the cache, perhaps none."""
    from huggingface_hub import list_repo_files

    try:
        return FileList(frozenset(list_repo_files(repository)), is_complete=True)
    except Exception:  # also a refusal: `fetch` explains that, unless the cache has the file
        return FileList(cached_files(repository), is_complete=False)


def cached_files(repository: str) -> frozenset[str]:
    """The files that the cache holds of the revision that it last saw. Asks no server."""
    from huggingface_hub import constants

    folder = os.path.join(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    try:
        with open(os.path.join(folder, "refs", "main"), encoding="ascii") as file:
            snapshot = os.path.join(folder, "snapshots", file.read().strip())
    except OSError:
        return frozenset()
    paths = [os.path.join(root, name) for root, _, names in os.walk(snapshot) for name in names]
    return frozenset(os.path.relpath(path, snapshot) for path in paths if os.path.isfile(path))


def _raise_if_refused(repository: str, error: Exception) -> None:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        raise FeedlineError(
            f'The model "{repository}" is gated. Accept its terms on its Hugging Face page, then '
            "set HF_TOKEN to a token of that account, or run `hf auth login`."
        ) from None
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        raise NoSuchRepositoryError(
            f'"{repository}" is neither a local path nor a model that Hugging Face shows you. '
            "For a private model set HF_TOKEN."
        ) from None


def _cause(error: BaseException) -> str:
    """The client wraps a failed request in advice of its own, which hides the status."""
    error = error.__cause__ or error
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
