"""What counts as an array, and what happens to a call whose arguments cannot be used."""

import array
import ctypes
import mmap

import numpy as np
import pytest
from api_support import DLPackOnly, LengthInElements, on_ranks, outcomes

import colligo


def read_only(data):
    data.flags.writeable = False
    return data


def test_the_standard_librarys_buffers_are_written_in_place():
    def rank_main(world):
        numbers = [world.rank + 1, 10 * world.rank]
        mapped = mmap.mmap(-1, 2)
        mapped.write(bytes(numbers))
        buffers = [
            bytearray(numbers),
            array.array("d", numbers),
            array.array("q", numbers),
            memoryview(array.array("h", [99, *numbers]))[1:],
            (ctypes.c_float * 2)(*numbers),
            mapped,
        ]
        for buffer in buffers:
            world.all_reduce(buffer)
        return [list(buffer[:]) for buffer in buffers]

    assert on_ranks(2, rank_main) == [[[3, 10]] * 6] * 2


def test_a_buffer_that_gives_its_length_in_elements_is_reduced_whole() -> None:
    class Exporter(LengthInElements):
        def __init__(self, array: np.ndarray) -> None:
            self.array = array

    def rank_main(world: colligo.Group) -> np.ndarray:
        data = np.arange(24.0).reshape(4, 6) + 100 * world.rank
        world.all_reduce(Exporter(data))
        return data

    for result in on_ranks(2, rank_main):
        np.testing.assert_array_equal(result, 2 * np.arange(24.0).reshape(4, 6) + 100)


def test_read_only_memory_serves_wherever_it_is_only_read():
    def rank_main(world):
        rank = world.rank
        word = b"root" if rank == 0 else bytearray(4)
        world.broadcast(word)
        total = np.zeros(2)
        world.all_reduce(DLPackOnly(read_only(np.array([1.0, rank]))), out=total)
        off_root = np.array([rank + 5])
        world.reduce(read_only(off_root) if rank else off_root)
        both = bytearray(4)
        world.all_gather(both, b"ab" if rank else b"cd")
        return bytes(word), total.tolist(), off_root[0], bytes(both)

    assert on_ranks(2, rank_main) == [(b"root", [2, 1], 11, b"cdab"), (b"root", [2, 1], 6, b"cdab")]


def test_scalars_matrices_records_and_text_move():
    def samples(seed):
        return [
            np.array(seed + 0.5),
            np.arange(6).reshape(2, 1, 3) * seed,
            np.arange(6).reshape(6, 1).T * seed,
            np.array([(seed, 2.5)], [("OPz", "i2"), ("y", "f8")]),
            np.array([f"é{seed}"]),
            np.array([seed / 3], np.longdouble),
            np.zeros((0, 3), order="F"),
        ]

    def rank_main(world):
        for mine, roots in zip(samples(world.rank), samples(1), strict=True):
            world.broadcast(mine, 1)
            np.testing.assert_array_equal(mine, roots, strict=True)

    on_ranks(2, rank_main)


@pytest.mark.parametrize("count", [3, 100_001])
def test_an_array_need_not_be_aligned(count):
    def rank_main(world):
        data = np.frombuffer(bytearray(8 * count + 1), "f8", offset=1)
        data[:] = np.arange(count) + world.rank
        world.all_reduce(data)
        np.testing.assert_array_equal(data, 2 * np.arange(count) + 1)

    on_ranks(2, rank_main)


def test_a_numpy_array_is_checked_afresh_when_its_dtype_has_been_seen_before():
    def rank_main(world):
        for dtype in ["i8", "f8", "q", "u8", "f8", "i8"]:
            for shape in [(), (3,), (2, 3), (1, 2, 1, 2, 3)] * 2:
                expected = np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)
                data = np.array(expected + world.rank, dtype)
                world.all_reduce(data)
                np.testing.assert_array_equal(data, 2 * expected + 1)
        for unusable in (read_only(np.zeros(2)), np.zeros(2, ">f8")):
            with pytest.raises(colligo.InvalidArgument):
                world.all_reduce(unusable)
        with pytest.raises(colligo.Mismatch):
            world.all_reduce(np.zeros((2, 3) if world.rank else (3, 2)))

    on_ranks(2, rank_main)


