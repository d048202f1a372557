import os
from pathlib import Path

import collective_suite as suite
import pytest
import torch
import torch.distributed as dist
from collective_suite import Case
from torch.distributed.distributed_c10d import _coalescing_manager
from torch_ranks import on_ranks, run_ranks
from waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:ComplexHalf")


@pytest.mark.parametrize("call", suite.MOVING + suite.REDUCING, ids=lambda call: call.__name__)
@on_ranks()
def test_every_layout_shape_and_way_of_waiting(rank, call):
    suite.sweep([call], suite.FORMS)


@on_ranks()
def test_every_dtype_moves(rank):
    suite.sweep(suite.MOVING, [{"dtype": dtype} for dtype in suite.DTYPES])


@pytest.mark.parametrize("op", suite.OPS)
@on_ranks()
def test_every_reduction_of_every_dtype(rank, op):
    suite.sweep(suite.REDUCING, [{"dtype": dtype} for dtype in suite.OPS[op][1]], op=op)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_other_group_sizes(size):
    run_ranks(lambda rank: suite.sweep(suite.MOVING[:-2] + suite.REDUCING, [{}, {"uneven": True}]), size)


@on_ranks()
def test_sparse_all_reduce(rank):
    suite.sparse_all_reduce()


@on_ranks()
def test_premul_sum_takes_a_tensor_as_its_factor(rank):
    tensor = torch.arange(4.0) + rank
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(torch.tensor([rank + 1.0])))
    assert tensor.tolist() == [sum((i + r) * (r + 1) for r in range(3)) for i in range(4)]


