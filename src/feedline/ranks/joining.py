"""Meeting the other ranks: the one place where torch's process group is made."""

import os
import socket
from datetime import timedelta
from importlib import import_module
from typing import Any

from feedline.errors import FeedlineError, seconds_setting
from feedline.ranks.launch import LOOPBACK, Launch


def rank_timeout() -> timedelta:
    """How long a rank waits for the others."""
    return timedelta(seconds=seconds_setting("FEEDLINE_RANK_TIMEOUT", 600))


def init_process_group(launch: Launch, backend: str) -> None:
    """Meet the other ranks, or say within the time-out that they did not come."""
    try:
        distributed: Any = import_module("torch.distributed")
    except ImportError:
        raise FeedlineError(
            'Running on several ranks needs torch. Install it with: pip install ".[train]"'
        ) from None
    if launch.address is None and launch.meeting_file is None:
        raise FeedlineError("The launcher does not say where rank 0 runs. Set MASTER_ADDR.")
    if _on_one_machine(launch):
        _keep_gloo_on_loopback()
    try:
        distributed.init_process_group(
            backend,
            store=_open_store(distributed, launch),
            rank=launch.rank,
            world_size=launch.world_size,
            timeout=rank_timeout(),
        )
    except (RuntimeError, OSError) as error:
        if launch.meeting_file:
            raise  # the process that started the ranks sees which of them failed, and says so
        raise FeedlineError(
            f"Rank {launch.rank} could not meet the other {launch.world_size - 1} at "
            f"{launch.address}:{launch.port}: {str(error).splitlines()[0]}\n"
            "Set MASTER_ADDR and MASTER_PORT to rank 0's host and a free port, "
            "or FEEDLINE_RANK_TIMEOUT to wait longer."
        ) from None


def _on_one_machine(launch: Launch) -> bool:
    return launch.meeting_file is not None or launch.address in (LOOPBACK, "localhost")


def _keep_gloo_on_loopback() -> None:
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):  # Linux, macOS
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _open_store(distributed: Any, launch: Launch) -> Any:
    """The key-value store through which the ranks find each other."""
    if launch.meeting_file:
        return distributed.FileStore(launch.meeting_file, launch.world_size)
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if serves and _on_one_machine(launch):
        # Left to itself, the store would listen on every address.
        listener = socket.create_server((LOOPBACK, launch.port)).detach()
    store = distributed.TCPStore(
        host_name=launch.address,
        port=launch.port,
        world_size=launch.world_size,
        is_master=serves,
        timeout=rank_timeout(),
        master_listen_fd=listener,
    )
    # torchrun's store outlives a restart of the ranks, and keeps the earlier attempt's keys.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return distributed.PrefixStore(f"feedline/{attempt}", store)
