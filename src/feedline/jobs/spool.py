"""Scratch files that only grow, one for each process, so that their number stays small."""

import os
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.errors import InputError
from feedline.storage import local


class Address(NamedTuple):
    """Where something lies in a spool."""

    name: str  # of the file
    offset: int

    def plus(self, size: int) -> "Address":
        return Address(self.name, self.offset + size)


class Spool:
    """Any process can read what another has written, given its address."""

    def __init__(self, folder: str, purpose: str) -> None:
        self.folder = folder
        self._purpose = purpose
        self._process = 0  # whose file `_end` is in: a forked worker begins one of its own
        self._end = Address("", 0)

    def path(self, address: Address) -> str:
        return os.path.join(self.folder, address.name)

    def reserve(self, size: int) -> Address:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._end = Address(f"{self._purpose}.{secrets.token_hex(6)}", 0)
        address = self._end
        self._end = address.plus(size)
        return address

    def append(self, arrays: Sequence[NDArray[Any]]) -> Address:
        size = sum(array.nbytes for array in arrays)
        address = self.reserve(size)
        with local.writing(self.path(address), create=True) as descriptor:
            local.allocate(descriptor, address.offset, size)
            offset = address.offset
            for array in arrays:
                offset = local.write_at(descriptor, offset, as_bytes(array))
        return address

    def read(self, address: Address, dtype: DTypeLike, count: int) -> NDArray[Any]:
        array = np.empty(count, dtype)
        self.read_into(address, as_bytes(array))
        return array

    def read_into(self, address: Address, target: NDArray[np.uint8]) -> None:
        if not len(target):
            return
        try:
            descriptor = os.open(self.path(address), os.O_RDONLY)
        except FileNotFoundError:
            raise lost_error(self.path(address)) from None
        try:
            filled = 0
            while filled < len(target):
                count = os.preadv(descriptor, [target.data[filled:]], address.offset + filled)
                if not count:
                    raise lost_error(self.path(address))
                filled += count
        finally:
            os.close(descriptor)

    def size(self) -> int:
        """The bytes in the files of all processes."""
        return sum(map(os.path.getsize, self._paths()))

    def remove(self) -> None:
        """Remove the files of all processes."""
        for path in self._paths():
            os.unlink(path)

    def _paths(self) -> list[str]:
        names = (name for name in os.listdir(self.folder) if name.startswith(self._purpose + "."))
        return [os.path.join(self.folder, name) for name in names]


def lost_error(path: str) -> InputError:
    return InputError(
        f"The scratch file {path} was removed or cut. The same command starts the job afresh."
    )


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
