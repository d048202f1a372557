"""Which device a rank is bound to."""

import functools

from colligo import _arguments, _core
from colligo._errors import InvalidArgument

# What each `device_type` may turn out to be, best first. In a result, "xpu" is Intel's GPU.
_CANDIDATES = {
    "xpu": ("cuda", "hip", "xpu", "cpu"),
    "cpu": ("cpu",),
    "cuda": ("cuda",),
    "gpu": ("cuda",),
    "hip": ("hip",),
    "rocm": ("hip",),
}


class Binding:
    """A rank's choice of device. Drivers load slowly and do not survive a fork, so the default is found late."""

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

    @functools.cached_property
    def _present(self) -> tuple[str, int]:
        for kind in _CANDIDATES[self._device_type]:
            if count := 1 if kind == "cpu" else _core.device_count(kind):
                return kind, count
        raise InvalidArgument(
            f"device_type is {self._device_type!r}, but this process sees no such device or no driver"
        )
