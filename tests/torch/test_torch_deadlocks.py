import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks


def receive(rank, _):
    dist.recv(torch.zeros(1), 1 - rank)


def reduce_in_different_groups(rank, groups):
    dist.all_reduce(torch.ones(1), group=groups[rank])


def wait_for_a_call_that_a_worker_runs(rank, groups):
    work = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
    time.sleep(0.1)
    work.wait()


def wait_for_a_future_beside_a_store(rank, groups):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    store.set("key", "value")
    dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True).get_future().wait()


@pytest.mark.parametrize(
    "wait", [receive, reduce_in_different_groups, wait_for_a_call_that_a_worker_runs, wait_for_a_future_beside_a_store]
)
@on_ranks(2)
def test_a_deadlock_is_an_error_without_waiting_for_the_timeout(rank, wait):
    torch.ones(3, requires_grad=True).sum().backward()
    groups = [dist.new_group(timeout=timedelta(minutes=2)) for _ in range(2)]
    with pytest.raises(RuntimeError, match="deadlock of ranks 0-1"):
        wait(rank, groups)


@on_ranks(2)
def test_an_irecv_may_stand_for_longer_than_the_timeout_but_a_wait_may_not(rank):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    plain, with_future = torch.zeros(1), torch.zeros(1)
    work = dist.irecv(plain, 1 - rank, group)
    future = dist.irecv(with_future, 1 - rank, group).get_future()
    time.sleep(3)
    for offset in (10, 20):
        dist.send(torch.tensor([float(offset + rank)]), 1 - rank, group)
    work.wait()
    future.wait()
    assert (plain.item(), with_future.item()) == (11 - rank, 21 - rank)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out after 2 s"):
            dist.irecv(plain, 1, group).wait()
