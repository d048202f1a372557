"""CUDA tensors, with two ranks on the first GPU, by both routes. Ranks are forks, so run this file in a pytest process
that has not used CUDA itself."""

import functools
import os
import signal
import time
from datetime import timedelta

import collective_suite as suite
import pytest
import torch
import torch.distributed as dist
import training
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch_ranks import on_ranks
from waiting import eventually

import colligo

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:ComplexHalf"),
]
LENGTH = 1 << 20
SLOW = 500_000_000  # Clock cycles: about a quarter of a second.


def by_both_routes(**options):
    def decorate(body):
        @pytest.mark.parametrize("route", ["shm", "nccl"])
        @on_ranks(2, **options)
        @functools.wraps(body)
        def test(rank, route):
            # NCCL takes two ranks on one GPU only if it believes that they are on two hosts.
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
def test_training(rank, route):
    reference = training.alone()
    training.assert_matches(training.train(training.ddp("cuda"), [rank], device="cuda"), reference)
    training.assert_matches(training.train(training.fsdp2("cuda"), [rank], device="cuda"), reference)

    model = training.ddp("cuda")
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    training.train(model, [rank], steps=range(10), device="cuda")
    dist.all_gather_object(everyone := [None] * 2, training.weights(model))
    torch.testing.assert_close(everyone[0], everyone[1], rtol=0, atol=0)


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
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with pytest.raises(dist.DistBackendError, match="graph capture"):
            dist.all_reduce(tensor, async_op=True)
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
