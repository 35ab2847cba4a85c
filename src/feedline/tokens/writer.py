"""Writing a dataset document by document, in constant memory."""

import contextlib
import operator
import os
import shutil
import struct
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from feedline import storage
from feedline.errors import FeedlineError, file_error
from feedline.storage.staging import Move, StagingFolder
from feedline.tokens.layout import DTYPES, MAX_SEQUENCE_TOKENS, misfit_id, new_layout


def output_prefix(path: storage.PathLike) -> str:
    """The absolute prefix of a dataset that is to be written. A user may add `.bin` or `.idx`."""
    text = storage.as_path(path)
    if os.path.basename(text.removeprefix("s3://")) in ("", ".", "..") or storage.is_bucket(text):
        example = storage.join(text, "web")
        raise FeedlineError(f"{text} is a folder. A dataset needs a prefix, such as {example}.")
    return storage.absolute(text[:-4] if text.endswith((".bin", ".idx")) else text)


def dataset_moves(staged: str, prefix: str) -> list[Move]:
    """The `.idx` comes last: a reader that sees it sees the whole dataset."""
    return [(staged + suffix, prefix + suffix) for suffix in (".bin", ".meta", ".idx")]


class TokenWriter:
    """Writes `prefix.bin` and `prefix.idx`, local or on S3.

    The dataset appears at `close`, or when a `with` block ends without an error. Until then an
    existing one stays as it is; on S3, replacing one needs `overwrite`.
    """

    def __init__(
        self, prefix: storage.PathLike, dtype: DTypeLike = "int32", *, overwrite: bool = False
    ) -> None:
        self._prefix = output_prefix(prefix)
        self._dtype = _token_dtype(dtype)
        self._overwrite = overwrite
        self._documents = 0
        self._sequences = 0
        self._bytes = 0
        self._staging = StagingFolder(self._prefix)
        self._staged = os.path.join(self._staging.folder, "dataset")
        self._files: dict[str, Any] = {}
        self._open = True
        with self._abandoning():
            self._staging.check_free(self._prefix + ".idx", overwrite)
            self._staging.clear()
            for name in ("bin", "lengths", "starts", "boundaries"):
                self._files[name] = open(f"{self._staged}.{name}", "w+b")  # noqa: SIM115
            self._files["boundaries"].write(struct.pack("<q", 0))

    def add_document(self, tokens: ArrayLike, lengths: Iterable[int] | None = None) -> None:
        """Add a document. `lengths` cuts it into several sequences; by default it is one."""
        if not self._open:
            raise FeedlineError(f"The writer of {self._prefix} is closed.")
        ids = self._checked(tokens)
        try:
            sizes = [len(ids)] if lengths is None else list(map(operator.index, lengths))
        except TypeError:
            raise self._refusal("its lengths are not a list of integers") from None
        if min(sizes, default=0) < 0 or sum(sizes) != len(ids):
            raise self._refusal(f"its lengths are not counts that add up to {len(ids):,} tokens")
        if max(sizes, default=0) > MAX_SEQUENCE_TOKENS:
            raise self._refusal(f"a sequence holds at most {MAX_SEQUENCE_TOKENS:,} tokens")
        with self._abandoning():
            self._files["bin"].write(ids.data)
            for size in sizes:
                self._files["lengths"].write(struct.pack("<i", size))
                self._files["starts"].write(struct.pack("<q", self._bytes))
                self._bytes += size * self._dtype.itemsize
            self._sequences += len(sizes)
            self._documents += 1
            self._files["boundaries"].write(struct.pack("<q", self._sequences))

    def close(self) -> None:
        """Publish the dataset."""
        if not self._open:
            return
        with self._abandoning():
            self._files["bin"].flush()
            with open(self._staged + ".idx", "wb") as index:
                index.write(new_layout(self._dtype, self._sequences, self._documents).header)
                for name in ("lengths", "starts", "boundaries"):
                    self._files[name].seek(0)
                    shutil.copyfileobj(self._files[name], index)
            self._staging.publish(dataset_moves(self._staged, self._prefix), self._overwrite)
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._release()

    def _checked(self, tokens: ArrayLike) -> NDArray[Any]:
        try:
            ids = np.asarray(tokens)
        except (ValueError, TypeError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise self._refusal("its tokens are not a flat list of integers")
        if (misfit := misfit_id(ids, self._dtype)) is not None:
            raise self._refusal(f"the id {misfit} does not fit dtype {self._dtype}")
        return np.ascontiguousarray(ids, self._dtype)

    def _refusal(self, cause: str) -> FeedlineError:
        return FeedlineError(f"{self._prefix}, document {self._documents:,}: {cause}.")

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        """After half a write, nothing may be published."""
        try:
            yield
        except BaseException as error:
            self._release()
            if isinstance(error, OSError):
                raise file_error(self._prefix, error) from None
            raise

    def _release(self) -> None:
        if self._open:
            self._open = False
            for file in self._files.values():
                with contextlib.suppress(OSError):
                    file.close()
            self._staging.close()


def _token_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with contextlib.suppress(TypeError, ValueError):
        if (name := np.dtype(dtype).name) in DTYPES.values():
            return np.dtype(name)
    raise FeedlineError(f"dtype is {dtype!r}. Megatron's format has: {', '.join(DTYPES.values())}.")
