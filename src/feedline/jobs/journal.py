"""Receipts for finished work. One is written only once the work it vouches for is on the disk.

Each rank of an attempt appends its receipts to a *journal* of its own. A phase's *ledger* holds the
name of the latest attempt, and the receipts of all attempts before that one.
"""

import contextlib
import glob
import os
import queue
import secrets
import threading
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from feedline import storage
from feedline.storage import local

LEDGER_SUFFIX = ".ledger"

_COMMIT_SECONDS = 0.1


class Receipt(msgspec.Struct, frozen=True, array_like=True):
    work_bytes: int  # its share of the phase's total


R = TypeVar("R", bound=Receipt)


def begin_attempt(folder: str, phase: str, receipt_type: type[R]) -> tuple[str, list[R]]:
    """A name for a new attempt, and the receipts of all earlier ones.

    Only the latest attempt's journals are ever read, and only once. Otherwise a straggler of a
    killed attempt could add a receipt for work that the next one has done too.
    """
    path = _ledger(folder, phase)
    decode = msgspec.json.Decoder(receipt_type).decode
    receipts: list[R] = []
    if os.path.exists(path):
        previous, *lines = storage.read_bytes(path).splitlines()
        receipts = list(map(decode, lines))
        for journal in glob.glob(f"{glob.escape(folder)}/{previous.decode()}.*.journal"):
            with open(journal, "rb") as file, contextlib.suppress(ValueError):  # a line was cut
                for line in file:
                    receipts.append(decode(line))
    attempt = f"{phase}-{secrets.token_hex(8)}"
    storage.write_bytes(path, b"\n".join([attempt.encode(), *map(msgspec.json.encode, receipts)]))
    return attempt, receipts


def forget_receipts(folder: str, phase: str) -> None:
    storage.remove(_ledger(folder, phase))


def _ledger(folder: str, phase: str) -> str:
    return os.path.join(folder, phase + LEDGER_SUFFIX)


class Journal:
    """One rank's receipts. It syncs on a thread, so that workers never wait for the disk."""

    def __init__(self, folder: str, attempt: str, rank: int) -> None:
        self._path = os.path.join(folder, f"{attempt}.{rank}.journal")
        self._waiting: queue.SimpleQueue[tuple[Receipt, Iterable[str]]] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._size = 0
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, receipt: Receipt, files: Iterable[str]) -> None:
        if self._error:
            raise self._error
        self._waiting.put((receipt, files))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self._error:
            raise self._error

    def _run(self) -> None:
        try:
            while not self._closing.wait(_COMMIT_SECONDS):
                self._commit()
            self._commit()
        except Exception as error:
            self._error = error

    def _commit(self) -> None:
        entries = [self._waiting.get() for _ in range(self._waiting.qsize())]
        # Scratch files, which lie beside the journal, are read again soon.
        for path in {path for _, files in entries for path in files}:
            local.sync(path, keep_cached=os.path.dirname(path) == os.path.dirname(self._path))
        if entries:
            lines = b"".join(msgspec.json.encode(receipt) + b"\n" for receipt, _ in entries)
            with local.writing(self._path, create=True) as descriptor:
                self._size = local.write_at(descriptor, self._size, lines)
