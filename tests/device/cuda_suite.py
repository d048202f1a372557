"""CuPy arrays and torch tensors through the Python package, on a real GPU. `tests/device/run cuda` runs this."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import pytest
import torch

import colligo
from colligo import WORLD

COUNT = 300_001
STALL_CYCLES = 200_000_000  # About a tenth of a second.
SPIN = """extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


class CuPy:
    upload = staticmethod(cupy.asarray)
    download = staticmethod(cupy.asnumpy)

    @staticmethod
    def side_stream():
        return cupy.cuda.Stream(non_blocking=True)

    @staticmethod
    def stall():
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(STALL_CYCLES),))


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
        torch.cuda._sleep(STALL_CYCLES)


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


def on_two_ranks(backend: str, body: Callable[[], None]) -> None:
    @colligo.launcher(2, backend=backend, device_type="cuda", timeout=40)
    def job() -> int:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if torch.cuda.device_count() < 2:
            os.environ["NCCL_HOSTID"] = f"host{WORLD.rank}"  # NCCL lets ranks on different hosts share a GPU.
        assert WORLD.device == f"cuda:{cupy.zeros(1).device.id}" == str(torch.zeros(1, device="cuda").device)
        body()
        return WORLD.rank

    assert job() == [0, 1]


by_both_routes = pytest.mark.parametrize("backend", ["shm", "nccl"])


@by_both_routes
@pytest.mark.parametrize("library", [CuPy, Torch])
def test_calls_on_the_default_stream_and_on_another(library: Any, backend: str) -> None:
    def body() -> None:
        for stream in (contextlib.nullcontext(), library.side_stream()):
            with stream:
                every_call(library)
                stream_order(library)

    on_two_ranks(backend, body)


@pytest.mark.parametrize("backend", ["auto", "nccl"])
def test_bfloat16_pinned_memory_and_a_mismatch(backend: str) -> None:
    def body() -> None:
        halves = torch.arange(5, dtype=torch.bfloat16, device="cuda") + WORLD.rank + 1.5
        WORLD.all_reduce(halves)
        assert halves.tolist() == [4, 6, 8, 10, 12]

        pinned = (torch.arange(4) + 10 * WORLD.rank).pin_memory()
        WORLD.all_reduce(pinned)
        assert pinned.tolist() == [10, 12, 14, 16]

        with pytest.raises(colligo.Mismatch, match="on cuda"):
            WORLD.all_reduce(halves if WORLD.rank == 0 else halves.cpu())

    on_two_ranks(backend, body)


@by_both_routes
def test_managed_memory_is_reduced_whole_and_in_the_streams_order(backend: str) -> None:
    """With CUPY_ENABLE_UMP=1, on a machine with HMM or ATS, these arrays also have the buffer protocol."""

    def body() -> None:
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
        assert cupy.zeros(1).data.mem.identity == "ManagedMemory"
        with CuPy.side_stream():
            every_call(CuPy)
            stream_order(CuPy)

    on_two_ranks(backend, body)


@by_both_routes
def test_arrays_that_are_not_on_the_current_device(backend: str) -> None:
    # A child counts them, because counting may start the driver, which does not survive a fork.
    if colligo.launcher(1, device_type="cpu")(torch.cuda.device_count)()[0] < 2:
        pytest.skip("needs two GPUs")

    def body() -> None:
        for library, device in ((CuPy, cupy.cuda.Device), (Torch, torch.cuda.device)):
            with device(1 - WORLD.rank):
                data = library.upload(values(WORLD.rank))
            WORLD.all_reduce(data)
            assert torch.cuda.current_device() == cupy.cuda.runtime.getDevice() == WORLD.rank
            np.testing.assert_array_equal(library.download(data), values(0) + values(1))

    on_two_ranks(backend, body)


def test_min_and_max_keep_a_nan_on_the_vendor_route() -> None:
    def numbers(rank: int) -> np.ndarray:
        """Each is exact in bfloat16. A NaN of either sign meets numbers, infinities and another NaN."""
        result = (np.arange(COUNT) * (3 + 4 * rank) % 251 - 125) / 4
        result[rank::11] = np.inf
        result[rank::13] = -np.inf
        result[rank :: 5 + 2 * rank] = np.nan
        result[rank::17] = -np.nan
        return result

    def body() -> None:
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            for op, reference in (("min", np.minimum), ("max", np.maximum)):
                data = torch.from_numpy(numbers(WORLD.rank)).to(dtype).cuda()
                WORLD.all_reduce(data, op)
                expected = reference(numbers(0), numbers(1))
                np.testing.assert_array_equal(Torch.download(data.double()), expected, f"{op} of {dtype}")

    on_two_ranks("nccl", body)


@pytest.mark.parametrize(("op", "reference"), [("sum", np.add), ("max", np.maximum)])
def test_torchs_graph_replays_calls_on_new_data(op: str, reference: np.ufunc) -> None:
    def body() -> None:
        source = Torch.upload(values(WORLD.rank))
        everyone = torch.zeros(2 * COUNT, device="cuda")
        WORLD.all_reduce(source * 2, op)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = source * 2
            WORLD.all_reduce(doubled, op)
            WORLD.all_gather_async(everyone, source).wait()
            result = doubled + 1
        for factor in (3, -5, 7):
            inputs = [factor * values(rank) for rank in range(2)]
            source.copy_(Torch.upload(inputs[WORLD.rank]))
            graph.replay()
            np.testing.assert_array_equal(Torch.download(result), 2 * reference(*inputs) + 1)
            np.testing.assert_array_equal(Torch.download(everyone), np.concatenate(inputs))

    on_two_ranks("nccl", body)


def test_cupys_graph_replays_a_call_on_new_data() -> None:
    def body() -> None:
        with CuPy.side_stream() as stream:
            data = CuPy.upload(values(WORLD.rank))
            WORLD.all_reduce(data)
            stream.begin_capture()
            WORLD.all_reduce(data)
            graph = stream.end_capture()
            for factor in (3, -5, 7):
                data[:] = CuPy.upload(factor * values(WORLD.rank))
                graph.launch(stream)
                np.testing.assert_array_equal(CuPy.download(data), factor * (values(0) + values(1)))

    on_two_ranks("nccl", body)


def test_a_graph_refuses_staged_calls_and_messages() -> None:
    def body() -> None:
        data = Torch.upload(values(WORLD.rank))
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            data += 1  # Torch warns of an empty graph.
            with pytest.raises(colligo.InvalidArgument, match="graph capture takes only"):
                WORLD.all_reduce(data)
            for message in (WORLD.send, WORLD.recv):
                with pytest.raises(colligo.InvalidArgument, match="graph capture takes only"):
                    message(data, 1 - WORLD.rank)
        WORLD.all_reduce(data)
        np.testing.assert_array_equal(Torch.download(data), values(0) + values(1))

    on_two_ranks("shm", body)
