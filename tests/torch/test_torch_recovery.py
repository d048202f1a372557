"""Going on with other members: `shrink_group`, `reconfigure`, and the state of a group that has failed."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed.distributed_c10d import SHRINK_ABORT, SHRINK_DEFAULT
from torch_ranks import FORK, PATIENCE, backend_of, on_ranks, run_ranks
from training import STEPS, assert_matches, ddp, network, optimizer_of, train

import colligo
import colligo.torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
needs_reconfigure = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="older versions lack reconfigure")
FLAGS = pytest.mark.parametrize("flags", [SHRINK_DEFAULT, SHRINK_ABORT], ids=["default", "abort"])
LONG = timedelta(seconds=PATIENCE / 2)


def check(label, labels, group=None):
    """The group consists of the processes with these labels, in this order."""
    assert (dist.get_rank(group), dist.get_world_size(group)) == (labels.index(label), len(labels))
    dist.all_gather_into_tensor(everyone := torch.empty(len(labels), dtype=torch.int64), torch.tensor([label]), group)
    assert everyone.tolist() == labels


def leave_at_barrier(rank, victim, number=signal.SIGKILL):
    dist.barrier()
    if rank == victim:
        os.kill(os.getpid(), number)


@FLAGS
@pytest.mark.parametrize("victim", [0, 2])
def test_the_default_group_shrinks_after_a_death(flags, victim):
    def body(rank):
        leave_at_barrier(rank, victim)
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(3))
        assert backend_of().get_error() == ErrorType.COMM_ERROR
        assert dist.shrink_group([victim], shrink_flags=flags) is dist.group.WORLD
        assert backend_of().get_error() == ErrorType.SUCCESS

        left = [other for other in range(4) if other != victim]
        check(rank, left)
        dist.broadcast(tensor := torch.tensor(rank), src=2)
        assert tensor == left[2]
        pair = dist.new_group([0, 2])
        if rank != left[1]:
            check(rank, left[::2], pair)

    run_ranks(body, 4, victims=[victim])


@FLAGS
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_groups_are_made_without_the_rank_that_serves_the_store(flags, number):
    def body(rank):
        port = [0]
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, 4, True, LONG, wait_for_workers=False)
            port = [store.port]
        dist.broadcast_object_list(port)
        dist.destroy_process_group()
        if rank > 0:
            store = dist.TCPStore("127.0.0.1", port[0], 4, False, LONG)
        dist.init_process_group("colligo", store=store, rank=rank, world_size=4, timeout=LONG)

        leave_at_barrier(rank, 0, number)
        dist.shrink_group([0], shrink_flags=flags)
        check(rank, [1, 2, 3])
        pair = dist.new_group([0, 2])
        if rank != 2:
            check(rank, [1, 3], pair)

    run_ranks(body, 4, victims=[0])


@FLAGS
@on_ranks(victims=[1])
def test_a_frozen_rank_is_left_behind(rank, flags):
    leave_at_barrier(rank, 1, signal.SIGSTOP)
    dist.shrink_group([1], shrink_flags=flags)
    check(rank, [0, 2])


@FLAGS
@on_ranks()
def test_an_excluded_rank_that_is_alive_gets_an_error(rank, flags):
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"ranks? [12]"):
            dist.barrier()
    else:
        dist.shrink_group([0], shrink_flags=flags)
        check(rank, [1, 2])


@on_ranks()
def test_the_abort_flag_frees_a_rank_that_waits_for_the_excluded(rank):
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 1.*without \[2\]"):
            dist.recv(torch.ones(1), 2)
    if rank < 2:
        dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
        check(rank, [0, 1])


@on_ranks()
def test_without_the_flag_queued_calls_finish(rank):
    work = dist.all_reduce(tensor := torch.full([1 << 18], rank + 1), async_op=True)
    if rank < 2:
        dist.shrink_group([2])
    work.wait()
    assert tensor.eq(6).all()


@on_ranks(5)
def test_a_subgroup_shrinks_twice_by_its_own_ranks_and_spares_the_world(rank):
    group = dist.new_group([1, 2, 3, 4])
    for excluded, left in [(1, [1, 3, 4]), (0, [3, 4])]:
        if rank in left:
            group = dist.shrink_group([excluded], group)
            check(rank, left, group)
            assert dist.get_process_group_ranks(group) == left
            assert set(group._device_types) == set(dist.group.WORLD._device_types)
            dist.broadcast(tensor := torch.tensor(rank), 3, group)
            assert tensor == 3
    check(rank, list(range(5)))


@on_ranks()
def test_a_shrink_names_a_rank_that_does_not_come_and_can_be_tried_again(rank):
    if rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.3 s waiting for rank 1"):
            dist.shrink_group([2])
        dist.group.WORLD.set_timeout(LONG)
        dist.shrink_group([1, 2])
        check(rank, [0])


@on_ranks(victims=[1])
def test_ddp_goes_on_in_the_shrunk_group(rank):
    model = ddp()
    optimizer = optimizer_of(model)
    train(model, [rank], optimizer, range(2))
    leave_at_barrier(rank, 1)
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        train(model, [rank], optimizer, range(2, STEPS))
    dist.shrink_group([1], shrink_flags=SHRINK_ABORT)
    model = torch.nn.parallel.DistributedDataParallel(model.module)
    train(model, [rank], optimizer, range(2, STEPS))

    reference = network()
    train(reference, range(3), optimizer := optimizer_of(reference), range(2))
    assert_matches(model, train(reference, [0, 2], optimizer, range(2, STEPS)))


@on_ranks(2)
def test_the_error_of_a_group_tells_a_timeout_from_the_rest(rank):
    slow, aborted = dist.new_group(), dist.new_group()
    assert backend_of(slow).get_error() == ErrorType.SUCCESS
    if rank == 0:
        slow.set_timeout(timedelta(seconds=0.1))
        assert dist.barrier(slow, async_op=True).get_future_result().wait() == ErrorType.TIMEOUT.value
        assert backend_of(slow).get_error() == ErrorType.TIMEOUT
        aborted.abort()
    assert dist.barrier(aborted, async_op=True).get_future_result().wait() == ErrorType.COMM_ERROR.value
    assert backend_of(aborted).get_error() == ErrorType.COMM_ERROR
    assert dist.barrier(async_op=True).get_future_result().wait() == ErrorType.SUCCESS.value
    assert backend_of().get_error() == ErrorType.SUCCESS


@on_ranks()
def test_a_new_store_is_served_by_the_first_rank_of_its_group(rank, tmp_path):
    job = colligo.init(rank=rank, size=3, store=colligo.file_store(tmp_path / "job"), timeout=LONG)
    dist.barrier()
    dist.destroy_process_group()
    if rank > 0:
        pair = job.subgroup([2, 1])
        dist.init_process_group("colligo", store=colligo.torch.new_store(pair), rank=pair.rank, world_size=2)
        check(rank, [2, 1])
    job.barrier()


def handles_of(label, labels, board):
    """Exchanges handles out of band."""
    board.set(str(label), dist._get_reconfigure_handle())
    return [board.get(str(other)).decode() for other in labels]


def board_in(folder):
    board = dist.FileStore(str(folder / "board"))
    board.set_timeout(LONG)
    return board


@needs_reconfigure
@on_ranks(enable_reconfigure=True)
def test_reconfigure_orders_a_list_by_position_and_a_set_by_first_rank(rank, tmp_path):
    assert dist._supports_reconfigure()
    with pytest.raises(dist.DistBackendError, match="until it is reconfigured"):
        dist.barrier()
    handles = handles_of(rank, [2, 0, 1], board_in(tmp_path))
    dist._reconfigure(1, handles).wait()
    check(rank, [2, 0, 1])
    pending = dist.irecv(torch.ones(1), (dist.get_rank() + 1) % 3)
    assert dist._reconfigure(2, set(handles), timeout=LONG, hints={"for": "another"}).get_future().wait() == []
    check(rank, [0, 1, 2])
    with pytest.raises(dist.DistBackendError, match="world #1"):
        pending.wait()


@needs_reconfigure
def test_reconfigure_drops_a_dead_rank_and_takes_in_a_new_process(tmp_path):
    def join(rank):
        store = dist.FileStore(str(tmp_path / "store"))
        dist.init_process_group("colligo", store=store, rank=rank, world_size=3, timeout=LONG, enable_reconfigure=True)

    def become(label, labels, uuid):
        dist._reconfigure(uuid, handles_of(label, labels, board_in(tmp_path))).wait()
        check(label, labels)

    def replacement():
        join(0)
        become(7, [7, 1, 2], 3)

    def body(rank):
        dist.destroy_process_group()
        join(rank)
        become(rank, [0, 1, 2], 1)
        leave_at_barrier(rank, 0)
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.barrier()
        become(rank, [1, 2], 2)
        assert backend_of().get_error() == ErrorType.SUCCESS
        become(rank, [7, 1, 2], 3)

    process = FORK.Process(target=replacement)
    process.start()
    try:
        run_ranks(body, 3, victims=[0])
        process.join(PATIENCE)
        assert process.exitcode == 0
    finally:
        process.kill()


@needs_reconfigure
@on_ranks(2)
def test_a_reconfiguration_that_fails_leaves_the_group_as_it_was(rank, tmp_path):
    mine, other = handles_of(rank, [rank, 1 - rank], board_in(tmp_path))
    refusals = {"own handle": [other], "twice": [mine, mine], "not a handle": [mine, "gloo:1"], "not listed": []}
    for text, handles in {**refusals, "rank 1 of 2 did not arrive": [mine, other]}.items():
        with pytest.raises(dist.DistBackendError, match=text):
            dist._reconfigure(1, handles, timeout=timedelta(seconds=0.1))
    check(rank, [0, 1])
