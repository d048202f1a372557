"""The consumer's side of the DLPack protocol. The extension reads the capsule."""

import sys
from typing import Any

# DLDeviceType
_CUDA, _ROCM, _CUDA_MANAGED, _ONEAPI = 2, 10, 13, 14

# As `stream`, this asks the producer for no synchronisation. A call on the producer's own stream needs none.
_NO_SYNCHRONISATION = -1


def is_device_array(array: Any) -> bool:
    """Whether an object that also has the buffer protocol is in a device's memory, such as managed memory."""
    # Use the buffer protocol for CuPy's system memory, which CuPy reports as device memory but the driver does not
    # know. Exporting that buffer waits for the stream.
    if _library_of(array, "cupy", "ndarray") and getattr(array.data.mem, "identity", None) == "SystemMemory":
        return False
    return array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED, _ROCM, _ONEAPI)


def export(array: Any) -> tuple[object, int, object]:
    """Returns the array's capsule, the address of the stream for its call, and the object that keeps that stream alive.

    DLPack orders the producer's earlier work, but not its later work. Running on its own stream does both. The address
    and the object are 0 and None for a producer that cannot be asked for its stream.
    """
    if torch := _library_of(array, "torch", "Tensor"):
        return _export_tensor(torch, array)
    if cupy := _library_of(array, "cupy", "ndarray"):
        with array.device:
            stream = cupy.cuda.get_current_stream()
            return _capsule(array, stream=_NO_SYNCHRONISATION), int(stream.ptr), stream
    device_type = array.__dlpack_device__()[0]
    if device_type in (_CUDA, _CUDA_MANAGED, _ROCM):
        # The producer orders its work before the stream named here. CUDA's default stream is called 1, and ROCm's 0.
        return _capsule(array, stream=0 if device_type == _ROCM else 1), 0, None
    # SYCL memory belongs to a context, which DLPack does not carry, so the address is that of a `sycl::queue`.
    if device_type == _ONEAPI and (queue := getattr(array, "sycl_queue", None)) is not None:
        return _capsule(array), int(queue.addressof_ref()), queue
    return _capsule(array), 0, None


def _export_tensor(torch: Any, tensor: Any) -> tuple[object, int, object]:
    """Exports a torch tensor with its device current, because torch exports only from the current GPU."""
    if tensor.is_neg():  # DLPack has no such flag, and torch drops it.
        raise BufferError("it is a lazily negated view; use resolve_neg()")
    device = tensor.device
    if device.type == "cuda":
        with torch.cuda.device(device.index):
            stream = torch.cuda.current_stream(device.index)
            return _capsule(tensor, stream=_NO_SYNCHRONISATION), int(stream.cuda_stream), stream
    if device.type == "xpu":
        with torch.xpu.device(device.index):
            stream = torch.xpu.current_stream(device.index)
            return _capsule(tensor), int(stream.sycl_queue), stream
    return _capsule(tensor), 0, None


def _capsule(array: Any, **options: int) -> object:
    try:
        return array.__dlpack__(**options, max_version=(1, 0), copy=False)
    except TypeError:  # A producer from before DLPack 1.
        return array.__dlpack__(**options)


def _library_of(array: object, module: str, array_class: str) -> Any:
    library = sys.modules.get(module)
    return library if isinstance(array, getattr(library, array_class, ())) else None
