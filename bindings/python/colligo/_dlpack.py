"""The consumer's side of the DLPack protocol. The extension reads the capsule."""

import sys
from typing import Any

# DLDeviceType
_CUDA, _ROCM, _CUDA_MANAGED, _ONEAPI = 2, 10, 13, 14


def export(array: Any) -> tuple[object, int]:
    """The array's capsule, and the address of the stream that a call on it follows: 0 for the default one."""
    device_type, index = array.__dlpack_device__()
    stream = 0
    options = {}
    if device_type in (_CUDA, _CUDA_MANAGED, _ROCM):
        stream = _current_stream(array, index)
        # The producer orders its work before the stream named here. CUDA's default stream is called 1, and ROCm's 0.
        options["stream"] = stream if device_type == _ROCM else stream or 1
    elif device_type == _ONEAPI:
        stream = _current_queue(array)
    try:
        return array.__dlpack__(**options, max_version=(1, 0), copy=False), stream
    except TypeError:  # A producer from before DLPack 1.
        return array.__dlpack__(**options), stream


def _library_of(array: object, module: str, array_class: str) -> Any:
    library = sys.modules.get(module)
    return library if isinstance(array, getattr(library, array_class, ())) else None


def _current_stream(array: Any, index: int) -> int:
    """DLPack orders the producer's earlier work, but not its later work. Running on its own stream does both."""
    if torch := _library_of(array, "torch", "Tensor"):
        return int(torch.cuda.current_stream(index).cuda_stream)
    if cupy := _library_of(array, "cupy", "ndarray"):
        with array.device:
            return int(cupy.cuda.get_current_stream().ptr)
    return 0


def _current_queue(array: Any) -> int:
    """A `sycl::queue*`. SYCL memory belongs to a context, which DLPack does not carry."""
    if torch := _library_of(array, "torch", "Tensor"):
        return int(torch.xpu.current_stream(array.device).sycl_queue)
    return int(array.sycl_queue.addressof_ref()) if hasattr(array, "sycl_queue") else 0
