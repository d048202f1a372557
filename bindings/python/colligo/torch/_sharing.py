"""Tensors, and the buckets of DDP and FSDP2, in memory that peers on the host use directly."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from colligo.torch import _backend
from colligo.torch._name import NAME

_moved: "weakref.WeakKeyDictionary[DistributedDataParallel, list[StorageWeakRef]]" = weakref.WeakKeyDictionary()


def share_buckets(model: torch.nn.Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    wrapped = [module for module in model.modules() if isinstance(module, DistributedDataParallel | FSDPModule)]
    if not wrapped:
        raise ValueError("colligo: share_buckets comes after DistributedDataParallel(model) or fully_shard(model)")
    for module in wrapped:
        if isinstance(module, FSDPModule):
            _share_fsdp(module)
        elif module.device_type == "cpu":
            _share_ddp(module)


def _share_fsdp(module: Any) -> None:
    meshes = {parameter.device_mesh for parameter in module.parameters() if isinstance(parameter, DTensor)}
    if all(mesh.device_type == "cpu" for mesh in meshes):
        for mesh in meshes:
            _host_backend(mesh.get_group(0))
        module.set_allocate_memory_from_process_group_for_comm(True)


def _share_ddp(ddp: DistributedDataParallel) -> None:
    _host_backend(ddp.process_group)
    # Torch's own switch, DDP_DISABLE_COMM_MEM, affects every DDP in the process, and only buckets created later. So use
    # it only if the buckets are new at every step, or if a sparse one keeps the reducer from listing them. Otherwise
    # move the existing buckets.
    embeddings = [module for module in ddp.modules() if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    if getattr(ddp, "lazy_bucket_allocation", False) or any(embedding.sparse for embedding in embeddings):
        os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    elif hasattr(ddp, "reducer") and ddp not in _moved:
        ddp.register_forward_hook(_move_new_buckets)
        _move_new_buckets(ddp)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _move_new_buckets(ddp: DistributedDataParallel, *_: object) -> None:
    """Moves DDP's buckets into shared memory if they are new. DDP rebuilds them in a forward, usually the second."""
    if ddp in _moved and not any(storage.expired() for storage in _moved[ddp]):  # type: ignore[no-untyped-call]
        return
    with _Buckets() as buckets:
        ddp.reducer._get_zeros_like_grad_buckets()
    for storage in buckets.storages:
        _backend.adapter().adopt(storage._cdata)
    _moved[ddp] = [StorageWeakRef(storage) for storage in buckets.storages]  # type: ignore[no-untyped-call]


class _Buckets(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Collects the buckets' storages by intercepting `zeros_like`, the only place where the reducer exposes them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not torch.ops.aten.zeros_like.default:
            return operation(*args, **kwargs or {})
        self.storages.append(args[0].untyped_storage())
        return args[0]  # Nobody reads the zeros.


def empty(size: int | Sequence[int], dtype: torch.dtype | None, group: dist.ProcessGroup | None) -> torch.Tensor:
    like = torch.empty((size,) if isinstance(size, int) else size, dtype=dtype, device="meta")
    backend = _host_backend(dist.distributed_c10d._get_default_group() if group is None else group)
    flat: torch.Tensor = backend.allocate_tensor(like.numel(), dtype=like.dtype, device=torch.device("cpu"))
    return flat.resize_(like.shape)


def _host_backend(group: dist.ProcessGroup) -> Any:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup of which this rank is a member, not {group!r}")
    backend: Any = group._get_backend(torch.device("cpu"))
    if backend.name() != NAME:
        raise ValueError(f'colligo: the group\'s backend for cpu tensors is "{backend.name()}", not "{NAME}"')
    return backend
