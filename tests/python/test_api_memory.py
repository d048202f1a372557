"""Arrays from `Group.allocate`."""

from pathlib import Path

import numpy as np
import pytest
from api_support import on_ranks

import colligo


def is_shared(address):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:colligo" in line]
    return any(address in range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines)


@pytest.fixture
def alone():
    group = colligo.init(rank=0, size=1, device_type="cpu")
    yield group
    group.shutdown()


@pytest.mark.parametrize("dtype", [float, "int16", "c8", [("a", "u1"), ("b", "f4")], ("f4", (2, 2))], ids=str)
@pytest.mark.parametrize("shape", [5, np.int64(5), (), (2, 3000), [4, 0]], ids=repr)
def test_an_allocated_array_is_like_numpys_zeros(alone, shape, dtype):
    array, zeros = alone.allocate(shape, dtype), np.zeros(shape, dtype)
    assert (array.shape, array.dtype, array.tobytes()) == (zeros.shape, zeros.dtype, zeros.tobytes())
    assert array.flags.writeable and array.flags.c_contiguous and is_shared(array.ctypes.data)


def test_the_memory_lasts_as_long_as_its_last_view(alone):
    view = alone.allocate(10_000)[5000:]
    alone.shutdown()
    view[:] = 7
    assert view.sum() == 35_000 and is_shared(address := view.ctypes.data)
    del view
    assert not is_shared(address)


def test_only_some_ranks_need_pass_an_allocated_array():
    values = np.arange(300_000)

    def rank_main(world):
        array = (world.allocate if world.rank else np.zeros)(len(values), values.dtype)
        array += values * (world.rank + 1)
        world.all_reduce_async(array[1000:]).wait()
        return array

    for rank, array in enumerate(on_ranks(3, rank_main)):
        assert np.array_equal(array, values * np.where(values < 1000, rank + 1, 6))


@pytest.mark.parametrize(
    ("error", "reason", "arguments"),
    [
        (colligo.InvalidArgument, "shape must be at least 0, not -1", [(2, -1)]),
        (TypeError, "shape must be an int, not float", [2.0]),
        (colligo.InvalidArgument, "plain data", [1, object]),
        (colligo.InvalidArgument, "byte order", [1, np.dtype("f4").newbyteorder()]),
        (TypeError, "not understood", [1, "float33"]),
        (colligo.InvalidArgument, "exceed this host's", [1 << 50]),
        (colligo.InvalidArgument, "size in bytes must be at most", [(1 << 40, 1 << 40)]),
    ],
)
def test_bad_arguments_are_refused_by_name(alone, error, reason, arguments):
    with pytest.raises(error, match=reason):
        alone.allocate(*arguments)
