"""What can be wrong with a Parquet or Arrow file, in words for the user."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa

from feedline.errors import InputError
from feedline.storage.blobs import Blob

_SEARCH_BYTES = 8 << 20


@contextlib.contextmanager
def translate_arrow_errors(blob: Blob) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowNotImplementedError, pa.ArrowCapacityError) as error:
        raise InputError(f"{blob.path} cannot be read by pyarrow: {_cause(error)}") from None
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the system's, and not about the content
            raise
        raise InputError(f"{blob.path} is cut off or damaged: {_cause(error)}") from None


def refuse_joined_files(blob: Blob, unlisted: range, seam: bytes) -> None:
    """Files with a footer cannot be joined end to end: the last footer would stand for them all.

    The `seam`, where one file ends and the next begins, then lies in the bytes between the last
    data that the footer lists and the footer itself.
    """
    if len(unlisted) < len(seam):
        return
    for offset in unlisted[::_SEARCH_BYTES]:
        if seam in blob.read(offset, min(_SEARCH_BYTES + len(seam), unlisted.stop - offset)):
            raise InputError(
                f"{blob.path} is several files joined end to end, which this format does not "
                "allow. Name the original files instead."
            )


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
