"""DLPack arrays on the simulated GPUs, through the Python package."""

import contextlib
import ctypes
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import colligo
from colligo import WORLD

COUNT = 200_001
CUDA = 2  # In DLPack's numbering.


def values(rank):
    return np.arange(COUNT, dtype=np.int64) * 3 + rank


@pytest.mark.parametrize("backend", ["shm", "nccl"])
def test_device_arrays_take_either_route(root, monkeypatch, backend):
    monkeypatch.syspath_prepend(root / "tests/python")
    from api_support import DLPackOnly
    from waiting import eventually

    @colligo.launcher(2, timeout=60)
    def job():
        driver = ctypes.CDLL(root / "build/tests/device-libraries/libcuda.so.1")
        ctypes.CDLL(root / "build/tests/device-libraries/libnccl.so.2")
        assert WORLD.device == f"cuda:{WORLD.rank}"
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(WORLD.rank + 1))

        class Foreign(DLPackOnly):
            def __dlpack_device__(self):
                return CUDA, WORLD.rank

        class OnDevice(Foreign):
            device = contextlib.nullcontext()

        class Stream:
            ptr = 0

            def __init__(self):
                streams.add(self)

        streams = weakref.WeakSet()
        sys.modules["cupy"] = SimpleNamespace(ndarray=OnDevice, cuda=SimpleNamespace(get_current_stream=Stream))

        host = values(WORLD.rank)
        address, size = ctypes.c_void_p(), ctypes.c_size_t(host.nbytes)
        driver.cuMemAlloc_v2(ctypes.byref(address), size)
        driver.cuMemcpyAsync(address, ctypes.c_void_p(host.ctypes.data), size, None)

        def device_array(kind=OnDevice):
            return kind(np.empty_like(host), data=address.value, device_type=CUDA, device_id=WORLD.rank)

        with colligo.override_backend(backend):
            WORLD.all_reduce(device_array())
            data = device_array()
            exported = weakref.ref(data.array)
            work = WORLD.all_reduce_async(data)
            work.wait()
        del data
        eventually(lambda: exported() is None)
        assert streams
        del work
        eventually(lambda: not streams)

        # A producer whose stream is unknown is always staged, so it agrees with a rank that asks for that.
        with colligo.override_backend("shm" if WORLD.rank == 0 else "auto"):
            WORLD.all_reduce(device_array(Foreign), "max")
        with colligo.override_backend("nccl"), pytest.raises(colligo.InvalidArgument, match="streams are known"):
            WORLD.all_reduce(device_array(Foreign))

        sent = WORLD.send_async(device_array(), 1 - WORLD.rank)
        WORLD.recv(host)
        sent.wait()
        with pytest.raises(colligo.InvalidArgument, match="is given as host memory, but is cuda device memory"):
            WORLD.all_reduce(DLPackOnly(host, data=address.value))
        return host

    for result in job():
        np.testing.assert_array_equal(result, 2 * (values(0) + values(1)))
