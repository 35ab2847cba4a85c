"""`Loader`: a recipe's batches, for one data-parallel rank."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from feedline.errors import FeedlineError, require_extra
from feedline.loading.batches import Batch, BatchBuilder, PassBuilder
from feedline.loading.opening import open_split
from feedline.loading.read_ahead.readers import ReadSettings
from feedline.loading.stream import BatchStream
from feedline.mixing.checks import check_divides, check_int, data_parallel_ranks
from feedline.recipe.data import SplitName
from feedline.runs.files import RecipeSource, open_recipe
from feedline.storage.sizes import parse_bytes

if TYPE_CHECKING:
    from feedline.loading.megatron_samples import MegatronSamples
    from feedline.loading.torch_batches import TorchBatches

_DEFAULT_READ_AHEAD = "1G"


class Loader:
    """An iterator of batches: dicts of the step's number and NumPy arrays, one row a sample.

    The train split is endless, unless `max_epochs` ends it. The valid and test splits give each
    sample once, have a length, and start again when a new loop begins after a whole pass. Loaders
    never communicate: every rank builds the same one, but for `rank`, and makes the same calls.

    Args:
        recipe: a TOML file, a run's folder, or a mapping of the same shape.
        rank, world_size: the data-parallel ones.
        limit: for the valid and test splits, take only this many samples of each source.
    """

    def __init__(
        self,
        recipe: RecipeSource,
        rank: int | None = None,
        world_size: int | None = None,
        split: SplitName = "train",
        *,
        limit: int | None = None,
    ) -> None:
        self.rank, self.world_size = data_parallel_ranks(rank, world_size, "Loader")
        if limit is not None and split == "train":
            raise FeedlineError("limit is for the valid and test splits. Use max_epochs to train.")
        if limit is not None:
            limit = check_int(limit, "limit", 1)
        recipe = open_recipe(recipe)
        opened = open_split(recipe, split)
        self.sources = list(opened.sources)
        self.batch_size = opened.table.batch_size
        check_divides(self.batch_size, self.world_size)
        limit_bytes = parse_bytes(str(opened.table.read_ahead or _DEFAULT_READ_AHEAD), "read_ahead")
        settings = ReadSettings(self.rank, self.world_size, limit_bytes)
        builder = BatchBuilder(opened) if split == "train" else PassBuilder(opened, limit)
        self._stream = BatchStream(builder, builder.new_mix(recipe), settings)

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self._stream.step

    def __len__(self) -> int:
        if self._stream.pass_steps is None:
            raise TypeError(
                "only the valid and test splits have a length; "
                "for a torch DataLoader, pass loader.as_torch() and batch_size=None"
            )
        return self._stream.pass_steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "Loader":
        self._stream.restart_finished_pass()
        return self

    def __next__(self) -> Batch:
        return next(self._stream)

    def batch(self, step: int) -> Batch:
        """This rank's batch at any step; under a policy, at any past one. Moves nothing."""
        return self._stream.batch(step)

    def feedback(self, values: Mapping[str, Any]) -> None:
        """Give the policy JSON values to see from the next step on; the same on every rank."""
        self._stream.mix.feedback(values)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The state from which `step` comes next; by default, the step after the last one taken.

        It is plain JSON values, the same on every rank.
        """
        return self._stream.state(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, which may have had other sources, shares, batch size and ranks."""
        self._stream.load(state)

    def as_torch(self) -> "TorchBatches":
        """An `IterableDataset` of these batches as tensors, for `DataLoader(batch_size=None)`."""
        _require_torch()
        from feedline.loading.torch_batches import TorchBatches

        return TorchBatches(self._stream)

    def as_megatron(self, samples: int | None = None) -> "MegatronSamples":
        """A map-style dataset of all ranks' rows by global sample number, with Megatron's keys.

        `samples` is its length. The valid and test splits default to one pass, and repeat it to
        fill a greater length.
        """
        _require_torch()
        from feedline.loading.megatron_samples import MegatronSamples

        return MegatronSamples(self._stream, samples)

    def close(self) -> None:
        """Stop reading ahead and free its memory. Asking for a batch starts it again."""
        self._stream.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream_of(loader: Loader) -> BatchStream:
    """The way in for feedline's other packages, which need more than users are promised."""
    return loader._stream


def _require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        require_extra("train", "A torch view of a Loader")
