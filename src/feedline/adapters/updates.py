"""A recipe's steps as a trainer's updates, which is what the adapters have in common.

Both trainers accumulate a fixed number of microbatches and average their losses. So every step is
cut into the same number, and under a ramp of the batch size it is the microbatches that grow. A
step counts as consumed only once its update is made.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.errors import FeedlineError, warn
from feedline.loading.loader import Loader, stream_of
from feedline.loading.microbatches import BatchFormat, Microbatch, rows_of_a_rank
from feedline.recipe.reading import Recipe
from feedline.runs.files import read_run, write_data_state, write_run

MOST_STEPS = 10**9  # a run that goes on for longer counts as endless


class Updates:
    """Iterating gives the microbatches of one step after another.

    Args:
        most_rows: that a microbatch may have. None for no limit.
        least_microbatches: into which a step is cut, if it has as many rows.
    """

    def __init__(
        self,
        recipe: Recipe,
        rank: int,
        world_size: int,
        batch_format: BatchFormat,
        most_rows: int | None,
        least_microbatches: int,
    ) -> None:
        self.loader = Loader(recipe, rank, world_size)
        self.format = batch_format
        self._recipe = recipe
        self._stream = stream_of(self.loader)
        self.has_started_run = False
        self.latest = Microbatch()  # the one that was handed out last
        self._late_feedback: dict[str, float] = {}
        batch_format.check(self._stream)
        all_rows = rows_of_a_rank(self._stream)
        self.microbatches = _microbatch_count(all_rows, most_rows, least_microbatches)
        self.microbatch_rows = max(all_rows) // self.microbatches

    @property
    def has_policy(self) -> bool:
        return self._stream.mix.rules.policy is not None

    @property
    def has_max_epochs(self) -> bool:
        return bool(self._stream.mix.rules.max_epochs)

    def __iter__(self) -> Iterator[Microbatch]:
        self.load(self.loader.state_dict())  # an update that was broken off starts again
        while (batch := self._stream.hold_next(self.loader)) is not None:
            count = self.microbatches
            for part in self.format.split(batch, count, self.loader.world_size, scale=count):
                self.latest = part
                yield part

    def finish_update(self) -> None:
        self._stream.release()
        if self._late_feedback:
            self.loader.feedback(self._late_feedback)
            self._late_feedback = {}

    def load(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._late_feedback = {}

    def feed_policy(self, losses: Mapping[str, float]) -> None:
        """Each source's validation loss, as `feedline train` gives it."""
        if not self.has_policy or not all(map(math.isfinite, losses.values())):
            return
        if self._stream.held_step is None:
            self.loader.feedback(losses)
        else:  # this step is decided, and a resumed run must decide it the same
            self._late_feedback = dict(losses)

    def warn_of_no_feedback(self, remedy: str) -> None:
        """For a trainer that has validation data, and will not validate before the end."""
        if self.has_policy:
            warn(
                "The recipe's policy gets no feedback, because nothing validates during the run. "
                f"To feed it each source's loss, {remedy}."
            )

    def updates_left(self) -> int | None:
        """Until `max_epochs` ends the run. None if it does not, or if a policy hides when."""
        mix = self._stream.mix.branch()
        if self.has_policy or not self.has_max_epochs:
            return None
        horizon = min(MOST_STEPS, mix.last_step)
        end = mix.steps_within(horizon)
        if end == horizon:
            return None
        skipped = [range(max(steps.start, mix.step), min(steps.stop, end)) for steps in mix.skips]
        return end - mix.step - sum(map(len, skipped))

    def epochs(self) -> dict[str, float]:
        """How often each source has been gone through, under the names that are logged."""
        mix = self._stream.mix
        drawn = mix.drawn(mix.step)
        return {f"epochs/{name}": drawn[name] / mix.sizes[name] for name in self.loader.sources}

    def start_run(self, folder: str) -> None:
        """Make `folder` one that `feedline plan` and `feedline trace` take."""
        earlier = read_run(folder)
        if earlier and earlier.kind != "adapter":
            raise FeedlineError(f"{folder} holds {earlier.description}. Choose another folder.")
        write_run(folder, "adapter", self._recipe)
        self.has_started_run = True
        self.publish(folder)

    def publish(self, folder: str) -> None:
        write_data_state(folder, self.loader.state_dict())


def _microbatch_count(all_rows: list[int], most_rows: int | None, least: int) -> int:
    """The fewest microbatches that meet both limits and divide every step evenly."""
    largest = max(all_rows)
    common = math.gcd(*all_rows)
    needed = -(-largest // (most_rows or largest))
    if needed > common:
        raise FeedlineError(
            f"The schedule gives a rank steps of {', '.join(map(str, sorted(set(all_rows))))} "
            "rows. This trainer cuts every step into the same number of microbatches, which can "
            f"be {common} at most, and the largest step needs {needed} of {most_rows} rows. Allow "
            f"microbatches of {largest // common} rows, or use batch sizes with a larger common "
            "divisor."
        )
    fewest = max(needed, min(least, common))
    return next(count for count in range(fewest, common + 1) if not common % count)
