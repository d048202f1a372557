"""Ranks that share the first GPU. They are forks, so pytest's own process must not have used CUDA."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks

import colligo

MARKS = [
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:ComplexHalf"),
]
LENGTH = 1 << 20
SLOW = 500_000_000  # Clock cycles: about a quarter of a second.


def by_both_routes(size=2, **options):
    def decorate(body):
        @pytest.mark.parametrize("route", ["shm", "nccl"])
        @on_ranks(size, **options)
        @functools.wraps(body)
        def test(rank, route):
            # NCCL takes several ranks on one GPU only if it believes that they are on different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
            torch.cuda.set_device(0)
            with colligo.override_backend(route):
                dist.all_reduce(torch.ones(1, device="cuda"))  # The first call connects, which waits for the device.
                body(rank, route)

        return test

    return decorate


def numbers(rank):
    return torch.arange(LENGTH, device="cuda") % 1000 + 1000.0 * rank


def total():
    return numbers(0) + numbers(1)


def late(values):
    """A tensor that gets these values only after a slow kernel on the current stream."""
    tensor = torch.zeros_like(values)
    torch.cuda._sleep(SLOW)
    return tensor.copy_(values)
