"""What a checkpoint of `feedline train` holds, and reading it. Needs no torch to open.

A checkpoint is a folder of safetensors files, a tokenizer and a JSON manifest. Nothing in it is a
pickle.
"""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from feedline import storage
from feedline.errors import FeedlineError
from feedline.models.config import T5Config
from feedline.models.tensor_file import TensorFile
from feedline.recipe.training import Count
from feedline.runs.checkpoints import MANIFEST_FILE
from feedline.storage.versioned import read_versioned

if TYPE_CHECKING:
    from torch import Tensor

TOKENIZER_FOLDER = "tokenizer"
VERSION = 1


class StoredTensor(msgspec.Struct, frozen=True):
    file: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")]
    crc32: int


class Manifest(msgspec.Struct, frozen=True):
    version: int
    steps: Count  # steps done, and so the number of the next one
    updates: Count  # by the optimizer; fewer than `steps` if some were skipped
    model: T5Config
    appended_tokens: list[str]  # they follow the tokenizer's last id
    data_state: dict[str, Any]
    tensors: dict[str, StoredTensor]


class Checkpoint:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.manifest = read_versioned(storage.join(folder, MANIFEST_FILE), Manifest, VERSION)
        self.config = self.manifest.model
        self._files: dict[str, TensorFile] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> "Tensor":
        stored = self.manifest.tensors.get(name)
        if stored is None:
            raise FeedlineError(
                f"{self.folder} is damaged: it has no tensor {name}. Use an earlier checkpoint."
            )
        if stored.file not in self._files:
            self._files[stored.file] = TensorFile(storage.join(self.folder, stored.file))
        return self._files[stored.file].read(name, shape, stored.crc32)

    def find_tokenizer(self) -> str | None:
        folder = storage.join(self.folder, TOKENIZER_FOLDER)
        return folder if storage.is_folder(folder) else None
