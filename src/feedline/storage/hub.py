"""Files of models and tokenizers on the Hugging Face Hub.

The Hub's own client does the work, and honours HF_TOKEN, a stored login, its cache, HF_ENDPOINT and
HF_HUB_OFFLINE. What we add is care about absence. A tokenizer without its config file gives other
tokens, so "the Hub could not be asked" must never pass for "there is no such file".
"""

import contextlib
import re
from pathlib import Path

from feedline.errors import FeedlineError, MissingFileError


class HubUnreachableError(FeedlineError):
    """Neither the Hub nor its cache could say whether a file exists."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # of the server's answer; None if no server answered


class NoSuchRepositoryError(MissingFileError):
    """The Hub shows this user no repository of that name."""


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
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if status == 404 and _is_missing_from_listing(repository, file):
            _record_absence(repository, file)
            return None
        raise HubUnreachableError(
            f'{file} of "{repository}" is not in the Hugging Face cache, and could not be fetched '
            f"from the Hub ({_cause(error)}). Check the name, the network and HF_HUB_OFFLINE.",
            status,
        ) from None


def _is_missing_from_listing(repository: str, file: str) -> bool:
    """A mirror's 404 lacks the Hub's error code, and so could also be that of a stray proxy."""
    from huggingface_hub import list_repo_files

    try:
        return file not in list_repo_files(repository)
    except Exception:
        return False


def _record_absence(repository: str, file: str) -> None:
    """Note it in the cache as the client does after the Hub's own 404, for later work offline."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    with contextlib.suppress(OSError):  # the cache is read-only, or holds nothing of it yet
        commit = (folder / "refs" / "main").read_text().strip()
        marker = folder / ".no_exist" / commit / file
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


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
