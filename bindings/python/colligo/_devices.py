"""Which device a rank is bound to."""

import functools
import os
import sys
from typing import Any

from colligo import _arguments, _core
from colligo._errors import InvalidArgument

# The device types that each `device_type` argument allows, best first. As a key, "xpu" means any device; as a
# candidate, it means Intel's GPU.
_CANDIDATES = {
    "xpu": ("cuda", "hip", "xpu", "cpu"),
    "cpu": ("cpu",),
    "cuda": ("cuda",),
    "gpu": ("cuda",),
    "hip": ("hip",),
    "rocm": ("hip",),
}


class Binding:
    """A rank's choice of device.

    The default is resolved only on first use, because drivers load slowly and do not survive a fork.
    """

    _bound_process = 0  # The pid last bound. The default binds each process once, a forked child included.

    def __init__(self, device_type: str, index: int | None) -> None:
        if _arguments.text("device_type", device_type) not in _CANDIDATES:
            raise InvalidArgument(f"unknown device_type {device_type!r}; the types are {', '.join(_CANDIDATES)}")
        self._device_type = device_type
        self._index = _arguments.optional_integer("device", index, 0)
        if device_type != "xpu" or index is not None:
            self.device(0)

    def device(self, local_rank: int) -> str:
        kind, count = self._present
        if kind == "cpu":
            return kind
        if self._index is None:
            return f"{kind}:{local_rank % count}"
        if self._index >= count:
            raise InvalidArgument(f"there is no device {self._index}: this process sees {count} of type {kind}")
        return f"{kind}:{self._index}"

    def bind(self, local_rank: int, *, cupy: bool = True) -> None:
        """Makes the device current in torch and CuPy, if imported. The default never overrides the program's choice."""
        named = self._index is not None
        if self._device_type == "cpu" or (Binding._bound_process == os.getpid() and not named):
            return
        Binding._bound_process = os.getpid()
        if cupy and (library := sys.modules.get("cupy")):
            self._bind_cupy(library.cuda, local_rank)
        if torch := sys.modules.get("torch"):
            for module, kinds in ((torch.cuda, ("cuda", "hip")), (torch.xpu, ("xpu",))):
                # `_lazy_call` runs when torch initialises the device, so a job on host memory never starts a driver. If
                # torch has done so already, skip the default: the program may have chosen device 0, or have tensors
                # there.
                if named or not module.is_initialized():
                    module._lazy_call(functools.partial(self._bind_torch, module, kinds, local_rank, os.getpid()))

    def _bind_cupy(self, cuda: Any, local_rank: int) -> None:
        kind, _, index = self.device(local_rank).partition(":")
        if kind not in ("cuda", "hip"):
            return
        # On CUDA a thread that has chosen or used a device has a context. On HIP, choosing device 0 leaves no trace.
        if self._index is not None or not (cuda.driver.ctxGetCurrent() if kind == "cuda" else cuda.runtime.getDevice()):
            cuda.Device(int(index)).use()

    def _bind_torch(self, module: Any, kinds: tuple[str, ...], local_rank: int, process: int) -> None:
        if process != os.getpid():
            return
        kind, _, index = self.device(local_rank).partition(":")
        world = getattr(sys.modules["torch"].distributed, "group", None)
        chosen = module.current_device() != 0 or getattr(world and world.WORLD, "bound_device_id", None) is not None
        if kind in kinds and (self._index is not None or not chosen):
            module.set_device(int(index))

    @functools.cached_property
    def _present(self) -> tuple[str, int]:
        for kind in _CANDIDATES[self._device_type]:
            if count := 1 if kind == "cpu" else _core.device_count(kind):
                return kind, count
        raise InvalidArgument(
            f"device_type is {self._device_type!r}, but this process sees no such device or no driver"
        )
