"""Makes the backend object of a process group."""

import functools
import os
import socket
from collections.abc import Mapping
from datetime import timedelta
from types import ModuleType
from typing import Any

from torch._C._distributed_c10d import Backend, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d

import colligo
from colligo import _arguments, _override, _program
from colligo._devices import Binding
from colligo.torch import _build, _closing, _shrinking, _synchronize

_of_the_world = {"placement_invariant": False}  # The default group's options, which other groups inherit.


class _Options(Backend.Options):
    """Options that can be deep-copied, as `dist.split_group` needs. In older versions, torch's own class cannot be."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__("colligo", timeout)

    def __deepcopy__(self, memo: object) -> "_Options":
        return _Options(self._timeout)


@functools.cache
def adapter() -> ModuleType:
    module = _build.load()
    _override.subscribe(module.override_route)
    _synchronize.extend(module.synchronize)
    module.Backend.options = property(lambda self: _Options(self._timeout))
    # Older versions of torch call this on whatever passes for a `ProcessGroupGloo`.
    module.Backend._set_default_timeout = lambda self, timeout: self.set_timeout(timeout)
    return module


def create(options: Any, pg_options: object) -> Any:
    """`options` are torch's `_DistributedBackendOptions`."""
    store = options.store
    _prepare()
    members = options.global_ranks_in_group
    invariant = _is_placement_invariant(pg_options, is_world=not members)
    deferred = getattr(options, "enable_reconfigure", False)  # Older versions lack it.
    if members and not deferred and (world := _world_of(options.store)) is not None:
        return adapter().create_within(world, members, options.timeout, _name(members), invariant)
    backend = adapter().create(
        store, members, options.group_rank, options.group_size, options.timeout, _name(members), invariant, deferred
    )
    # Bind a device for the default group, except under COLLIGO_REPLACE: the backend that the script was written for
    # would not have.
    if not members and not deferred and not os.environ.get("COLLIGO_REPLACE"):
        Binding("xpu", None).bind(backend._local_rank, cupy=False)
    return backend


def create_standalone(store: Store, rank: int, size: int, timeout: timedelta, *, deferred: bool = False) -> Any:
    """Creates a backend that has nothing to do with torch's default group, which need not exist."""
    if not isinstance(store, Store):
        raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a timedelta, not {type(timeout).__name__}")
    size = _arguments.integer("size", size, 1)
    rank = _arguments.integer("rank", rank, 0, size - 1)
    _prepare()
    return adapter().create(PrefixStore("colligo", store), [], rank, size, timeout, "standalone", False, deferred)


def _prepare() -> None:
    _closing.close_groups_with_process()
    _program.declare()
    _shrinking.mend()


def _world_of(store: Any) -> Any:
    """The default group's Colligo backend, if it has one and `store` is part of its store. Otherwise None."""
    world = distributed_c10d.GroupMember.WORLD
    if world is None:
        return None
    default: Any = distributed_c10d._get_default_store()
    if store._underlying_non_prefix_store is not default._underlying_non_prefix_store:
        return None
    backends = (world._get_backend(device) for device in world._device_types)
    return next((one for one in backends if isinstance(one, adapter().Backend) and one._has_members), None)


def _is_placement_invariant(pg_options: object, is_world: bool) -> bool:
    given = pg_options if isinstance(pg_options, Mapping) else {}  # Anything else is meant for a replaced backend.
    if unknown := [key for key in given if key not in _of_the_world]:
        raise ValueError(f"colligo: unknown pg_options {unknown}; the only one is 'placement_invariant'")
    if is_world:
        _of_the_world.update({"placement_invariant": False, **given})
    return bool({**_of_the_world, **given}["placement_invariant"])


def _name(members: list[int]) -> str:
    """Names a group by its members' world ranks, because error messages give ranks within the group."""
    shown = 16
    return ",".join(map(str, members[:shown])) + (",..." if len(members) > shown else "") or "world"


def serve_store(group: colligo.Group, timeout: timedelta) -> Store:
    alone = group.is_single_machine
    serves = group.rank == 0
    host, port = "127.0.0.1", 0
    if serves:
        both = not alone and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server((host if alone else "", 0), family=family, dualstack_ipv6=both)
        port = listener.getsockname()[1]
        store = TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())
    master = os.environ.get("MASTER_ADDR") if group.members[0] == 0 else None
    shared = bytearray(f"{host if alone else master or socket.gethostname()} {port}".encode().ljust(512))
    group.broadcast(shared, 0)
    name, number = shared.decode().split()
    return store if serves else TCPStore(name, int(number), None, False, timeout)


def meet_under_launcher(timeout: timedelta) -> tuple[Store, int, int]:
    """Returns a store, the rank and the size, for a script that asked for "mpi" and so gave torch none of them."""
    world = colligo.init(timeout=timeout, device_type="cpu")
    try:
        return serve_store(world, timeout), world.rank, world.size
    finally:
        world.shutdown()