def test_bfloat16_comes_through_dlpack():
    def bits(values):
        return (np.array(values, "f4").view("u4") >> 16).astype("u2")

    def rank_main(world):
        data = bits([1.5, -3, 256] if world.rank else [2, 0.25, 3])
        world.all_reduce(DLPackOnly(data, code=4))
        return data.tolist()

    assert on_ranks(2, rank_main) == [bits([3.5, -2.75, 260]).tolist()] * 2  # 259 rounds to even.


@pytest.mark.parametrize("fields", [{"byte_offset": 16}, {"device_type": 3}, {"device_type": 11}], ids=str)
def test_dlpack_offsets_and_pinned_host_memory(fields):
    def rank_main(world):
        data = DLPackOnly(np.arange(3) + world.rank, **fields)
        world.all_reduce(data)
        return data.array.tolist(), data.streams

    assert on_ranks(2, rank_main) == [([1, 3, 5], [None])] * 2


@pytest.mark.parametrize(("device_type", "stream", "name"), [(2, 1, "cuda"), (10, 0, "hip"), (14, None, "xpu")])
def test_host_memory_that_claims_to_be_on_a_device_is_refused(device_type, stream, name):
    def rank_main(world):
        data = DLPackOnly(np.arange(3.0), device_type=device_type)
        with pytest.raises(colligo.Error, match=f"(?i)device|driver|{name}"):
            world.all_reduce(data)
        return data.streams

    assert on_ranks(2, rank_main) == [[stream]] * 2


class Unwilling:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        raise BufferError("detach it first")


def refusals():
    """Each is (error, words of its message, method, arguments, options)."""
    good, pair = np.zeros(4), np.zeros(8)
    unusable = [
        (ValueError, "overlap each other", np.lib.stride_tricks.as_strided(good, (4,), (0,))),
        (ValueError, "overlap each other", np.lib.stride_tricks.as_strided(good, (2, 3), (8, 8))),
        (ValueError, "on a device and is not contiguous", DLPackOnly(pair[::2], device_type=2)),
        (ValueError, "byte order", good.astype(">f8")),
        (ValueError, "byte order", (ctypes.c_int32.__ctype_be__ * 2)()),
        (ValueError, "read-only", b"abcd"),
        (ValueError, "read-only", read_only(np.zeros(4))),
        (ValueError, "read-only", DLPackOnly(read_only(np.zeros(4)))),
        (ValueError, "read-only", DLPackOnly(good, flags=2)),
        (ValueError, "objects or pointers", np.array([None])),
        (ValueError, "objects or pointers", np.zeros(1, [("x", "i8"), ("y", "O")])),
        (ValueError, "objects or pointers", (ctypes.c_void_p * 2)()),
        (ValueError, "does not lend", np.zeros(2, "datetime64[s]")),
        (ValueError, "detach it first", Unwilling()),
        (ValueError, "kind of device", DLPackOnly(good, device_type=8)),
        (ValueError, "whole bytes", DLPackOnly(good, bits=4)),
        (ValueError, "DLPack 0 or 1", DLPackOnly(good, major=2)),
        (ValueError, "bytes", np.array(["text"])),
        (TypeError, "not list", [1.0, 2.0]),
        (TypeError, "not NoneType", None),
        (TypeError, "not str", "text"),
    ]
    return [
        *((error, words, "all_reduce", (data,), {}) for error, words, data in unusable),
        (ValueError, 'unknown op "mean".*avg', "all_reduce", (good, "mean"), {}),
        (ValueError, "read-only", "broadcast", (np.float32(1), 2), {}),
        (TypeError, "not float", "all_reduce", (1.0,), {"out": good}),
        (TypeError, "op must be", "all_reduce", (good, np.add), {}),
        (ValueError, "bit_or", "all_reduce", (good, "bit_or"), {}),
        (ValueError, "for int64.*is float64", "all_reduce", (good, colligo.Reduction.custom(np.add, int)), {}),
        (ValueError, "out is read-only", "all_reduce", (good,), {"out": bytes(32)}),
        (ValueError, "overlap", "all_reduce", (pair[:4],), {"out": pair[1:5]}),
        (TypeError, "root must be an int", "broadcast", (good, 0.0), {}),
        (TypeError, "root must be an int", "broadcast", (good, True), {}),
        (ValueError, "root", "broadcast", (good, 2), {}),
        (ValueError, "root", "broadcast", (good, 2**32), {}),
        (TypeError, "timeout", "barrier", (), {"timeout": "1"}),
        (ValueError, "timeout", "barrier", (), {"timeout": -1}),
        (ValueError, "timeout", "barrier", (), {"timeout": float("nan")}),
        (ValueError, "empty list", "all_gather", ([], good), {}),
        (ValueError, r"output\[1\] overlaps another", "all_gather", ([pair[:4], pair[::2]], good), {}),
        (ValueError, "own counts", "all_gather", ([pair[:4], pair[4:]], good), {"counts": [4, 4]}),
        (ValueError, "count", "all_gather", (pair, good), {"counts": [12, -4]}),
        (ValueError, "count", "all_gather", (pair, good), {"counts": []}),
        (ValueError, "count|block", "all_gather", (pair, good), {"counts": [4, 5]}),
        (TypeError, "counts", "all_gather", (pair, good), {"counts": 4}),
    ]


