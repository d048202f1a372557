"""The entry points that torch calls. `autoload` runs at every `import torch`, so it does little and cannot fail."""

import functools
import os
import sys
from datetime import timedelta
from typing import Any

from colligo.torch import _closing
from colligo.torch._name import NAME


def register(name: str = NAME) -> None:
    """Registers the backend with torch. Newer versions of torch call this when a script first uses the name."""
    import torch

    devices = ["cpu", "cuda", *(["xpu"] if torch.version.xpu else [])]
    torch.distributed.Backend.register_backend(name, _create, extended_api=True, devices=devices)
    # Opt out of torch's flight recorder unless the user has enabled it. It doubles the cost of a small call, and
    # Colligo diagnoses hangs itself.
    if not is_recorded():
        getattr(torch.distributed.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", {NAME}).add(NAME)


def is_recorded() -> bool:
    sizes = (os.environ.get(variable) for variable in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return any(size not in (None, "", "0") for size in sizes)


def autoload() -> None:
    import torch

    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    _closing.close_at_exit()
    replaced = {name.strip().lower() for name in os.environ.get("COLLIGO_REPLACE", "").split(",")} - {""}
    finds_entry_points = hasattr(c10d.Backend, "_ensure_backend_registered")
    if replaced or not finds_entry_points:
        register()
        # Remove the plugin entry until the backend is used, because any plugin changes how older versions of torch set
        # up "cpu:gloo".
        del c10d.Backend._plugins[NAME.upper()]
        _intercept_new_groups(c10d, replaced)
    if replaced:
        _stand_in(c10d, replaced)
    if "COLLIGO_STORE" in os.environ:
        from colligo.torch import _store_wait

        _store_wait.watch(c10d)
    if torch.__version__ < "2.16.0.dev0":
        _allow_monitored_barrier(c10d)


def _create(options: Any, pg_options: object) -> Any:
    from colligo.torch import _backend

    return _backend.create(options, pg_options)


def _stand_in(c10d: Any, replaced: set[str]) -> None:
    """Makes the replaced backends look available, and Colligo the default for the CPU and for their devices."""
    for name in replaced - set(c10d.Backend.backend_list):
        register(name)
    defaults = c10d.Backend.default_device_backend_map
    for device in c10d.Backend.backend_capability[NAME]:
        if device == "cpu" or defaults[device] in replaced:
            defaults[device] = NAME
    if "mpi" in replaced:
        c10d._MPI_AVAILABLE = True
    if "gloo" in replaced and c10d.is_gloo_available():
        from colligo.torch import _gloo

        _gloo.replace()


def _default_backend() -> str:
    """What serves a script that names no backend. The accelerator keeps its own backend unless that is replaced."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return NAME
    own = torch.distributed.Backend.default_device_backend_map.get(accelerator.type, NAME)
    return NAME if own == NAME else f"cpu:{NAME},{accelerator.type}:{own}"


def _translate(backend: str, replaced: set[str]) -> str:
    """Rewrites a name, or a list such as "cpu:gloo,cuda:nccl"."""
    if backend == "undefined":
        return _default_backend() if replaced else backend
    pairs = [part.rpartition(":") for part in backend.split(",")]
    names = [NAME if name in replaced else name for _, _, name in pairs]
    if set(names) == {NAME}:
        return NAME
    return ",".join(device + colon + name for (device, colon, _), name in zip(pairs, names, strict=True))


def _intercept_new_groups(c10d: Any, replaced: set[str]) -> None:
    """Wraps the one function that creates every group, to replace backend names before torch looks them up."""
    original = c10d._new_process_group_helper

    @functools.wraps(original)
    def helper(size: int, rank: int, members: list[int], backend: str, store: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = _translate(backend, replaced)
        if NAME not in chosen:
            return original(size, rank, members, backend, store, *args, **kwargs)
        register()
        if size == -1:  # For "mpi", torch passes no store, rank or size.
            from colligo.torch import _backend

            store, rank, size = _backend.meet_under_launcher(kwargs["timeout"])
        group, group_store = original(size, rank, members, chosen, store, *args, **kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, group_store)  # `get_backend` answers what the script asked for.
        return group, group_store

    c10d._new_process_group_helper = helper


def _allow_monitored_barrier(c10d: Any) -> None:
    """Wraps `monitored_barrier`, which in older versions of torch refuses every backend not named "gloo"."""
    original = c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen = c10d.GroupMember.WORLD if group is None else group
        if f"cpu:{NAME}" not in c10d._world.pg_backend_config.get(chosen, ""):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        return chosen.monitored_barrier(c10d.default_pg_timeout if timeout is None else timeout, wait_all_ranks)

    c10d.monitored_barrier = sys.modules["torch.distributed"].monitored_barrier = monitored_barrier  # type: ignore[attr-defined]
