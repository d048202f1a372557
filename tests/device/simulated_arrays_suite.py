"""DLPack arrays on the simulated GPUs, through the Python package."""

import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))

from api_support import DLPackOnly
from simulated_arrays import CuPyArray, DeviceArray, Gpus, ManagedArray, SystemArray, Tensor
from waiting import eventually

import colligo
from colligo import WORLD

COUNT = 200_001
LIBRARIES = Path(__file__).parents[2] / "build/tests/device-libraries"

by_both_routes = pytest.mark.parametrize("backend", ["shm", "nccl"])
on_two_ranks = colligo.launcher(2, timeout=60)


def values(rank: int) -> np.ndarray:
    return np.arange(COUNT, dtype=np.int64) * 3 + rank


@by_both_routes
def test_device_arrays_take_either_route(backend: str) -> None:
    @on_two_ranks
    def job() -> np.ndarray:
        gpus = Gpus(LIBRARIES, WORLD.rank)
        assert WORLD.device == f"cuda:{WORLD.rank}"
        data = CuPyArray(gpus, WORLD.rank, values(WORLD.rank))
        with colligo.override_backend(backend):
            WORLD.all_reduce(data)
            work = WORLD.all_reduce_async(data)
            work.wait()
        result, exported = data.download(), weakref.ref(data.array)
        del data
        eventually(lambda: exported() is None)
        assert gpus.streams_in_use
        del work
        eventually(lambda: not gpus.streams_in_use)

        data, host = CuPyArray(gpus, WORLD.rank, values(WORLD.rank)), np.empty_like(result)
        sent = WORLD.send_async(data, 1 - WORLD.rank)
        WORLD.recv(host)
        sent.wait()
        np.testing.assert_array_equal(host, values(1 - WORLD.rank))
        with pytest.raises(colligo.InvalidArgument, match="is given as host memory, but is cuda device memory"):
            WORLD.all_reduce(DLPackOnly(host, data=data.address))
        return result

    for result in job():
        np.testing.assert_array_equal(result, 2 * (values(0) + values(1)))


def test_an_array_whose_stream_is_unknown_is_staged() -> None:
    @on_two_ranks
    def job() -> np.ndarray:
        gpus = Gpus(LIBRARIES, WORLD.rank)
        data = DeviceArray(gpus, WORLD.rank, values(WORLD.rank))
        gpus.synchronize(WORLD.rank)
        with colligo.override_backend("shm" if WORLD.rank == 0 else "auto"):
            WORLD.all_reduce(data, "max")
        with colligo.override_backend("nccl"), pytest.raises(colligo.InvalidArgument, match="streams are known"):
            WORLD.all_reduce(data)
        return data.download()

    for result in job():
        np.testing.assert_array_equal(result, values(1))


@by_both_routes
@pytest.mark.parametrize("kind", [CuPyArray, ManagedArray, Tensor])
def test_a_call_follows_the_stream_of_the_arrays_own_device(kind: type[DeviceArray], backend: str) -> None:
    @on_two_ranks
    def job() -> np.ndarray:
        other = 1 - WORLD.rank
        gpus = Gpus(LIBRARIES, other)
        gpus.stall(WORLD.rank)
        data = kind(gpus, WORLD.rank, values(WORLD.rank))
        with colligo.override_backend(backend):
            WORLD.all_reduce(data)
        assert gpus.current_device() == other
        return data.download()

    for result in job():
        np.testing.assert_array_equal(result, values(0) + values(1))


def test_a_long_message_follows_the_override_and_is_staged_for_an_unknown_stream() -> None:
    def has_loaded_the_vendors_plugin() -> bool:
        return "colligo/nccl.so" in Path("/proc/self/maps").read_text()

    @on_two_ranks
    def job() -> list[bool]:
        gpus = Gpus(LIBRARIES, WORLD.rank)

        def transfer(kind: type[DeviceArray], backend: str) -> bool:
            data = kind(gpus, WORLD.rank, values(WORLD.rank))
            gpus.synchronize(WORLD.rank)
            with colligo.override_backend(backend):
                (WORLD.send if WORLD.rank == 0 else WORLD.recv)(data, 1 - WORLD.rank)
            WORLD.barrier()
            np.testing.assert_array_equal(data.download(), values(0))
            return has_loaded_the_vendors_plugin()

        loaded = [transfer(CuPyArray, "shm"), transfer(DeviceArray, "auto"), transfer(CuPyArray, "auto")]
        transfer(DeviceArray, "nccl")
        return loaded

    assert job() == [[False, False, True]] * 2


def test_cupys_system_memory_is_host_memory() -> None:
    @on_two_ranks
    def job() -> np.ndarray:
        data = SystemArray(Gpus(LIBRARIES, WORLD.rank), WORLD.rank, values(WORLD.rank))
        WORLD.all_reduce(data)
        return data.download()

    for result in job():
        np.testing.assert_array_equal(result, values(0) + values(1))
