"""A local folder that stands for a folder in any store, for libraries that know only `open`."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from feedline import storage


@dataclass(frozen=True)
class WorkingFolder:
    """Write in `local`. What is written there is in `target` after `publish` at the latest."""

    local: str
    target: str

    @property
    def is_temporary(self) -> bool:
        """Whether `local` is this process's own. If not, it is the target, which ranks share."""
        return self.local != self.target

    def publish(self, name: str = "") -> None:
        """Bring the file or folder `name` to the target; by default, everything."""
        if not self.is_temporary:
            return
        source = storage.join(self.local, name)
        if storage.is_folder(source):
            storage.copy_folder(source, storage.join(self.target, name))
        else:
            storage.copy_file(source, storage.join(self.target, name))

    def discard(self, name: str) -> None:
        """Free the local copy of the folder `name`, once published. The target keeps its own."""
        if self.is_temporary:
            storage.remove_folder(storage.join(self.local, name))


@contextlib.contextmanager
def working_folder(target: str) -> Iterator[WorkingFolder]:
    """For writing: the folder itself, or an empty temporary one that lasts as long as the block."""
    if storage.store_of(target).is_file_system:
        yield WorkingFolder(target, target)
    else:
        with tempfile.TemporaryDirectory(prefix="feedline-") as local:
            yield WorkingFolder(local, target)


@contextlib.contextmanager
def local_copy(folder: str) -> Iterator[str]:
    """For reading: the folder itself, or a temporary copy that lasts as long as the block."""
    with working_folder(folder) as working:
        if working.is_temporary:
            storage.copy_folder(folder, working.local)
        yield working.local
