"""Callbacks of futures that make calls of their own, as DDP's communication hooks do."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch_ranks import backend_of, on_ranks


def summed(tensor):
    return dist.all_reduce(tensor, async_op=True).get_future()


@on_ranks()
def test_calls_from_callbacks_take_the_same_place_on_every_rank(rank):
    """All calls look alike, so ranks that ordered them differently would get wrong sums and no error."""
    jitter = random.Random(rank)

    def dawdle():
        time.sleep(jitter.choice([0, 0, 0.0002, 0.002]))

    def stage(label):
        def callback(done):
            dawdle()
            return summed(done.value()[0] + label).wait()

        return callback

    chains = []
    for bucket in range(150):
        chain = summed(torch.tensor([bucket * 1000 + rank]))
        for label in (1, 2):
            dawdle()
            chain = chain.then(stage(label))
        chains.append(chain)
        dawdle()
    for bucket, chain in enumerate(chains):
        assert chain.wait()[0].item() == 3 * (3 * (3 * bucket * 1000 + 3 + 1) + 2)


@on_ranks(2)
def test_a_callback_may_wait_for_calls_made_before_it_was_attached(rank):
    signal = dist.new_group()
    if rank == 1:
        dist.barrier(signal)  # Nothing completes before rank 0 has attached its callbacks.
    futures = [summed(torch.tensor([i + rank])) for i in range(4)]
    works = [dist.all_reduce(last := torch.tensor([10 * rank]), async_op=True)]

    def total(_):
        works[0].wait()
        return sum(future.wait()[0].item() for future in futures) + last.item()

    totals = [future.then(total) for future in futures]
    if rank == 0:
        dist.barrier(signal)
    assert [future.wait() for future in totals] == [1 + 3 + 5 + 7 + 10] * 4


@on_ranks(2)
def test_a_messages_callback_may_wait_for_another_message(rank):
    if rank == 0:
        second = dist.irecv(torch.empty(1), 1, tag=2).get_future()
        first = dist.irecv(torch.empty(1), 1, tag=1).get_future()

        def answer(done):
            dist.send(done.value()[0] + 1, 1)
            return second.wait()[0].item()

        result = first.then(answer)
        dist.barrier()
        assert result.wait() == 80
    else:
        dist.barrier()
        dist.send(torch.tensor([7.0]), 0, tag=1)
        dist.recv(tensor := torch.empty(1), 0)
        dist.send(tensor * 10, 0, tag=2)


@on_ranks(2)
def test_the_future_is_complete_once_wait_returns(rank):
    for step in range(300):
        work = dist.all_reduce(torch.tensor([step + rank]), async_op=True)
        future = work.get_future()
        inner = future.then(lambda _, work=work: work.wait())
        work.wait()
        assert future.value()[0].item() == 2 * step + 1
        assert inner.wait()


@on_ranks(2)
def test_a_callback_that_raises_fails_only_its_own_future(rank):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        summed(torch.ones(1)).then(lambda _: 1 / 0).wait()
    assert summed(torch.tensor([rank + 1])).wait()[0].item() == 3


@on_ranks(2)
def test_a_callback_may_destroy_its_group(rank):
    group = dist.new_group()
    if rank == 1:
        dist.barrier()
    future = dist.all_reduce(torch.tensor([rank + 1]), group=group, async_op=True).get_future()
    result = future.then(lambda done: dist.destroy_process_group(group) or done.value()[0].item())
    if rank == 0:
        dist.barrier()
    assert result.wait() == 3


@on_ranks(2)
def test_destroying_a_group_lets_a_late_callback_make_its_collective(rank):
    group = dist.new_group()
    if rank == 1:
        dist.barrier()
    first = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    dist.all_reduce(torch.ones(2), group=group, async_op=True)
    backend, total = backend_of(group), torch.tensor([rank + 1, 0, 7])
    first.get_future().then(lambda _: time.sleep(0.1) or backend.allreduce([total]).wait())
    if rank == 0:
        dist.barrier()
    dist.destroy_process_group(group)
    assert total.tolist() == [3, 0, 14]