@on_ranks()
def test_sums_follow_the_fixed_tree_and_round_once(rank):
    noise = [torch.randn(100_003, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        first, second, third = (values.to(dtype).float() for values in noise)
        wanted = ((first + second) + third).to(dtype)
        whole, shard = noise[rank].to(dtype, copy=True), torch.empty(1000, dtype=dtype)
        dist.reduce_scatter_tensor(shard, whole[:3000])
        dist.all_reduce(whole)
        assert torch.equal(whole, wanted)
        assert torch.equal(shard, wanted[:3000].chunk(3)[rank])


@on_ranks()
def test_inputs_may_overlap_outputs_anywhere(rank):
    case = Case()
    everyone = torch.cat([case.values(r) for r in case.ranks]).float()
    for place in case.ranks:  # One rank's own block, and another's for the rest.
        whole = torch.cat([case.mine(r) for r in case.ranks])
        dist.reduce_scatter_tensor(whole.chunk(3)[place], whole)
        case.expect([whole.chunk(3)[place]], [case.reduced(rank)])

        blocks = [case.mine(r) for r in case.ranks]
        dist.reduce_scatter(blocks[place], blocks)
        case.expect([blocks[place]], [case.reduced(rank)])

        whole.chunk(3)[place].copy_(case.mine())
        dist.all_gather_into_tensor(whole, whole.chunk(3)[place])
        case.expect([whole], [everyone])

    repeated = case.mine()
    dist.reduce_scatter(repeated, [repeated] * 3)
    case.expect([repeated], [case.reduced()])

    whole = torch.cat([case.mine(r) for r in case.ranks])
    dist.all_to_all_single(whole, whole)
    blocks = [case.mine(r) for r in case.ranks]
    dist.all_to_all(blocks[::-1], blocks)
    wanted = [case.values(r, rank) for r in case.ranks]
    case.expect([*whole.chunk(3), *blocks[::-1]], wanted * 2)


@on_ranks()
def test_views_that_hide_their_values(rank):
    expanded = torch.tensor([rank + 1.0]).expand(4)
    dist.all_gather_into_tensor(gathered := torch.empty(3, 4), expanded[None])
    assert gathered.tolist() == [[1] * 4, [2] * 4, [3] * 4]

    conjugate = torch.tensor([complex(rank, rank + 1)]).conj()
    dist.reduce(result := conjugate.resolve_conj() if rank == 1 else conjugate, 1)
    assert result.item() == (3 - 6j if rank == 1 else complex(rank, -rank - 1))

    image = torch.arange(24.0).view(1, 2, 3, 4)
    mine = (image + rank).contiguous(memory_format=torch.channels_last if rank else torch.contiguous_format)
    dist.all_reduce(mine)
    assert torch.equal(mine, 3 * image + 3)


@on_ranks()
def test_parameters_and_inference_tensors_are_written(rank):
    parameter = torch.nn.Parameter(torch.full((3, 2), rank + 1.0).t())
    with torch.inference_mode():
        frozen = torch.full((3, 2), rank + 1.0).t()
    for tensor in (parameter, frozen):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert tensor.tolist() == [[18] * 3] * 2


@on_ranks()
def test_results_and_futures_hold_the_outputs(rank):
    def one():
        return torch.rand(2)

    def three():
        return [one() for _ in range(3)]

    def check(work, outputs):
        assert work.wait()
        assert work.is_completed()
        for result in (work.result(), work.get_future().value()):
            assert [tensor.data_ptr() for tensor in result] == [tensor.data_ptr() for tensor in outputs]

    now = {"async_op": True}
    check(dist.broadcast(out := one(), 0, **now), [out])
    check(dist.all_reduce(out := one(), **now), [out])
    check(dist.reduce(out := one(), 0, **now), [out])
    check(dist.all_gather(out := three(), one(), **now), out)
    check(dist.all_gather_into_tensor(out := torch.empty(6), one(), **now), [out])
    check(dist.gather(one(), (out := three() if rank == 0 else []) or None, 0, **now), out)
    check(dist.scatter(out := one(), three() if rank == 0 else None, 0, **now), [out])
    check(dist.reduce_scatter(out := one(), three(), **now), [out])
    check(dist.reduce_scatter_tensor(out := one(), torch.rand(6), **now), [out])
    check(dist.all_to_all(out := three(), three(), **now), out)
    check(dist.all_to_all_single(out := torch.empty(6), torch.rand(6), **now), [out])
    check(dist.barrier(**now), [])
    sending = dist.isend(one(), (rank + 1) % 3)
    check(dist.irecv(out := one(), (rank - 1) % 3), [out])
    check(sending, [])


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@pytest.mark.parametrize("async_ops", [False, True])
@on_ranks()
def test_coalescing_manager(rank, device, async_ops):
    case, parts = Case(uneven=True), range(3)

    def coalesced(call, *lists):
        with _coalescing_manager(device=device, async_ops=async_ops) as manager:
            for arguments in zip(*lists, strict=True):
                call(*arguments)
        if device and async_ops:
            assert len(manager.works[0].get_future().wait()) == len(parts)
        manager.wait()

    tensors = [case.mine(part, part) for part in parts]
    gathered = [torch.empty(3 * len(tensor), 7) for tensor in tensors]
    coalesced(dist.all_gather_into_tensor, gathered, tensors)
    case.expect(gathered, [torch.cat([case.values(r, part, part) for r in case.ranks]) for part in parts])
    coalesced(dist.all_reduce, tensors)
    case.expect(tensors, [case.reduced(part, part) for part in parts])
    coalesced(dist.reduce_scatter_tensor, tensors, gathered)
    case.expect(tensors, [3 * case.values(rank, part, part) for part in parts])


@on_ranks()
def test_objects(rank):
    things = [{"of": r, "padding": bytes(70_000 * r)} for r in range(3)]
    dist.all_gather_object(everyone := [None] * 3, things[rank])
    dist.gather_object(things[rank], collected := [None] * 3 if rank == 1 else None, 1)
    dist.broadcast_object_list(copied := things.copy() if rank == 2 else [None] * 3, 2)
    dist.scatter_object_list(dealt := [None], things if rank == 0 else None, 0)
    assert (everyone, collected, copied, dealt) == (things, things if rank == 1 else None, things, [things[rank]])
    if rank == 0:
        dist.send_object_list(things, 2)
    if rank == 2:
        dist.recv_object_list(received := [None] * 3, 0)
        assert received == things


@on_ranks()
def test_calls_in_flight_finish_in_order_even_if_their_handles_are_dropped(rank):
    tensor = torch.tensor([rank + 1, 1], dtype=torch.int64)
    for _ in range(30):
        dist.all_reduce(tensor[:1], async_op=True)
        dist.all_reduce(torch.ones(100_000), async_op=True)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    assert tensor.tolist() == [6 * 3**29, 1]


@on_ranks(2)
def test_a_worker_sleeps_while_a_peer_is_late_and_does_not_preempt_its_caller(rank, tmp_path):
    def sleeping_workers():
        threads = Path("/proc/self/task").iterdir()
        return [int(thread.name) for thread in threads if "(colligo-work) S" in (thread / "stat").read_text()]

    if rank == 1:
        eventually((tmp_path / "seen").exists)
    work = dist.barrier(async_op=True)
    if rank == 0:
        eventually(lambda: list(map(os.sched_getscheduler, sleeping_workers())) == [os.SCHED_BATCH])
        assert os.sched_getscheduler(0) == os.SCHED_OTHER and not work.is_completed()
        (tmp_path / "seen").touch()
    work.wait()


@pytest.mark.parametrize("barrier", [dist.barrier, lambda: dist.monitored_barrier(wait_all_ranks=True)])
@on_ranks()
def test_nobody_leaves_a_barrier_early(rank, barrier, tmp_path):
    for step in range(20):
        (tmp_path / f"{step}-{rank}").touch()
        barrier()
        assert len(list(tmp_path.glob(f"{step}-*"))) == 3


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions ask only their own backends")
@on_ranks(2)
def test_sequence_numbers_count_a_groups_collectives(rank):
    other = dist.new_group()
    for _ in range(3):
        dist.barrier()
    dist.all_reduce(torch.ones(1), group=other)
    assert dist.group.WORLD._get_sequence_number_for_group() == 3
    assert other._get_sequence_number_for_group() == 1


@on_ranks(2)
def test_profiler_sees_each_call_with_its_shapes(rank):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        dist.all_gather_into_tensor(torch.empty(10), torch.ones(5), async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(7), 1 - rank)
    events = [(event.name, event.input_shapes) for event in profile.function_events if "colligo" in event.name]
    message = "colligo:recv" if rank else "colligo:send"
    assert events == [("colligo:all_reduce", [[2, 3]]), ("colligo:all_gather", [[5]]), (message, [[7]])]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "bit_and is not defined for float32": lambda: dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND),
    "avg is not defined for bool": lambda: dist.all_reduce(torch.ones(2).bool(), dist.ReduceOp.AVG),
    "output list has 2 tensors for 3 ranks": lambda: dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1)),
    "do not divide among 3 ranks": lambda: dist.all_gather_into_tensor(torch.ones(7), torch.ones(2)),
    "too short": lambda: dist.reduce_scatter_tensor(torch.ones(1), torch.ones(6)),
    "differ in dtype": lambda: dist.all_gather_into_tensor(torch.ones(3).int(), torch.ones(1)),
    "2 rows, which do not divide": lambda: dist.all_to_all_single(torch.ones(2, 3), torch.ones(2, 3)),
    "add up to 4": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 2], [1, 1, 1]),
    "a split size of -1": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], [2, 2, -1]),
    "root 3 is out of range": lambda: dist.broadcast(torch.ones(1), group_src=3),
    "single memory location": lambda: dist.all_reduce(torch.ones(1).expand(3)),
    "blocks of the output overlap": lambda: dist.all_gather([torch.ones(1)] * 3, torch.ones(1)),
    "one tensor": lambda: dist.group.WORLD.allreduce([torch.ones(1), torch.ones(1)]).wait(),
    "sparse tensors support only SUM": lambda: dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX),
    r"calls\[1\].* single memory location": lambda: dist.all_reduce_coalesced([torch.ones(1), torch.ones(1).expand(3)]),
    r"calls\[0\] overlaps": lambda: dist.all_reduce_coalesced([torch.ones(1)] * 2),
    "storage has been freed": lambda: dist.all_reduce(freed()),
}


@on_ranks()
def test_bad_arguments_are_refused_by_name_and_the_group_lives_on(rank):
    for reason, call in REFUSED.items():
        with pytest.raises(dist.DistBackendError, match=reason):
            call()
        suite.all_reduce(Case())
