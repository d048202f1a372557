"""Makes `torch.cuda.synchronize()` and its kin wait for Colligo's asynchronous calls, as they do for NCCL's."""

import functools
from collections.abc import Callable

import torch

Synchronize = Callable[[int, Callable[[], None]], None]

# The functions in `torch._C` behind the public ones, and where to ask which device is meant if they are not told.
_FUNCTIONS = {
    "_cuda_synchronize": "_cuda_getDevice",
    "_xpu_synchronize": "_xpu_getDevice",
    "_accelerator_synchronizeDevice": "_accelerator_getDeviceIndex",
}


def extend(synchronize: Synchronize) -> None:
    """The public functions look these up at each call, so this also reaches a script that has imported them already."""
    for name, current_device in _FUNCTIONS.items():
        if original := getattr(torch._C, name, None):
            setattr(torch._C, name, _extended(original, current_device, synchronize))


def _extended(original: Callable[..., None], current_device: str, synchronize: Synchronize) -> Callable[..., None]:
    @functools.wraps(original)
    def extended(*index: int) -> None:
        device = index[0] if index and index[0] >= 0 else getattr(torch._C, current_device)()
        synchronize(device, functools.partial(original, *index))

    return extended
