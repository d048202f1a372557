"""Whatever goes wrong on one rank, the others get a DistBackendError that names it."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group, _coalescing_manager
from torch_ranks import FORK, backend_of, on_ranks
from waiting import eventually

SHORT = timedelta(seconds=1)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def blames(culprit):
    return pytest.raises(dist.DistBackendError, match=rf"(?s)colligo: .*\brank {culprit}\b")


WAITS = {
    "blocking": lambda: dist.all_reduce(torch.ones(1 << 18)),
    "work": lambda: dist.barrier(async_op=True).wait(),
    "future": lambda: dist.all_reduce(torch.ones(3), async_op=True).get_future().wait(),
    "recv": lambda: dist.recv(torch.ones(3), 0),
    "recv future": lambda: dist.irecv(torch.ones(3), 0).get_future().wait(),
}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def leave():
    dist.destroy_process_group()
    os._exit(0)


def die_leaving_a_child():
    if os.fork() == 0:
        time.sleep(5)
        os._exit(0)
    die()


@pytest.mark.parametrize("end", [die, leave, die_leaving_a_child])
@pytest.mark.parametrize("waiting", WAITS)
@on_ranks(victims=[0])
def test_a_lost_rank(rank, end, waiting):
    dist.barrier()
    if rank == 0:
        end()
    with blames(0):
        WAITS[waiting]()


@pytest.mark.parametrize("waiting", ["blocking", "future", "recv"])
@on_ranks()
def test_a_rank_that_never_calls(rank, waiting):
    dist.barrier()
    dist.group.WORLD.set_timeout(SHORT)
    if rank > 0:
        with blames(0):
            WAITS[waiting]()


@on_ranks(victims=[2])
def test_a_stopped_rank_misses_a_monitored_barrier(rank):
    dist.all_gather_object(pids := [0] * 3, os.getpid())
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    eventually(lambda: "(stopped)" in Path(f"/proc/{pids[2]}/status").read_text())
    with pytest.raises(dist.DistBackendError, match=r"rank 2 .* is frozen"):
        dist.monitored_barrier(timeout=SHORT)
    assert backend_of().get_error().name == "COMM_ERROR"


@on_ranks()
def test_a_rank_that_is_missing_when_a_group_forms(rank):
    if rank == 0:
        with blames(1):
            dist.new_group([0, 1], timeout=SHORT)


def float8(dtype):
    return lambda: dist.all_gather_into_tensor(torch.ones(3).to(dtype), torch.ones(1).to(dtype))


def float8_pair(dtype):
    def pair():
        return [torch.ones(1).to(dtype), torch.ones(2).to(dtype)]

    return lambda: dist.all_gather_coalesced([pair(), pair(), pair()], pair())


def sparse(*shape):
    return lambda: dist.all_reduce(torch.ones(shape).to_sparse())


def coalesced(count):
    return lambda: [dist.all_reduce_coalesced([torch.ones(6) for _ in range(count)]) for _ in range(6 // count)]


def usual():
    dist.all_reduce(torch.ones(6))


MISMATCHES = {
    "kind": (usual, lambda: dist.broadcast(torch.ones(6), 0)),
    "count": (usual, lambda: dist.all_reduce(torch.ones(7))),
    "dtype": (usual, lambda: dist.all_reduce(torch.ones(6, dtype=torch.int32))),
    "op": (usual, lambda: dist.all_reduce(torch.ones(6), dist.ReduceOp.MIN)),
    "root": (lambda: dist.reduce(torch.ones(6), 0), lambda: dist.reduce(torch.ones(6), 1)),
    "refused": (usual, lambda: dist.all_reduce(torch.ones(1).expand(6))),
    "float8": (float8(torch.float8_e4m3fn), float8(torch.float8_e5m2)),
    "sparse": (sparse(2, 3), sparse(3, 2)),
    "sparse and dense": (usual, sparse(6)),
    "coalesced": (coalesced(2), coalesced(3)),
    "coalesced float8": (float8_pair(torch.float8_e4m3fn), float8_pair(torch.float8_e5m2)),
    "coalesced and single": (usual, coalesced(2)),
}


@pytest.mark.parametrize("what", MISMATCHES)
@on_ranks()
def test_ranks_that_disagree(rank, what):
    with blames(2):
        MISMATCHES[what][rank == 2]()
    with blames(2):
        dist.barrier()


def managed(call):
    def run(parts, wholes):
        with _coalescing_manager():
            for part, whole in zip(parts, wholes, strict=True):
                call(part, whole)

    return run


COALESCED = {
    "all_reduce_coalesced": lambda parts, wholes: dist.all_reduce_coalesced(parts),
    "all_gather_coalesced": lambda parts, wholes: dist.all_gather_coalesced(
        [[whole.chunk(3)[rank] for whole in wholes] for rank in range(3)], parts
    ),
    "all_reduce": managed(lambda part, whole: dist.all_reduce(part)),
    "all_gather": managed(lambda part, whole: dist.all_gather_into_tensor(whole, part)),
    "reduce_scatter": managed(dist.reduce_scatter_tensor),
}


@pytest.mark.parametrize("form", COALESCED)
@on_ranks()
def test_a_coalesced_call_takes_one_number_and_each_tensor_is_compared(rank, form):
    def call(*counts, dtype=torch.float32):
        COALESCED[form](*([torch.ones(times * count).to(dtype) for count in counts] for times in (1, 3)))

    call(3, 5, 100_000)
    call(3, 5, dtype=torch.float8_e5m2)
    with pytest.raises(dist.DistBackendError, match=r"(?s)call 3: ranks disagree.*\brank 2\b"):
        call(5, 3) if rank == 2 else call(3, 5)


@on_ranks()
def test_a_failed_group_says_which_ranks_it_has_and_spares_the_others(rank):
    group = dist.new_group([1, 2])
    if rank > 0:
        with pytest.raises(dist.DistBackendError, match='group "1,2"'):
            dist.all_reduce(torch.ones(rank), group=group)
    dist.all_reduce(tensor := torch.tensor(rank))
    assert tensor == 3


@pytest.mark.parametrize("abort", [_abort_process_group, lambda group: group.abort()])
@on_ranks()
def test_abort_ends_every_wait_on_every_rank(rank, abort):
    group = dist.new_group()
    works = [dist.irecv(torch.ones(1), (rank + 1) % 3, group)]
    if rank != 0:
        works += [dist.barrier(group, async_op=True) for _ in range(3)]
    dist.barrier()
    if rank == 1:
        abort(group)
    for work in works:
        with blames(1):
            work.wait()


@pytest.mark.parametrize("waiting", ["blocking", "work", "queued", "recv", "init", "destroy"])
@on_ranks(2)
def test_waits_release_the_gil_and_answer_ctrl_c(rank, waiting):
    group = dist.new_group()
    if rank == 0:
        return
    if waiting in ("queued", "destroy"):
        dist.barrier(group, async_op=True)
    call = {
        "queued": lambda: dist.barrier(group),
        "init": dist.new_group,
        "destroy": lambda: dist.destroy_process_group(group),
        **WAITS,
    }[waiting]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()  # A Python thread needs the GIL.
        call()
    group.abort()
    dist.group.WORLD.abort()


def test_ctrl_c_does_not_leave_a_queued_blocking_call_to_write_later():
    interrupted = FORK.Event()

    @on_ranks(2)
    def body(rank):
        tensor = torch.tensor([rank + 1])
        if rank == 0:
            interrupted.wait()
            with blames(1):
                dist.barrier()
                dist.all_reduce(tensor)
            return
        dist.barrier(async_op=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            dist.all_reduce(tensor)
        interrupted.set()
        dist.destroy_process_group()  # Runs whatever is still queued.
        assert tensor == 2

    body()


@on_ranks(2)
def test_a_signal_handler_may_destroy_the_group_that_it_interrupts(rank):
    def handler(*_):
        dist.destroy_process_group()
        raise SystemExit

    if rank == 1:
        signal.signal(signal.SIGALRM, handler)
        with pytest.raises(SystemExit):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            dist.barrier()


def test_a_signal_handler_that_returns_disturbs_nothing():
    handled = FORK.Event()

    @on_ranks(2)
    def body(rank):
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: handled.set())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            handled.wait()
        dist.all_reduce(tensor := torch.tensor(rank + 1))
        assert tensor == 3

    body()