@pytest.mark.parametrize("suffix", ["", "_async"])
def test_a_call_that_all_ranks_refuse_leaves_the_group_alive(suffix):
    def rank_main(world):
        for turn, (error, words, method, args, options) in enumerate(refusals()):
            with pytest.raises(error, match=words) as caught:
                getattr(world, method + suffix)(*args, **options).wait()
            assert isinstance(caught.value, colligo.InvalidArgument)
            assert isinstance(caught.value, TypeError) == (error is TypeError)
            data = np.array([turn + world.rank])
            world.all_reduce(data)
            assert data[0] == 2 * turn + 1

    on_ranks(2, rank_main)


@pytest.mark.parametrize(
    "refused",
    [
        lambda world: world.all_reduce(np.zeros(2, ">f8")),
        lambda world: world.all_reduce_async([0.0, 0.0]),
        lambda world: world.all_reduce(np.zeros(2), timeout=[]),
        lambda world: world.split("red"),
    ],
)
def test_a_call_that_one_rank_refuses_still_takes_its_turn(refused):
    def rank_main(world):
        if world.rank == 1:
            with pytest.raises(colligo.Error):
                refused(world)
        with pytest.raises(colligo.Mismatch) as caught:
            world.all_reduce(np.zeros(2))
        return caught.value.culprits

    assert on_ranks(3, rank_main) == [[1]] * 3


def test_a_refused_message_loses_nothing():
    def rank_main(world):
        if world.rank == 0:
            with pytest.raises(ValueError, match="byte order"):
                world.send(np.zeros(2, ">f8"), 1)
            with pytest.raises(TypeError, match="destination"):
                world.send(b"abc", None)
            world.send(b"abc", 1)
            return world.barrier()
        for data, source in [(b"xyz", 0), (bytearray(2), 0), (np.zeros(3, "i4"), 0), (bytearray(3), -1)]:
            with pytest.raises(ValueError):
                world.recv(data, source)
        data = bytearray(3)
        world.recv(data, 0)
        world.barrier()
        return data

    assert on_ranks(2, rank_main)[1] == b"abc"


def test_torch_tensors_come_through_dlpack():
    def importer(_):  # In a process of its own, so that the other tests fork a small one.
        import torch

        def rank_main(world):
            for dtype in (torch.bfloat16, torch.float16, torch.complex64, torch.int16):
                whole = torch.arange(6).to(dtype) * (world.rank + 1)
                world.all_reduce(whole[2:].view(2, 2))
                assert whole.tolist() == [0, world.rank + 1, 6, 9, 12, 15]
            small = torch.tensor([world.rank + 0.5]).to(torch.float8_e5m2)
            world.broadcast(small, 1)
            assert small.float().item() == 1.5
            turned = (torch.arange(6.0) * (world.rank + 1)).view(2, 3).T
            world.all_reduce(turned)
            assert turned.tolist() == [[0, 9], [3, 12], [6, 15]]
            for unusable in (torch.ones(2, requires_grad=True), torch.tensor([1j]).conj()):
                with pytest.raises(ValueError, match=r"detach|conjugate"):
                    world.all_reduce(unusable)
            with pytest.raises(ValueError, match="resolve_neg"):
                world.all_reduce(torch.tensor([1j]).conj().imag)

        return on_ranks(2, rank_main)

    assert outcomes(1, importer) == [[None, None]]
