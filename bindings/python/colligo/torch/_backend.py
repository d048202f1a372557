"""Makes the backend object of a process group."""

import functools
import os
import socket
from datetime import timedelta
from types import ModuleType
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import colligo
from colligo import _override
from colligo.torch import _build


@functools.cache
def adapter() -> ModuleType:
    module = _build.load()
    _override.subscribe(module.override_route)
    return module


def create(options: Any) -> Any:
    """`options` are torch's `_DistributedBackendOptions`."""
    # Torchrun's store outlives a failed attempt, and with it whatever that left half written.
    store = PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), options.store)
    name = _name(options.global_ranks_in_group)
    return adapter().create(store, options.group_rank, options.group_size, options.timeout, name)


def _name(members: list[int]) -> str:
    """Errors number ranks within their group, so its name says which ranks of the world they are."""
    shown = 16
    return ",".join(map(str, members[:shown])) + (",..." if len(members) > shown else "") or "world"


def meet_under_launcher(timeout: timedelta) -> tuple[Store, int, int]:
    """A store, the rank and the size, for a script that expects MPI to know them."""
    world = colligo.init(timeout=timeout)
    try:
        if not world.is_single_machine:
            raise RuntimeError('colligo stands in for "mpi" on one host only; name "colligo" and use torchrun')
        address = "127.0.0.1"
        if world.rank == 0:
            listener = socket.create_server((address, 0))
            port, descriptor = listener.getsockname()[1], listener.detach()
        else:
            port, descriptor = 0, None
        shared = bytearray(port.to_bytes(2, "little"))
        world.broadcast(shared, 0)
        port = int.from_bytes(shared, "little")
        store = TCPStore(address, port, world.size, world.rank == 0, timeout, master_listen_fd=descriptor)
        return store, world.rank, world.size
    finally:
        world.shutdown()
