"""Tensors and buckets in memory that peers use directly."""

import copy
import inspect
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import backend_of, on_ranks
from training import STEPS, assert_matches, ddp, fsdp2, network, optimizer_of, train

import colligo.torch
import colligo.torch._sharing  # Slow to import, so not in each rank.

MEBIBYTE = 1 << 20


def shared_ranges():
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:colligo" in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def is_shared(tensor):
    return any(tensor.data_ptr() in addresses for addresses in shared_ranges())


def shared_bytes():
    return sum(map(len, shared_ranges()))


def empty_bytes(count):
    return colligo.torch.empty(count, torch.uint8)


@on_ranks()
def test_some_ranks_pass_a_shared_tensor_and_it_outlives_its_group(rank):
    values = torch.arange(300_000, dtype=torch.float64).reshape(3, -1)
    tensor = colligo.torch.empty(values.shape, torch.float64) if rank else torch.empty_like(values)
    assert (tensor.shape, tensor.dtype, is_shared(tensor)) == (values.shape, values.dtype, rank > 0)
    dist.all_reduce(tensor.copy_(values * (rank + 1))[1:], group=dist.new_group())
    dist.destroy_process_group()
    assert torch.equal(tensor, values * torch.tensor([[rank + 1], [6], [6]]))


@on_ranks(1)
def test_a_shared_tensor_is_an_ordinary_one(rank):
    assert [colligo.torch.empty(size).shape for size in (0, (), [2, 0])] == [(0,), (), (2, 0)]
    tensor = colligo.torch.empty(3).copy_(torch.arange(3))
    assert tensor.dtype == torch.get_default_dtype()
    assert tensor.resize_(100_000)[:3].tolist() == [0, 1, 2] and is_shared(tensor)
    assert not backend_of().supports_tensor_alloc(torch.device("cuda:0"))
    assert backend_of().allocate_tensor(5, dtype=torch.int8, device=torch.device("meta")).is_meta


@on_ranks(1)
def test_freed_blocks_are_reused_without_page_faults(rank):
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for size in (4 * MEBIBYTE, 3 * MEBIBYTE, MEBIBYTE):
            empty_bytes(size).fill_(1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    faults()
    assert faults() < 10


@on_ranks(1)
def test_kept_blocks_are_bounded_and_go_with_a_group(rank):
    other = dist.new_group()
    before = shared_bytes()
    for mebibytes in range(1, 33):
        empty_bytes(mebibytes * MEBIBYTE)
        assert mebibytes * MEBIBYTE <= shared_bytes() - before <= 2 * mebibytes * MEBIBYTE
    last = empty_bytes(MEBIBYTE)
    dist.destroy_process_group(other)
    del last
    assert shared_bytes() <= before


@on_ranks(1)
def test_a_forked_child_does_not_take_its_parents_blocks(rank):
    used = empty_bytes(MEBIBYTE).fill_(1)
    empty_bytes(MEBIBYTE).fill_(2)
    if (child := os.fork()) == 0:
        try:
            del used
            dist.destroy_process_group()
            dist.init_process_group("colligo", store=dist.HashStore(), rank=0, world_size=1)
            for tensor in [empty_bytes(MEBIBYTE), empty_bytes(MEBIBYTE)]:
                tensor.fill_(3)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert used.eq(1).all() and empty_bytes(MEBIBYTE).eq(2).all()


def spy_on_buckets(model):
    """Returns a list that gets, for each bucket that is reduced, whether it is shared."""
    seen = []

    def hook(state, bucket):
        seen.append(is_shared(bucket.buffer()))
        return dist.all_reduce(bucket.buffer().div_(3), async_op=True).get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, hook)
    return seen


@pytest.mark.filterwarnings("ignore:.*find_unused_parameters")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True},
        {"gradient_as_bucket_view": True, "static_graph": True},
        {"find_unused_parameters": True},  # These buckets are never rebuilt.
        {"lazy_bucket_allocation": True},
    ],
    ids="+".join,
)
@on_ranks()
def test_ddp_reduces_shared_buckets_to_the_same_bits(rank, options):
    options = {name: True for name in options if name in inspect.signature(DistributedDataParallel).parameters}
    plain, shared = ddp(**options), ddp(**options)
    seen_plain, seen_shared = spy_on_buckets(plain), spy_on_buckets(shared)
    train(plain, [rank])
    colligo.torch.share_buckets(shared)
    assert_matches(train(shared, [rank]), plain, tolerance=0)
    assert len(seen_shared) > STEPS and all(seen_shared) and not any(seen_plain)


@on_ranks()
def test_ddp_keeps_its_gradients_when_buckets_move_and_other_models_are_left_alone(rank):
    plain, shared = ddp(gradient_as_bucket_view=True), ddp(gradient_as_bucket_view=True)
    train(shared, [rank])
    colligo.torch.share_buckets(nn.Sequential(shared))
    train(plain, [rank])
    for ours, theirs in zip(shared.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad) and is_shared(ours.grad) and not is_shared(theirs.grad)
    twin = copy.deepcopy(shared)
    assert_matches(train(twin, [rank]), train(plain, [rank]), tolerance=0)
    assert all(is_shared(parameter.grad) for parameter in twin.parameters())


@on_ranks(2)
def test_ddp_with_sparse_gradients_shares_its_dense_buckets(rank):
    model = DistributedDataParallel(
        nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 1)), gradient_as_bucket_view=True
    )
    colligo.torch.share_buckets(model)
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([rank])).sum().backward()
    assert model.module[0].weight.grad.is_sparse and is_shared(model.module[1].weight.grad)


@on_ranks()
def test_fsdp2_communicates_through_the_same_shared_blocks_at_every_step(rank):
    seen = []

    def spy(name):
        def method(group, output, input, *rest):
            seen.append(is_shared(output) and is_shared(input))
            return original(group, output, input, *rest)

        original = getattr(dist.ProcessGroup, name)
        setattr(dist.ProcessGroup, name, method)

    renamed = hasattr(dist.ProcessGroup, "all_gather_single")
    spy("all_gather_single" if renamed else "_allgather_base")
    spy("reduce_scatter_single" if renamed else "_reduce_scatter_base")
    plain, shared = train(fsdp2(), [rank]), fsdp2()
    calls = len(seen)
    colligo.torch.share_buckets(shared)
    optimizer = optimizer_of(shared)
    train(shared, [rank], optimizer, range(2))
    blocks = shared_ranges()
    train(shared, [rank], optimizer, range(2, STEPS))
    assert shared_ranges() == blocks
    assert calls > STEPS and seen == [False] * calls + [True] * calls
    assert_matches(shared, plain, tolerance=0)


@on_ranks(1)
def test_bad_arguments_are_refused_by_name(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gloo = dist.new_group(backend="gloo")
    share, empty = colligo.torch.share_buckets, colligo.torch.empty
    for error, reason, call in [
        (TypeError, "model must be", lambda: share("model")),
        (ValueError, "comes after DistributedDataParallel", lambda: share(network())),
        (ValueError, 'is "gloo"', lambda: share(ddp(process_group=gloo))),
        (ValueError, 'is "gloo"', lambda: empty(1, group=gloo)),
        (TypeError, "is a member", lambda: empty(1, group=dist.GroupMember.NON_GROUP_MEMBER)),
        (RuntimeError, "negative", lambda: empty((2, -1))),
        (RuntimeError, "exceed this host's", lambda: empty(1 << 50)),
    ]:
        with pytest.raises(error, match=reason):
            call()
