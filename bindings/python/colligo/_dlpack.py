"""The consumer's side of the DLPack protocol. The extension reads the capsule."""

import sys
from typing import Any

# DLDeviceType
_CUDA, _ROCM, _CUDA_MANAGED, _ONEAPI = 2, 10, 13, 14


def export(array: Any) -> tuple[object, int, object]:
    """The array's capsule, and the stream that a call on it follows: its address, and the object that keeps it.

    Those are 0 and None for a producer that cannot be asked for its stream.
    """
    if _library_of(array, "torch", "Tensor") and array.is_neg():  # DLPack has no such flag, and torch drops it.
        raise BufferError("it is a lazily negated view; use resolve_neg()")
    device_type, index = array.__dlpack_device__()
    stream, keeper = 0, None
    options = {}
    if device_type in (_CUDA, _CUDA_MANAGED, _ROCM):
        stream, keeper = _current_stream(array, index)
        # The producer orders its work before the stream named here. CUDA's default stream is called 1, and ROCm's 0.
        options["stream"] = stream if device_type == _ROCM else stream or 1
    elif device_type == _ONEAPI:
        stream, keeper = _current_queue(array)
    try:
        return array.__dlpack__(**options, max_version=(1, 0), copy=False), stream, keeper
    except TypeError:  # A producer from before DLPack 1.
        return array.__dlpack__(**options), stream, keeper


def _library_of(array: object, module: str, array_class: str) -> Any:
    library = sys.modules.get(module)
    return library if isinstance(array, getattr(library, array_class, ())) else None


def _current_stream(array: Any, index: int) -> tuple[int, object]:
    """DLPack orders the producer's earlier work, but not its later work. Running on its own stream does both."""
    if torch := _library_of(array, "torch", "Tensor"):
        stream = torch.cuda.current_stream(index)
        return int(stream.cuda_stream), stream
    if cupy := _library_of(array, "cupy", "ndarray"):
        with array.device:
            stream = cupy.cuda.get_current_stream()
        return int(stream.ptr), stream
    return 0, None


def _current_queue(array: Any) -> tuple[int, object]:
    """A `sycl::queue*`. SYCL memory belongs to a context, which DLPack does not carry."""
    if torch := _library_of(array, "torch", "Tensor"):
        stream = torch.xpu.current_stream(array.device)
        return int(stream.sycl_queue), stream
    queue = getattr(array, "sycl_queue", None)
    return (0, None) if queue is None else (int(queue.addressof_ref()), queue)
