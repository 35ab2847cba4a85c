"""What `as_torch(format=...)` gives: microbatches, and a state that any checkpointer can keep.

A step counts as consumed when its last microbatch is handed out. A state from the middle of a step
therefore serves that whole step again, whose update was never made.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from feedline.errors import FeedlineError
from feedline.loading import callers
from feedline.loading.microbatches import BatchFormat, Microbatch, check_microbatch_size
from feedline.loading.stream import StreamOwner
from feedline.storage.versioned import decode_json

_STATE_KEY = "json"


class FormattedBatches(IterableDataset[Microbatch]):
    """An iterator that moves its Loader. A new loop goes on where the last one stopped."""

    def __init__(
        self, loader: StreamOwner, format: str, microbatch_size: int | None, flatten: bool
    ) -> None:
        self._loader = loader
        self._stream = loader._stream
        self._format = BatchFormat(format, flatten)
        self._format.check(self._stream)
        if microbatch_size is not None:
            microbatch_size = check_microbatch_size(microbatch_size, self._stream)
        if format == "transformers" and microbatch_size and self._stream.pass_steps is None:
            callers.warn_of_accelerates_accumulation()
        self._microbatch_size = microbatch_size
        self._waiting: list[Microbatch] = []  # the rest of the step that the stream holds

    def __iter__(self) -> Iterator[Microbatch]:
        if self._stream.pass_steps is None and callers.lightning_is_fetching():
            # Lightning would hide an error raised right here behind one of its own.
            return iter(_refuse_lightning, None)
        iter(self._loader)  # starts a finished pass again
        return iter(self.__next__, None)

    def __next__(self) -> Microbatch:
        if get_worker_info() is not None:
            raise FeedlineError(
                "as_torch(format=...) keeps the state of the step in use, which a DataLoader's "
                "workers would run ahead of. Use num_workers=0, or no DataLoader. To read in the "
                "background, set read_ahead in the recipe's [data]."
            )
        if not self._waiting or self._stream.held_step is None:  # a load drops the held step
            self._waiting = self._next_step()
        part = self._waiting.pop(0)
        if part.ends_step:
            self._stream.release()
        return part

    def set_epoch(self, epoch: int) -> None:
        """Changes nothing. Accelerate calls it before each loop over a prepared DataLoader."""
        if callers.prepared_by_accelerate():
            raise FeedlineError(callers.ACCELERATE_REFUSAL)

    def state_dict(self) -> dict[str, str]:
        """The Loader's state as one string, which no checkpointer can take apart."""
        return {_STATE_KEY: json.dumps(self._stream.state())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also takes a state of the Loader itself."""
        if isinstance(state, Mapping) and isinstance(text := state.get(_STATE_KEY), str):
            state = decode_json(text.encode(), "The data state")
        self._loader.load_state_dict(state)

    def _next_step(self) -> list[Microbatch]:
        batch = self._stream.hold_next(self._loader)
        if batch is None:
            raise StopIteration
        rows = len(batch["source"])
        count = rows // (self._microbatch_size or rows)
        return self._format.split(batch, count, self._stream.settings.world_size)


def _refuse_lightning() -> Microbatch:
    raise FeedlineError(callers.LIGHTNING_FAULT)
