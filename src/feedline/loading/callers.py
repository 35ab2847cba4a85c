"""Noticing the libraries that would lose rows or state without a word.

They tell a dataset nothing of what they do to it, so only the call stack shows them.
"""

import inspect
import sys
from types import FrameType
from typing import Any, NamedTuple

from feedline.errors import warn

ACCELERATE_WAY = (
    'Loop over loader.as_torch(format="transformers") or format="feedline" itself, with no '
    "DataLoader, and pass that to accelerator.register_for_checkpointing. For a transformers "
    "Trainer, use feedline.LoaderTrainer."
)
ACCELERATE_REFUSAL = (
    "Accelerate has prepared a DataLoader around a Loader's batches. It would fetch ahead, and "
    f"shard rows that are sharded already. {ACCELERATE_WAY}"
)
LIGHTNING_FAULT = (
    "Lightning fetches ahead of training, so a resumed run would lose a batch or start again at "
    "step 0. Use feedline.LoaderDataModule(recipe)."
)


class Prepared(NamedTuple):
    """What a DataLoader does after `accelerator.prepare`."""

    shards: bool  # it deals the batches out among several processes
    crashes: bool  # on whole batches, with an error that names no way out


def prepared_by_accelerate() -> Prepared | None:
    """None unless one of Accelerate's DataLoaders is calling."""
    frame = _nearest_frame_in("accelerate.data_loader")
    if frame is None:
        return None
    from accelerate import PartialState
    from torch.utils.data import default_convert

    caller: Any = frame.f_locals.get("self")
    kind = frame.f_code.co_qualname.partition(".")[0]
    if kind == "DataLoaderDispatcher" and PartialState().num_processes > 1:
        # It cuts up every value of a batch, and "step" is no tensor.
        return Prepared(shards=True, crashes=caller.collate_fn is default_convert)
    if kind == "IterableDatasetShard":
        return Prepared(shards=True, crashes=caller.batch_size is None)
    return Prepared(shards=False, crashes=False)


def warn_of_accelerates_accumulation() -> None:
    state = sys.modules.get("accelerate.state")
    if state and (steps := state.GradientState().num_steps) > 1:
        warn(
            f"accelerator.backward divides each loss by gradient_accumulation_steps ({steps}), and "
            "these losses are shares of their step's mean already. Leave that option out, and "
            "update when batch.ends_step."
        )


def lightning_is_fetching() -> bool:
    modules = "lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"
    return _nearest_frame_in(*modules) is not None


def warn_of_lightning() -> None:
    if lightning_is_fetching():
        warn(LIGHTNING_FAULT)


def warn_of_distributed_checkpoint() -> None:
    package = "torch.distributed.checkpoint"
    if _nearest_frame_in(f"{package}.state_dict_saver", f"{package}.state_dict_loader"):
        warn(
            "torch.distributed.checkpoint takes this state apart by its keys. It then loses a "
            "policy's memory, and cannot be loaded once a source is added or dropped. Save "
            'loader.as_torch(format="feedline") in its place.'
        )


def _nearest_frame_in(*modules: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame
