"""Makes `torch.cuda.synchronize()` and its equivalents wait for Colligo's asynchronous calls, as for NCCL's."""

import functools
from collections.abc import Callable

import torch

Synchronize = Callable[[int, Callable[[], None]], None]

# Maps each synchronize function in `torch._C` to the function that gives the current device, its default.
_FUNCTIONS = {
    "_cuda_synchronize": "_cuda_getDevice",
    "_xpu_synchronize": "_xpu_getDevice",
    "_accelerator_synchronizeDevice": "_accelerator_getDeviceIndex",
}


def extend(synchronize: Synchronize) -> None:
    """Wraps the functions in `torch._C`.

    The public functions look them up at each call, so this also affects a script that has already imported those.
    """
    for name, current_device in _FUNCTIONS.items():
        if original := getattr(torch._C, name, None):
            setattr(torch._C, name, _extended(original, current_device, synchronize))


def _extended(original: Callable[..., None], current_device: str, synchronize: Synchronize) -> Callable[..., None]:
    @functools.wraps(original)
    def extended(*index: int) -> None:
        device = index[0] if index and index[0] >= 0 else getattr(torch._C, current_device)()
        synchronize(device, functools.partial(original, *index))

    return extended
