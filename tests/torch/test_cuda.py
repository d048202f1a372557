"""Single calls on CUDA tensors, by both routes."""

import os
import signal
import time
from datetime import timedelta

import collective_suite as suite
import pytest
import torch
import torch.distributed as dist
from cuda_ranks import LENGTH, MARKS, by_both_routes, late, numbers, total
from waiting import eventually

import colligo

pytestmark = MARKS


@by_both_routes()
def test_every_layout_shape_and_way_of_waiting(rank, route):
    suite.sweep(suite.MOVING + suite.REDUCING, suite.FORMS, device="cuda")
    suite.sparse_all_reduce("cuda")


@by_both_routes()
def test_every_dtype_and_reduction(rank, route):
    suite.sweep(suite.MOVING, [{"dtype": dtype} for dtype in suite.DTYPES], device="cuda")
    for op, (_, dtypes) in suite.OPS.items():
        calls = suite.REDUCING if op == "SUM" else [suite.all_reduce, suite.reduce_scatter_tensor]
        suite.sweep(calls, [{"dtype": dtype} for dtype in dtypes], op=op, device="cuda")


@by_both_routes()
def test_calls_follow_the_producer_and_precede_the_consumer(rank, route):
    wanted, producer, consumer = total(), torch.cuda.Stream(), torch.cuda.Stream()
    ways = {
        "wait": lambda work, tensor: work.wait() and tensor.clone(),
        "future": lambda work, tensor: work.get_future().wait()[0].clone(),
        "callback": lambda work, tensor: work.get_future().then(lambda done: done.value()[0].clone()).wait(),
    }
    for name, consume in ways.items():
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            tensor = late(numbers(rank))
            work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed(), "the call held the host until the slow kernel had run"
        with torch.cuda.stream(consumer):
            assert torch.equal(consume(work, tensor), wanted), name

    with torch.cuda.stream(producer):
        dist.all_reduce(tensor := late(numbers(rank)))
        assert torch.equal(tensor, wanted)
        if rank == 0:
            dist.send(late(numbers(5)), 1)
        else:
            dist.recv(tensor := late(numbers(6)), 0)
            assert torch.equal(tensor, numbers(5))

    work = dist.all_reduce(tensor := late(numbers(rank)), async_op=True)
    eventually(work.is_completed)
    with torch.cuda.stream(consumer):
        assert torch.equal(tensor, wanted)

    work = dist.all_reduce(late(numbers(rank)), async_op=True)
    dist.barrier()
    assert work.is_completed()

    if route == "nccl":
        dist.all_reduce(late(numbers(rank)))
        assert not torch.cuda.current_stream().query(), "the host waited for more than the ranks' agreement"


@by_both_routes()
def test_the_allocator_reuses_memory_only_when_the_call_is_done_with_it(rank, route):
    wanted = torch.cat([numbers(0), numbers(1)])
    for layout in (lambda tensor: tensor, lambda tensor: torch.stack([tensor, tensor], 1)[:, 0]):
        output = torch.empty_like(wanted)
        torch.cuda.synchronize()
        # A slow first call holds back the group's stream while this one is free to run ahead.
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(late(numbers(rank)), async_op=True)
        dist.all_gather_into_tensor(output, layout(numbers(rank)), async_op=True)
        for _ in range(10):
            time.sleep(0.01)
            litter = [torch.full((size,), -1.0, device="cuda") for size in (LENGTH, 2 * LENGTH) * 8]
            del litter
        dist.barrier()
        assert torch.equal(output, wanted)

    # As FSDP expects: memory of a call that was waited for is free at once, with no event left for the allocator.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    source = late(numbers(rank))
    work = dist.all_gather_into_tensor(output, source, async_op=True)
    work.wait()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    del source
    assert before - torch.cuda.memory_stats()["active_bytes.all.current"] >= 4 * LENGTH


