"""An error for which the program never asks is printed, and one for which it asks is not."""

import subprocess
import sys

import pytest

WARNING = "nobody waited for a call or a callback that failed"
REFUSED = "group.all_reduce_async(numpy.ones(1), 'bit_and')"
TORCH = (
    "import torch, torch.distributed as dist; dist.init_process_group('colligo', store=dist.HashStore(), rank=0,"
    " world_size=1); work = dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, async_op=True)"
)


def errors_of(statements):
    program = f"import colligo, contextlib, numpy\ngroup = colligo.init(device_type='cpu')\n{statements}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (REFUSED, "bit_and"),
        (f"kept = {REFUSED}", "bit_and"),
        (f"{REFUSED}.then(print)", "bit_and"),
        ("group.barrier_async().then(lambda: 1 / 0)", "ZeroDivisionError"),
        ("group.recv_async(numpy.ones(1)); group.send(numpy.ones(2), 0)", "longer than the buffer"),
        ("for _ in range(9): group.recv_async(numpy.ones(1))\ngroup.abort('enough')", "enough"),
        (f"{TORCH}; del work; dist.barrier()", "bit_and"),
    ],
)
def test_it_is_printed_once(statements, cause):
    errors = errors_of(statements)
    assert errors.count(WARNING) == 1 and cause in errors


@pytest.mark.parametrize(
    "statements",
    [
        f"with contextlib.suppress(colligo.Error): {REFUSED}.wait()",
        f"work = {REFUSED}; group.barrier(); assert work.error",
        "with contextlib.suppress(TypeError): group.all_reduce_async(None)",
        "group.recv_async(numpy.ones(1)).then(print); group.shutdown()",
        f"{TORCH}\nwith contextlib.suppress(RuntimeError): work.wait()",
    ],
)
def test_it_is_not_printed(statements):
    assert WARNING not in errors_of(statements)
