"""Makes the backend object of a process group."""

import functools
import os
import socket
from collections.abc import Mapping
from datetime import timedelta
from types import ModuleType
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import colligo
from colligo import _override
from colligo.torch import _build

_of_the_world = {"placement_invariant": False}  # What a group gets that is given no options of its own.


@functools.cache
def adapter() -> ModuleType:
    module = _build.load()
    _override.subscribe(module.override_route)
    return module


def create(options: Any, pg_options: object) -> Any:
    """`options` are torch's `_DistributedBackendOptions`."""
    # Torchrun's store outlives a failed attempt, and with it whatever that left half written.
    store = PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), options.store)
    name = _name(options.global_ranks_in_group)
    invariant = _is_placement_invariant(pg_options, is_world=not options.global_ranks_in_group)
    return adapter().create(store, options.group_rank, options.group_size, options.timeout, name, invariant)


def _is_placement_invariant(pg_options: object, is_world: bool) -> bool:
    given = pg_options if isinstance(pg_options, Mapping) else {}  # Anything else is meant for a replaced backend.
    if unknown := [key for key in given if key not in _of_the_world]:
        raise ValueError(f"colligo: unknown pg_options {unknown}; the only one is 'placement_invariant'")
    if is_world:
        _of_the_world.update({"placement_invariant": False, **given})
    return bool({**_of_the_world, **given}["placement_invariant"])


def _name(members: list[int]) -> str:
    """Errors number ranks within their group, so its name says which ranks of the world they are."""
    shown = 16
    return ",".join(map(str, members[:shown])) + (",..." if len(members) > shown else "") or "world"


def meet_under_launcher(timeout: timedelta) -> tuple[Store, int, int]:
    """A store, the rank and the size, for a script that expects MPI to know them."""
    world = colligo.init(timeout=timeout)
    try:
        alone = world.is_single_machine
        host, port, descriptor = "127.0.0.1", 0, None
        if world.rank == 0:
            both = not alone and socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server((host if alone else "", 0), family=family, dualstack_ipv6=both)
            port, descriptor = listener.getsockname()[1], listener.detach()
        name = host if alone else os.environ.get("MASTER_ADDR") or socket.gethostname()
        shared = bytearray(f"{name} {port}".encode().ljust(512))
        world.broadcast(shared, 0)
        name, number = shared.decode().split()
        serves = world.rank == 0
        store = TCPStore(
            host if serves else name, int(number), world.size, serves, timeout, master_listen_fd=descriptor
        )
        return store, world.rank, world.size
    finally:
        world.shutdown()
