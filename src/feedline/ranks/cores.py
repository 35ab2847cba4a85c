"""How many of the machine's cores are this rank's to use."""

import contextlib
import math
import os

from feedline.ranks.launch import find_launch


def usable_cores() -> int:
    """The cores of this task: what it is bound to, or its share where ranks are not bound."""
    machine_cores = os.cpu_count() or 1
    task_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine_cores
    if (given := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit():
        task_cores = min(task_cores, int(given))
    launch = find_launch()
    local_ranks = launch.local_size if launch else 1
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's ranks share the cores of one task
        task_cores //= local_ranks
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())  # a container's limit
        machine_cores = min(machine_cores, math.ceil(quota / period))
    return max(min(task_cores, machine_cores // local_ranks), 1)
