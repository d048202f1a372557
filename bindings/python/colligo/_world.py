"""The process's default group, and the functions around it."""

import threading
from collections.abc import Iterable
from typing import NoReturn, cast

from colligo import _arguments, _core, _override
from colligo._arguments import Seconds
from colligo._devices import Binding
from colligo._errors import Error
from colligo._group import Group, init
from colligo._store import Store


def _not_initialised() -> NoReturn:
    raise Error("call colligo.init_process_group() first")


class _Alone:
    """Stands in for the world's `_core.Group` before init."""

    rank = local_rank = 0
    size = 1
    on_one_host = True
    name = "world"

    def __init__(self) -> None:
        self.members = [0]
        self.completed_calls: list[int] = []
        self.newcomers: list[int] = []

    def run(self, kind: int, *_: object) -> None:
        if kind != _core.BARRIER:
            _not_initialised()

    def check(self) -> None:
        """Nothing has failed."""

    def shutdown(self) -> None:
        """There is nothing to leave."""

    def __getattr__(self, name: str) -> NoReturn:
        _not_initialised()


class _World(Group):
    """One object for the life of the process, so that `from colligo import WORLD` works before init."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        """Returns to the state before init. A forked child also calls this, to start a job of its own."""
        self._joining = threading.Lock()
        self._backend = "auto"
        self._address: tuple[str, int] | None = None
        self._binding = Binding("xpu", None)
        self._core = cast(_core.Group, _Alone())
        vars(self).pop("_store", None)

    @property
    def store(self) -> Store:
        return self._store if is_distributed() else _not_initialised()

    def _successor(self, core: _core.Group) -> Group:
        self._core = core
        return self

    def shutdown(self) -> None:
        """As for any group. Afterwards, all is as before `init_process_group`, which may be called again."""
        try:
            super().shutdown()
        finally:
            self._reset()


_world = _World()

WORLD: Group = _world
"""The group of all ranks. Before `init_process_group`, it is rank 0 of 1 and can make no call but a barrier.

Its `shrink` and `regrow` change it in place, and with it `get_rank`, `get_world_size` and the ranks of `new_group`.
"""


def init_process_group(
    master_ip: str | None = None,
    port: int | None = None,
    world_size: int | None = None,
    rank: int | None = None,
    device: int | None = None,
    backend: str = "auto",
    device_type: str = "xpu",
    *,
    timeout: Seconds | None = None,
) -> None:
    """Performs the rendezvous with the job's other ranks, and makes `WORLD` their group.

    Whatever is left out comes from the launcher; without one, the process is rank 0 of 1.

    Args:
        master_ip: Where rank 0 serves the job's store, with `port`.
        port: From 1 to 65535.
        world_size: The number of ranks.
        rank: This process's rank.
        device: The index of this rank's device; by default its local rank, modulo the number of devices.
        backend: One of `available_backends()`.
        device_type: "cpu", "cuda" (or "gpu"), "hip" (or "rocm"), or "xpu": the best device present, else the CPU.
        timeout: The limit for init and for each call; by default `COLLIGO_TIMEOUT` seconds, or else 30 minutes.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value.
        Error: `WORLD` is initialised already, or the rendezvous failed.
    """
    address = None if master_ip is None else _arguments.text("master_ip", master_ip)
    size = _arguments.optional_integer("world_size", world_size, 1)
    with _world._joining:
        if is_distributed():
            raise Error("init_process_group was already called; call WORLD.shutdown() before another")
        group = init(
            rank=rank,
            size=size,
            address=address,
            port=port,
            timeout=timeout,
            backend=backend,
            device=device,
            device_type=device_type,
        )
        _world._backend = backend
        _world._address = None if port is None else (address or "127.0.0.1", int(port))
        Group.__init__(_world, group._core, group._binding, group._store)


def is_distributed() -> bool:
    """Whether `init_process_group` has been called."""
    return isinstance(_world._core, _core.Group)


def get_rank() -> int:
    """This process's rank in `WORLD`; 0 before init."""
    return _world.rank


def get_world_size() -> int:
    """The number of ranks in `WORLD`; 1 before init."""
    return _world.size


def get_backend() -> str:
    """The backend that a call on `WORLD` would ask for now: that of `override_backend`, or else that of init."""
    return _override.current() or _world._backend


def get_store() -> Store:
    """The job's key-value store."""
    return _world.store


def get_store_addr() -> tuple[str, int] | None:
    """The host and port of the job's store; None if it has no port, as under mpirun or in a process alone."""
    host, _, port = _world.store.address.rpartition(":")
    return _world._address or ((host.strip("[]"), int(port)) if host else None)


def new_group(ranks: Iterable[int]) -> Group:
    """The group of these ranks of `WORLD`, numbered in that order: the first is its root. Only they call this."""
    return _world.subgroup(ranks)


def group_barrier(group: Group = WORLD) -> None:
    """Waits until every rank of `group` has arrived. Before init, returns at once."""
    if not isinstance(group, Group):
        raise TypeError(f"group must be a colligo.Group, not {type(group).__name__}")
    group.barrier()
