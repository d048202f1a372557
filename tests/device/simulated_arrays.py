"""Stand-ins for the arrays of CuPy and torch on the simulated GPUs. They keep those libraries' rules for exporting."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from api_support import DLPackOnly, LengthInElements

CUDA, CUDA_MANAGED = 2, 13  # In DLPack's numbering.
NON_BLOCKING = 1
STALL_MICROSECONDS = 100_000


class Stream:
    """What a library returns as its current stream."""

    def __init__(self, handle: int) -> None:
        self.ptr = self.cuda_stream = handle


class Gpus:
    """The simulated driver, with a current device and a stream on each device. Making one installs the stand-ins."""

    def __init__(self, libraries: Path, current: int) -> None:
        self.driver = ctypes.CDLL(libraries / "libcuda.so.1")
        ctypes.CDLL(libraries / "libnccl.so.2")
        self.driver.cuInit(0)
        self.driver.cuCtxPushCurrent_v2(ctypes.c_void_p(current + 1))
        self.handles: dict[int, ctypes.c_void_p] = {}
        self.streams_in_use: weakref.WeakSet[Stream] = weakref.WeakSet()
        cupy = SimpleNamespace(get_current_stream=lambda: self.current_stream(self.current_device()))
        torch = SimpleNamespace(device=self.device, current_stream=self.current_stream)
        modules: dict[str, Any] = sys.modules
        modules["cupy"] = SimpleNamespace(ndarray=CuPyArray, cuda=cupy)
        modules["torch"] = SimpleNamespace(Tensor=Tensor, cuda=torch)

    def current_device(self) -> int:
        context = ctypes.c_void_p()
        self.driver.cuCtxGetCurrent(ctypes.byref(context))
        return (context.value or 0) - 1

    @contextlib.contextmanager
    def device(self, index: int) -> Iterator[None]:
        self.driver.cuCtxPushCurrent_v2(ctypes.c_void_p(index + 1))
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def handle(self, index: int) -> ctypes.c_void_p:
        if index not in self.handles:
            with self.device(index):
                self.driver.cuStreamCreate(
                    ctypes.byref(self.handles.setdefault(index, ctypes.c_void_p())), NON_BLOCKING
                )
        return self.handles[index]

    def current_stream(self, index: int) -> Stream:
        stream = Stream(self.handle(index).value or 0)
        self.streams_in_use.add(stream)
        return stream

    def stall(self, index: int) -> None:
        with self.device(index):
            self.driver.cuLaunchHostFunc(
                self.handle(index), ctypes.CDLL(None).usleep, ctypes.c_void_p(STALL_MICROSECONDS)
            )

    def copy(self, index: int, to: int, source: int, size: int) -> None:
        with self.device(index):
            arguments = ctypes.c_void_p(to), ctypes.c_void_p(source), ctypes.c_size_t(size)
            assert self.driver.cuMemcpyAsync(*arguments, self.handle(index)) == 0

    def synchronize(self, index: int) -> None:
        event = ctypes.c_void_p()
        with self.device(index):
            self.driver.cuEventCreate(ctypes.byref(event), 0)
            self.driver.cuEventRecord(event, self.handle(index))
            while self.driver.cuEventQuery(event) != 0:
                ctypes.CDLL(None).usleep(200)
            self.driver.cuEventDestroy_v2(event)


class DeviceArray(DLPackOnly):
    """An array of an unknown library. It is filled on its device's stream, and so some time after it is made."""

    device_type = CUDA

    def __init__(self, gpus: Gpus, index: int, values: np.ndarray) -> None:
        address = ctypes.c_void_p()
        with gpus.device(index):
            assert gpus.driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(values.nbytes)) == 0
        self.gpus, self.index, self.values, self.address = gpus, index, values, address.value or 0
        super().__init__(np.zeros_like(values), data=self.address, device_type=self.device_type, device_id=index)
        gpus.copy(index, self.address, values.ctypes.data, values.nbytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device_type, self.index

    def download(self) -> np.ndarray:
        result = np.empty_like(self.values)
        self.gpus.copy(self.index, result.ctypes.data, self.address, result.nbytes)
        self.gpus.synchronize(self.index)
        return result


class CuPyArray(DeviceArray):
    data = SimpleNamespace(mem=SimpleNamespace(identity="Memory"))

    @property
    def device(self) -> contextlib.AbstractContextManager[None]:
        return self.gpus.device(self.index)


class ManagedArray(CuPyArray, LengthInElements):
    """It also has the buffer protocol. What that shows is not the device's memory, so a call that uses it is wrong."""

    device_type = CUDA_MANAGED
    data = SimpleNamespace(mem=SimpleNamespace(identity="ManagedMemory"))


class SystemArray(CuPyArray, LengthInElements):
    """CuPy's array in the host's own memory, for which it still names the GPU as the device."""

    data = SimpleNamespace(mem=SimpleNamespace(identity="SystemMemory"))

    def __init__(self, gpus: Gpus, index: int, values: np.ndarray) -> None:
        DLPackOnly.__init__(self, values, device_type=CUDA, device_id=index)
        self.gpus, self.index = gpus, index

    def download(self) -> np.ndarray:
        return self.array


class Tensor(DeviceArray):
    @property
    def device(self) -> SimpleNamespace:
        return SimpleNamespace(type="cuda", index=self.index)

    def is_neg(self) -> bool:
        return False

    def __dlpack__(self, **options: Any) -> object:
        if self.index != self.gpus.current_device():
            raise BufferError("Can't export tensors on a different CUDA device index.")
        return super().__dlpack__(**options)
