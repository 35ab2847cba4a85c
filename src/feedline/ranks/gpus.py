"""Which GPU a rank takes. Two ranks never share one."""

from typing import Any

import torch

from feedline.errors import FeedlineError
from feedline.ranks.launch import Launch

_WAYS_OUT = (
    "Start no more ranks on a machine than it has GPUs (under Slurm, give --gpus-per-node as many "
    'as --ntasks-per-node), or train on the CPU with CUDA_VISIBLE_DEVICES="".'
)


def claim_gpu(launch: Launch | None) -> torch.device:
    """Make this rank's GPU the current one."""
    device = torch.device("cuda", _gpu_index(launch, torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device


def _gpu_index(launch: Launch | None, visible_gpus: int) -> int:
    if launch is None:
        return 0
    if launch.meeting_file and launch.local_size > visible_gpus:
        raise FeedlineError(
            f"This machine has {visible_gpus} GPU(s), and each rank needs its own. Lower pipeline "
            'x data_parallel in [parallel], or train on the CPU with CUDA_VISIBLE_DEVICES="".'
        )
    # A scheduler may show each task only its own GPUs. Whether these differ from the other
    # ranks' is known only once the ranks have met, and `check_own_gpu` looks then.
    return launch.local_rank % visible_gpus


def check_own_gpu(launch: Launch, device: torch.device, store: Any) -> None:
    """Enter the GPU's unique id in the ranks' store, unless another rank has."""
    gpu_id = torch.cuda.get_device_properties(device).uuid
    owner = int(store.compare_set(f"gpu/{gpu_id}", "", str(launch.rank)))
    if owner != launch.rank:
        first, second = sorted((owner, launch.rank))
        raise FeedlineError(
            f"Ranks {first} and {second} would share a GPU, and each needs its own. {_WAYS_OUT}"
        )
