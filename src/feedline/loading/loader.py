"""`Loader`: a recipe's batches, for one data-parallel rank."""

import copy
import importlib.util
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from feedline.errors import FeedlineError, require_extra
from feedline.loading.batches import Batch, PassBatches, TrainBatches
from feedline.loading.feeds import Direct, Fetched, ReadAhead
from feedline.loading.sources import open_data
from feedline.mixing.checks import check_divides, data_parallel_ranks, whole
from feedline.mixing.mix import Mix
from feedline.mixing.state import parse_state
from feedline.recipe.data import SplitName
from feedline.runs.files import RecipeSource, open_recipe
from feedline.storage.sizes import parse_bytes

if TYPE_CHECKING:
    from feedline.loading.torch_views import MegatronSamples, TorchBatches
    from feedline.loading.workers import WorkerLink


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
        limit = None if limit is None else whole(limit, "limit", 1)
        recipe = open_recipe(recipe)
        data = open_data(recipe, split)
        self.sources = list(data.sources)
        self.batch_size = data.table.batch_size
        check_divides(self.batch_size, self.world_size)
        self._objective = data.objective
        self._batches = TrainBatches(data) if split == "train" else PassBatches(data, split, limit)
        self._reads_ahead = data.samples.remote or data.table.read_ahead is not None
        self._limit_bytes = parse_bytes(str(data.table.read_ahead or "1G"), "read_ahead")
        self._stride = 1  # a DataLoader's worker serves only every so many steps
        self._workers: WorkerLink | None = None
        self._feed: Fetched | None = None
        self._use(self._batches.new_mix(recipe))

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self._mix.unskipped(self._mix.step)

    def __len__(self) -> int:
        if not isinstance(self._batches, PassBatches):
            raise TypeError(
                "only the valid and test splits have a length; "
                "for a torch DataLoader, pass loader.as_torch() and batch_size=None"
            )
        return self._batches.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "Loader":
        if isinstance(self._batches, PassBatches) and self.step >= len(self):
            self.load_state_dict(self._mix.state(0))
        return self

    def __next__(self) -> Batch:
        step = self._mix.upcoming()
        if step is None:
            self.close()
            raise StopIteration
        try:
            batch = (self._running_feed() if self._reads_ahead else self._direct).get(step)
        except BaseException:
            self.close()  # the step is not consumed, so the next call reads it afresh
            raise
        self._mix.consume(step)
        self._pass_over(self._stride - 1)
        return batch

    def batch(self, step: int) -> Batch:
        """This rank's batch at any step; under a policy, at any past one. Moves nothing."""
        self._check_past()
        return self._direct.get(self._mix.require(step))

    def feedback(self, values: Mapping[str, Any]) -> None:
        """Give the policy JSON values to see from the next step on; the same on every rank."""
        self._mix.feedback(values)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The state from which `step` comes next; by default, the step after the last one taken.

        It is plain JSON values, the same on every rank.
        """
        self._check_past()
        if step is None and self._workers and self._workers.start >= 0:
            raise FeedlineError(
                "DataLoader workers are serving this Loader, so it cannot know how far you are. "
                'Ask for state_dict(step=batch["step"] + 1) with the last batch that you used.'
            )
        return self._mix.state(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, which may have had other sources, shares, batch size and ranks."""
        mix = self._mix.branch()
        mix.load(parse_state(state))
        self._use(mix)
        if self._workers:
            self._workers.note_load()

    def as_torch(self) -> "TorchBatches":
        """An `IterableDataset` of these batches as tensors, for `DataLoader(batch_size=None)`."""
        _require_torch()
        from feedline.loading.torch_views import TorchBatches

        return TorchBatches(self)

    def as_megatron(self, samples: int | None = None) -> "MegatronSamples":
        """A map-style dataset of all ranks' rows by global sample number, with Megatron's keys.

        `samples` is its length. The valid and test splits default to one pass, and repeat it to
        fill a greater length.
        """
        _require_torch()
        from feedline.loading.torch_views import MegatronSamples

        return MegatronSamples(self, samples)

    def close(self) -> None:
        """Stop reading ahead and free its memory. Asking for a batch starts it again."""
        if self._feed is not None:
            self._stop_feed()
            self._feed = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": None, "_stop_feed": None}

    def _check_past(self) -> None:
        if self._workers and self._workers.other_past:
            raise FeedlineError(
                "A StatefulDataLoader restored its workers to a run whose mix has changed, and "
                "this Loader does not know that past. Before you make the DataLoader, also call "
                "loader.load_state_dict, with the state that it took at the last change."
            )

    def _use(self, mix: Mix) -> None:
        self.close()
        self._mix = mix
        self._direct = Direct(self._batches, mix, (self.rank, self.world_size), self._limit_bytes)

    def _running_feed(self) -> Fetched:
        if self._feed is None or not self._feed.is_ours():
            self.close()
            common = self._batches, self._mix, (self.rank, self.world_size), self._limit_bytes
            feed = Fetched(*common) if self._mix.rules.policy else ReadAhead(*common, self._stride)
            self._feed, self._stop_feed = feed, weakref.finalize(self, feed.close)
        return self._feed

    def _pass_over(self, steps: int) -> None:
        for _ in range(steps):
            if (step := self._mix.upcoming()) is not None:
                self._mix.consume(step)

    def _for_worker(self, workers: int) -> "Loader":
        """An independent copy that serves every `workers`-th step from here on."""
        if self._mix.rules.policy:
            raise FeedlineError(
                "A policy must see every step and its feedback in one process, so it cannot run "
                "in DataLoader workers. Use num_workers=0."
            )
        worker = copy.copy(self)
        worker._use(self._mix.branch())
        worker._stride, worker._workers = workers, None
        return worker


def _require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        require_extra("train", "A torch view of a Loader")
