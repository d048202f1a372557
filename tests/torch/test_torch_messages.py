import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks
from waiting import eventually


def payload(rank, number, length=5):
    return torch.arange(length) + 1000 * rank + 10 * number


@on_ranks(2)
def test_one_tag_keeps_its_order_and_others_overtake(rank):
    lengths = [1, 300_000, 7, 50_000]
    if rank == 0:
        works = [dist.isend(payload(tag, i, n), 1, tag=tag) for tag in range(3) for i, n in enumerate(lengths)]
        for work in works:
            work.wait()
    else:
        for tag in (2, 0, 1):
            for i, n in enumerate(lengths):
                assert dist.recv(tensor := torch.empty(n, dtype=torch.int64), 0, tag=tag) == 0
                assert torch.equal(tensor, payload(tag, i, n))


@on_ranks(4)
def test_recv_from_any_source_names_the_sender_by_its_global_rank(rank):
    group = dist.new_group([1, 2, 3])
    if rank in (1, 3):
        dist.send(payload(rank, 0), 2, group)
        dist.send(payload(rank, 1), 2, group, tag=1)
    if rank == 2:
        tensor, senders = torch.empty(5, dtype=torch.int64), []
        for _ in range(2):
            senders.append(dist.recv(tensor, group=group))
            assert torch.equal(tensor, payload(senders[-1], 0))
            work = dist.irecv(tensor, group=group, tag=1)
            work.wait()
            assert torch.equal(tensor, payload(work._source_rank() + 1, 1))
        assert sorted(senders) == [1, 3]


@on_ranks(2)
def test_a_rank_may_send_to_itself(rank):
    tensor = torch.empty(100_000, dtype=torch.int64)
    calls = [dist.P2POp(dist.isend, payload(rank, 0, 100_000), rank), dist.P2POp(dist.irecv, tensor, rank)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert torch.equal(tensor, payload(rank, 0, 100_000))


@on_ranks(2)
def test_dropped_handles_still_deliver(rank):
    if rank == 0:
        dist.isend(payload(0, 0, 400_000)[::2], 1)
        dist.barrier()
    else:
        dist.barrier()
        tensor = torch.zeros(200_000, 2, dtype=torch.int64)[:, 0]
        dist.irecv(tensor, 0)
        eventually(lambda: torch.equal(tensor, payload(0, 0, 400_000)[::2]))


@on_ranks(2)
def test_messages_pass_a_collective_that_is_waiting(rank):
    if rank == 0:
        work = dist.barrier(async_op=True)
        dist.send(payload(0, 0), 1)
        work.wait()
    else:
        dist.recv(tensor := torch.empty(5, dtype=torch.int64), 0)
        assert torch.equal(tensor, payload(0, 0))
        dist.barrier()


@on_ranks(2)
def test_a_message_that_does_not_fit_is_an_error(rank):
    if rank == 0:
        dist.send(torch.arange(3.0), 1)
        dist.send(torch.arange(4.0), 1)
        return
    with pytest.raises(dist.DistBackendError, match="rank 0 sent 3 elements, but the tensor has 4"):
        dist.recv(torch.empty(4), 0)
    for misfit in (torch.empty(3), torch.empty(4, dtype=torch.int32)):
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.irecv(misfit, 0).get_future().wait()
    dist.recv(tensor := torch.empty(4), 0)
    assert tensor.tolist() == [0, 1, 2, 3]


@on_ranks(2)
def test_ranks_out_of_range_are_refused(rank):
    for call in (dist.group.WORLD.send, dist.group.WORLD.recv):
        for peer in (2, -1):
            with pytest.raises(dist.DistBackendError, match=str(peer)):
                call([torch.ones(1)], peer, 0).wait()


@on_ranks(2)
def test_a_wait_that_times_out_fails_nothing(rank):
    tensor = torch.full((3,), rank + 1.0)
    signal = dist.new_group()
    if rank == 0:
        works = [dist.all_reduce(tensor, async_op=True), dist.irecv(message := torch.empty(2), 1)]
        for work in works:
            start = time.monotonic()
            with pytest.raises(dist.DistBackendError, match="timed out after 30 ms"):
                work.wait(timedelta(milliseconds=30))
            assert time.monotonic() - start >= 0.03
            assert not work.is_completed()
        dist.barrier(signal)
        assert all(work.wait(timedelta(days=365_000)) for work in works)
        assert message.tolist() == [5, 6]
    else:
        dist.barrier(signal)
        dist.all_reduce(tensor)
        dist.send(torch.tensor([5.0, 6.0]), 0)
    assert tensor.tolist() == [3, 3, 3]
