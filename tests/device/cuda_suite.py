"""CuPy arrays and torch tensors through the Python package, on a real GPU. `tests/device/run cuda` runs this."""

import contextlib
import os

import cupy
import numpy as np
import pytest
import torch

import colligo
from colligo import WORLD

COUNT = 300_001


class CuPy:
    upload = staticmethod(cupy.asarray)
    download = staticmethod(cupy.asnumpy)

    @staticmethod
    def side_stream():
        return cupy.cuda.Stream(non_blocking=True)

    @staticmethod
    def stall():
        with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
            Torch.stall()


class Torch:
    @staticmethod
    def upload(values):
        return torch.from_numpy(values).cuda()

    @staticmethod
    def download(tensor):
        return tensor.cpu().numpy()

    @staticmethod
    def side_stream():
        return torch.cuda.stream(torch.cuda.Stream())

    @staticmethod
    def stall():
        torch.cuda._sleep(200_000_000)


def values(rank, count=COUNT):
    return (np.arange(count) % 1009 + 7 * rank + 1).astype(np.float32)


def every_call(library):
    rank, peer = WORLD.rank, 1 - WORLD.rank
    both = np.concatenate([values(0), values(1)])

    def check(array, expected):
        np.testing.assert_array_equal(library.download(array), expected)

    data = library.upload(values(rank))
    WORLD.all_reduce(data, "avg")
    check(data, (values(0) + values(1)) / 2)

    data = library.upload(values(rank))
    everyone = library.upload(np.zeros(2 * COUNT, np.float32))
    WORLD.all_gather_async(everyone, data).wait()
    check(everyone, both)
    WORLD.reduce_scatter(data, [everyone[:COUNT], everyone[COUNT:]])
    check(data, 2 * values(rank))
    WORLD.broadcast(data, 1)
    check(data, 2 * values(1))
    WORLD.all_to_all(everyone, library.upload(both + rank))
    check(everyone, np.concatenate([values(rank), values(rank) + 1]))

    sent = WORLD.send_async(library.upload(values(rank)), peer)
    WORLD.recv(data, peer)
    sent.wait()
    check(data, values(peer))


def stream_order(library):
    """Rank 1's input comes late. The input is dropped at once, and its memory is asked for again."""
    source = library.upload(values(WORLD.rank))
    for factor in (2, 3, 4):
        result = source * 0
        if WORLD.rank == 1:
            library.stall()
        work = WORLD.all_reduce_async(source * factor, out=result)
        litter = source * -1
        work.wait()
        np.testing.assert_array_equal(library.download(result + litter + source), factor * (values(0) + values(1)))


@pytest.mark.parametrize("backend", ["auto", "nccl"])
def test_arrays_on_the_gpu(backend):
    @colligo.launcher(2, backend=backend, device_type="cuda", timeout=60)
    def job():
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if torch.cuda.device_count() < 2:
            os.environ["NCCL_HOSTID"] = f"host{WORLD.rank}"  # NCCL lets ranks on different hosts share a GPU.
        assert WORLD.device == f"cuda:{cupy.zeros(1).device.id}" == str(torch.zeros(1, device="cuda").device)
        for library in (CuPy, Torch):
            for stream in (contextlib.nullcontext(), library.side_stream()):
                with stream:
                    every_call(library)
                    stream_order(library)

        halves = torch.full((5,), WORLD.rank + 1.5, dtype=torch.bfloat16, device="cuda")
        WORLD.all_reduce(halves)
        assert halves.tolist() == [4.0] * 5

        managed = cupy.ndarray(4, np.int32, cupy.cuda.malloc_managed(16))
        managed[:] = WORLD.rank + 1
        WORLD.all_reduce(managed)
        assert managed.tolist() == [3] * 4

        pinned = torch.full((4,), WORLD.rank + 1).pin_memory()
        WORLD.all_reduce(pinned)
        assert pinned.tolist() == [3] * 4

        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            halves += 1
            with pytest.raises(colligo.InvalidArgument, match="graph capture"):
                WORLD.all_reduce(halves)

        with pytest.raises(colligo.Mismatch, match="on cuda"):
            WORLD.all_reduce(halves if WORLD.rank == 0 else halves.cpu())
        return WORLD.rank

    assert job() == [0, 1]
