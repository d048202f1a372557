"""The `torch.distributed` backend "colligo". Torch finds it through entry points, so scripts need not import this."""

# Importing torch imports this package, so only the modules that are loaded on demand import torch at their top.

import argparse
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch._C._distributed_c10d import Backend, ProcessGroup, Store

    from colligo import Group


def empty(
    size: int | Sequence[int], dtype: "torch.dtype | None" = None, *, group: "ProcessGroup | None" = None
) -> "torch.Tensor":
    """An uninitialised CPU tensor that peers on this host use directly, which saves collectives a copy.

    It is not a collective. The tensor and its views serve in any group, and may outlive them all. `group` matters only
    if Colligo does not serve the default group.
    """
    from colligo.torch import _sharing

    return _sharing.empty(size, dtype, group)


def share_buckets(model: "torch.nn.Module") -> None:
    """Has each DDP and FSDP2 module in `model` communicate through memory like that of `empty`.

    Call it after wrapping the model, and outside a training step. It is not a collective, and changes no result.
    Buckets on a device stay where they are.
    """
    from colligo.torch import _sharing

    _sharing.share_buckets(model)


def new_backend(store: "Store", rank: int, size: int, timeout: timedelta = timedelta(minutes=30)) -> "Backend":
    """A collective that returns a torch backend for the `size` processes that call it on the same `store`.

    It takes the place of `ProcessGroupGloo(store, rank, size, timeout)`, and needs no default group. `timeout` limits
    the rendezvous, and each call.
    """
    from colligo.torch import _backend

    backend: Backend = _backend.create_standalone(store, rank, size, timeout)
    return backend


def new_store(group: "Group", timeout: timedelta = timedelta(minutes=5)) -> "Store":
    """A collective that returns a new, empty store of torch's, which the group's rank 0 serves on a free port.

    With it, `dist.init_process_group` can follow a `colligo.Group` that shrinks and regrows, whichever rank is lost.
    `timeout` limits the connection to the store, and each wait for a key.
    """
    from colligo.torch import _backend

    # A program that calls this handles failures, under any launcher. So make GPU calls block until they have finished,
    # and not fail after returning.
    os.environ.setdefault("COLLIGO_ON_FAILURE", "continue")
    return _backend.serve_store(group, timeout)


def build_main() -> int:
    """`colligo build-torch`: compiles the adapter unless it is prebuilt or cached, and prints its path."""
    argparse.ArgumentParser(
        prog="colligo build-torch",
        description="Compile the PyTorch adapter for the installed torch now, instead of on first use.",
        epilog="CXX chooses the compiler, and XDG_CACHE_HOME the cache.",
    ).parse_args()
    try:
        from colligo.torch import _build

        print(_build.load().__file__)
    except (ImportError, RuntimeError) as error:
        print(f"colligo build-torch: {error}", file=sys.stderr)
        return 1
    return 0
