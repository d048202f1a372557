"""Collective communication on NumPy arrays and anything else with DLPack or the buffer protocol.

Call `init_process_group()` and use `WORLD`. PyTorch needs no import from here: its backend is called "colligo".
"""

from colligo._backends import available_backends, override_backend
from colligo._core import NO_RANK
from colligo._core import version as __version__
from colligo._errors import Aborted, Error, InvalidArgument, Mismatch, PeerLost, Timeout, Unresponsive
from colligo._group import Group, init
from colligo._launcher import launcher
from colligo._reduction import Reduction
from colligo._store import Store, file_store, tcp_store
from colligo._work import Received, Work, wait_all, wait_any
from colligo._world import (
    WORLD,
    get_backend,
    get_rank,
    get_store,
    get_store_addr,
    get_world_size,
    group_barrier,
    init_process_group,
    is_distributed,
    new_group,
)

__all__ = [
    "NO_RANK",
    "WORLD",
    "Aborted",
    "Error",
    "Group",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "Received",
    "Reduction",
    "Store",
    "Timeout",
    "Unresponsive",
    "Work",
    "__version__",
    "available_backends",
    "file_store",
    "get_backend",
    "get_rank",
    "get_store",
    "get_store_addr",
    "get_world_size",
    "group_barrier",
    "init",
    "init_process_group",
    "is_distributed",
    "launcher",
    "new_group",
    "override_backend",
    "tcp_store",
    "wait_all",
    "wait_any",
]
