import contextlib
import copy
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from torch_ranks import FORK, backend_of, on_ranks, run_ranks
from waiting import eventually

import colligo


def check(group, members, salt=0):
    mine = torch.tensor([dist.get_rank() * 10 + salt])
    dist.all_gather_into_tensor(everyone := torch.empty(len(members), dtype=torch.int64), mine, group)
    assert everyone.tolist() == [member * 10 + salt for member in members]


@on_ranks(4)
def test_new_groups_overlap_and_end_apart(rank):
    lists = [[0, 1, 2], [1, 3], [2], [0, 1, 2, 3]]
    groups = [(dist.new_group(members), members) for members in lists]
    for group, members in groups:
        if rank in members:
            assert dist.get_backend(group) == "colligo"
            check(group, members)
            dist.destroy_process_group(group)
    check(None, range(4))


@on_ranks()
def test_members_alone_may_make_a_group(rank):
    if rank > 0:
        check(dist.new_group([1, 2], use_local_synchronization=True), [1, 2])


@pytest.mark.parametrize("size", [1, 2])
@on_ranks(4)
def test_groups_that_torch_gives_one_name_do_not_mix(rank, size):
    for salt in range(5):
        members = [other for other in range(4) if other // size == rank // size]
        group = dist.new_group(members)
        dist.all_gather_object(names := [None] * 4, group.group_name)
        assert len(set(names)) == 1
        check(group, members, salt)
        check(group.split_group(list(range(size)), group_name=f"part {salt}"), members, salt)


@on_ranks(4)
def test_split(rank):
    members = [0, 3] if rank in (0, 3) else [1, 2]
    half = dist.group.WORLD.split_group(members, group_name=f"half {members[0]}")
    check(half, members)
    check(half.split_group([half.rank()], group_name=f"alone {rank}"), [rank])
    assert dist.group.WORLD.split_group([(rank + 1) % 4], group_name="without me") is None


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions bind and split only groups on an accelerator")
@on_ranks(device_id=torch.device("cpu", 0))
def test_groups_of_a_world_that_is_bound_to_a_device(rank):
    for group in (dist.new_group([0, 2]), dist.split_group(split_ranks=[[0, 2]])):
        if rank != 1:
            check(group, [0, 2])


@on_ranks(4, timeout=77)
def test_split_group_and_a_mesh_in_a_world_that_is_bound_to_a_gpu(rank, monkeypatch):
    """Older versions take this path only with a GPU, which CPU tensors never touch."""
    options = copy.deepcopy(backend_of().options)
    assert (options.backend, options._timeout) == ("colligo", timedelta(seconds=77))
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    check(dist.split_group(split_ranks=[[0, 3], [1, 2]]), [0, 3] if rank in (0, 3) else [1, 2])
    mesh = init_device_mesh("cpu", (2, 2))
    check(mesh.get_group(0), [rank % 2, rank % 2 + 2])
    check(mesh.get_group(1), [rank // 2 * 2, rank // 2 * 2 + 1])


@on_ranks(2, backend="cpu:colligo")
def test_the_name_may_come_with_a_device(rank):
    check(None, [0, 1])
    dist.monitored_barrier()


@on_ranks(2)
def test_gloo_works_beside_it(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gloo = dist.new_group(backend="gloo")
    assert gloo._get_backend(torch.device("cpu")).name() == "gloo"
    check(gloo, [0, 1])
    check(None, [0, 1])


@on_ranks(2)
def test_the_debug_wrapper_accepts_it(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    check(dist.new_group(), [0, 1])


@on_ranks()
def test_init_again_through_the_same_store(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 3)
    for generation in range(5):
        dist.destroy_process_group()
        dist.init_process_group("colligo", store=store, rank=rank, world_size=3, timeout=timedelta(minutes=2))
        check(None, range(3), generation)


@on_ranks(2)
def test_a_destroyed_group_leaves_no_thread_or_descriptor(rank):
    def use_a_group():
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
        dist.irecv(torch.ones(1), 1 - rank, group).get_future()
        dist.destroy_process_group(group)
        del group
        gc.collect()

    def resources():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    use_a_group()
    before = resources()
    for _ in range(5):
        use_a_group()
    eventually(lambda: resources() <= before)


@on_ranks(2)
def test_a_thousand_idle_groups_have_as_many_threads_and_descriptors_as_ten(rank):
    groups = []

    def use_new_groups(count):
        for step in range(count):
            groups.append(group := dist.new_group())
            received = dist.irecv(theirs := torch.zeros(1), 1 - rank, group).get_future()
            summed = dist.all_reduce(torch.tensor([step + rank]), group=group, async_op=True).get_future()
            summed.then(lambda done, group=group: dist.send(done.value()[0] + 0.5 * rank, 1 - rank, group)).wait()
            received.wait()
            assert theirs.item() == 2 * step + 1 + 0.5 * (1 - rank)

    def resources():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    def is_idle():
        with contextlib.suppress(OSError):  # A thread may end while it is being looked at.
            names = {(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()}
            return not names & {"colligo-work", "colligo-notify"}

    use_new_groups(10)
    eventually(is_idle)
    before = resources()
    use_new_groups(990)
    eventually(lambda: resources() <= before)
    assert resources()[1] == before[1]


@on_ranks(2)
def test_a_group_with_a_store_of_its_own_spans_worlds(rank, tmp_path):
    dist.destroy_process_group()
    dist.init_process_group("colligo", store=dist.HashStore(), rank=0, world_size=1)
    store = dist.FileStore(str(tmp_path / "both"), 2)
    group, _ = dist.distributed_c10d._new_process_group_helper(
        2, rank, [0, 1], "colligo", store, "both", timeout=timedelta(minutes=1)
    )
    group.allreduce([tensor := torch.tensor([rank + 1])]).wait()
    assert tensor.item() == 3


@on_ranks(2)
def test_a_tensor_in_flight_is_refused_by_messages_and_other_groups(rank):
    other, signal = dist.new_group(), dist.new_group()
    tensor = torch.arange(6) + rank
    if rank == 1:
        dist.barrier(signal)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="another call in flight"):
            dist.recv(tensor[2:4], 1)
    racing = dist.all_reduce(tensor if rank == 0 else tensor.clone(), group=other, async_op=True)
    if rank == 0:
        dist.barrier(signal)
    with pytest.raises(dist.DistBackendError, match="another call in flight"):
        racing.wait()
    works[1].wait()
    assert tensor.tolist() == [4 * i + 2 for i in range(6)]


@on_ranks()
def test_threads_use_a_group_each(rank):
    def loop(group):
        for step in range(100):
            check(group, range(3), step)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(loop, [dist.new_group() for _ in range(3)]))


@on_ranks(2)
def test_forked_children_neither_use_nor_harm_the_group(rank):
    def child():
        for async_op in (False, True):
            with pytest.raises(dist.DistBackendError, match="forked child"):
                dist.all_reduce(torch.ones(1), async_op=async_op).wait()
        dist.destroy_process_group()
        gc.collect()

    dist.barrier(async_op=True).get_future().wait()  # There is a worker thread, which the child lacks.
    process = FORK.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    for number in DataLoader(range(4), None, num_workers=2, multiprocessing_context="fork"):
        check(None, [0, 1], number)


def test_override_backend_reaches_torchs_calls():
    def body(rank):
        with colligo.override_backend("shm"):
            check(None, [0, 1])
        check(None, [0, 1])

    run_ranks(body, 2)


@pytest.mark.parametrize("start", ["process", "launcher"])
def test_a_forked_rank_finishes_the_calls_that_nobody_awaits(tmp_path, start):
    data = torch.arange(3_000_000)  # More than a mailbox holds.

    def main(rank):
        dist.init_process_group("colligo", f"file://{tmp_path}/store", timedelta(seconds=60), 2, rank)
        if rank == 0:
            dist.isend(data, 1)
            dist.broadcast(data, 0, async_op=True)
            return
        time.sleep(0.5)
        dist.recv(sent := torch.empty_like(data), 0)
        dist.broadcast(shared := torch.empty_like(data), 0)
        assert torch.equal(sent, data) and torch.equal(shared, data)

    if start == "launcher":
        colligo.launcher(2, device_type="cpu")(lambda: main(colligo.get_rank()))()
        return
    ranks = [FORK.Process(target=main, args=[rank]) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]


@on_ranks(2, pg_options={"placement_invariant": True})
def test_placement_invariant_is_asked_through_pg_options_and_inherited(rank):
    # Ranks must agree on it, which shows what rank 0 has inherited.
    check(dist.new_group(pg_options={"placement_invariant": True} if rank == 1 else None), [0, 1])
    with pytest.raises(dist.DistBackendError, match="placement invariant"):
        dist.new_group(pg_options={"placement_invariant": False} if rank == 1 else None)
    with pytest.raises(ValueError, match=r"unknown pg_options \['placement'\]"):
        dist.new_group(pg_options={"placement": True})
