"""Patches `dist.shrink_group` to build a correct group around a Colligo backend. Other backends are unaffected."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from colligo.torch._name import NAME

c10d: Any = torch.distributed.distributed_c10d


@functools.cache
def mend() -> None:
    _wrap("_create_shrunk_process_group", _create)
    _wrap("_finalize_shrunk_group", _finalize)


def _wrap(name: str, ours: Callable[..., Any]) -> None:
    if original := getattr(c10d, name, None):
        setattr(c10d, name, functools.partial(ours, original))


def _create(original: Callable[..., Any], backend: Any, ranks: list[int], about: dict[str, Any], *rest: Any) -> Any:
    """Rebuilds the new group with the backend registered as CUSTOM, for all of its devices.

    Torch registers it for only one device, and as Gloo or NCCL, to which DDP would then cast it. It also opens a new
    connection to the store, whose server may be the rank that was lost.
    """
    if backend.name() != NAME:
        return original(backend, ranks, about, *rest)
    draft = original(backend, ranks, {**about, "store": torch._C._distributed_c10d.HashStore()}, *rest)
    store = c10d.PrefixStore(f"{draft.group_name}/", about["store"])
    group = c10d.ProcessGroup(store, backend.rank(), backend.size())
    kind = c10d.ProcessGroup.BackendType.CUSTOM
    for device, name in c10d.BackendConfig(about["backend_config"]).get_device_backend_map().items():
        if name == NAME:
            group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(kind)
    group.bound_device_id = draft.bound_device_id
    group._set_group_name(draft.group_name)
    group._set_group_desc(draft.group_desc)
    c10d._world.pg_backend_config.pop(draft, None)
    return group


def _finalize(original: Callable[..., Any], about: dict[str, Any], excluded: set[int], backend: Any, *rest: Any) -> Any:
    """Corrects the new group's rank map, and attaches the flight recorder, which torch omits.

    Torch treats `excluded` as global ranks, which would give calls the wrong root.
    """
    before = c10d.get_process_group_ranks(about["process_group"])
    group = original(about, excluded, backend, *rest)
    if backend.name() != NAME:
        return group
    left = [member for rank, member in enumerate(before) if rank not in excluded]
    members = list(range(backend.size())) if about["is_default_group"] else left
    c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    if hasattr(c10d, "_maybe_attach_flight_recorder"):
        c10d._maybe_attach_flight_recorder(group, c10d.BackendConfig(NAME), members)
    return group