@by_both_routes()
def test_synchronize_covers_calls_that_nobody_waited_for(rank, route):
    wanted = total()
    for synchronize in (torch.cuda.synchronize, torch.accelerator.synchronize):
        tensor, received = numbers(rank), numbers(rank)
        time.sleep(0.2 * rank)  # Rank 0's calls cannot be launched until then.
        dist.all_reduce(tensor, async_op=True)
        work = (dist.irecv if rank == 0 else dist.isend)(received, 1 - rank)
        synchronize()
        assert torch.equal(tensor, wanted)
        assert torch.equal(received, numbers(1))
        work.wait()

    dist.all_reduce(torch.ones(4 + rank, device="cuda"), async_op=True)
    with pytest.raises(dist.DistBackendError, match="ranks disagree"):
        torch.cuda.synchronize()
    torch.cuda.synchronize()


@by_both_routes()
def test_graph_capture(rank, route):
    source, graph = numbers(rank), torch.cuda.CUDAGraph()
    gathered = torch.empty(2 * LENGTH, device="cuda")
    dist.all_gather_into_tensor(gathered, source)
    with torch.cuda.graph(graph):
        summed = source + 1
        with pytest.raises(dist.DistBackendError, match="graph capture"):
            dist.isend(summed, 1 - rank)
        if route == "shm":
            with pytest.raises(dist.DistBackendError, match="graph capture"):
                dist.all_reduce(summed, async_op=True)
            return
        dist.all_reduce(summed)
        dist.all_gather_into_tensor(gathered, summed * (rank + 1), async_op=True).wait()
        largest = source.clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    for step in range(3):
        source.copy_(numbers(rank + 2 * step))
        graph.replay()
        wanted = numbers(2 * step) + numbers(2 * step + 1) + 2
        assert torch.equal(gathered, torch.cat([wanted, 2 * wanted]))
        assert torch.equal(largest, numbers(2 * step + 1))
        dist.all_reduce(source)
        assert torch.equal(source, wanted - 2)


@by_both_routes()
def test_messages_in_both_directions_at_once(rank, route):
    for length in (1, 1000, LENGTH):
        sent, received = numbers(rank)[:length], torch.empty(length, 2, device="cuda")[:, 0]
        calls = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        assert torch.equal(received, numbers(1 - rank)[:length])


@by_both_routes(device_id=torch.device("cuda", 0))
def test_one_group_serves_both_kinds_of_tensor_and_both_routes(rank, route):
    for device, name in [("cpu", route), ("cuda", "shm"), ("cuda", "nccl"), ("cuda", "auto"), ("cpu", "auto")]:
        with colligo.override_backend(name):
            suite.all_reduce(suite.Case(device=device))
    dist.barrier()
    for group in (dist.new_group([0]), dist.split_group(split_ranks=[[0]])):
        if rank == 0:
            dist.all_reduce(tensor := numbers(3), group=group)
            assert torch.equal(tensor, numbers(3))


@by_both_routes()
def test_refusals_and_mismatches(rank, route):
    tensor = numbers(rank)
    with pytest.raises(dist.DistBackendError, match="on one cpu, cuda or xpu device"):
        dist.all_gather_into_tensor(torch.empty(2), torch.ones(1, device="cuda"))
    dist.all_reduce(tensor)
    assert torch.equal(tensor, total())

    group = dist.new_group()
    with pytest.raises(dist.DistBackendError, match="ranks disagree"):
        dist.all_reduce(torch.ones(4, device="cuda" if rank else "cpu"), group=group)
    with pytest.raises(dist.DistBackendError, match="ranks disagree"):
        dist.all_reduce(torch.ones(4 + rank, device="cuda"))
    torch.cuda.synchronize()


@by_both_routes(victims=[1])
def test_a_lost_rank_is_named_and_leaves_the_gpu_free(rank, route):
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        dist.all_reduce(numbers(rank), async_op=True).wait(timedelta(minutes=1))
    torch.cuda.synchronize()
