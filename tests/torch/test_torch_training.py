"""Each way of training in parallel ends with the weights of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import on_ranks
from training import STEPS, WIDTH, alone, assert_matches, batch, ddp, fsdp2, network, optimizer_of, train, weights


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True, "static_graph": True}], ids=str)
@on_ranks()
def test_ddp(rank, options):
    assert_matches(train(ddp(**options), [rank]), alone())


@on_ranks()
def test_ddp_with_parameters_that_only_some_ranks_use(rank):
    class Branches(nn.ModuleList):
        def forward(self, inputs, branch):
            return self[branch](inputs)

    def run(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for step in range(STEPS):
            optimizer.zero_grad()
            sum(model(batch(step, r), (step + r) % 4).square().mean() / len(ranks) for r in ranks).backward()
            optimizer.step()
        return model

    reference = Branches(network(seed) for seed in range(4))
    model = DistributedDataParallel(copy.deepcopy(reference), find_unused_parameters=True, bucket_cap_mb=0.001)
    assert_matches(run(model, [rank]), run(reference, range(3)))


@on_ranks()
def test_ddp_joins_ranks_that_run_out_of_data(rank):
    model = ddp()
    with model.join(divide_by_initial_world_size=False):
        train(model, [rank], steps=range(2 + rank))
    reference = network()
    optimizer = optimizer_of(reference)
    for step in range(4):
        train(reference, [r for r in range(3) if step < 2 + r], optimizer, [step])
    assert_matches(model, reference)


@on_ranks()
def test_ddp_with_sparse_gradients(rank):
    def run(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for step in range(STEPS):
            optimizer.zero_grad()
            model(torch.tensor([[step, r, 2 * r + step] for r in ranks])).square().mean().backward()
            optimizer.step()
        return model

    reference = nn.Sequential(network(), nn.Embedding(10, WIDTH, sparse=True, dtype=torch.float64))[::-1]
    assert_matches(run(DistributedDataParallel(copy.deepcopy(reference)), [rank]), run(reference, range(3)))


@pytest.mark.parametrize(
    ("hook", "tolerance"), [(default_hooks.allreduce_hook, 1e-12), (default_hooks.fp16_compress_hook, 1e-3)]
)
@on_ranks()
def test_ddp_hooks(rank, hook, tolerance):
    model = ddp()
    model.register_comm_hook(None, hook)
    assert_matches(train(model, [rank]), alone(), tolerance)


@on_ranks()
def test_power_sgd_with_several_buckets_learns_and_keeps_the_ranks_equal(rank):
    def loss(model):
        return sum(nn.functional.mse_loss(model(inputs), targets) for inputs, targets in map(batch, [0] * 3, range(3)))

    model = ddp()
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, [rank], steps=[0] * 40)
    assert len(state.error_dict) > 1
    assert loss(model.module) < 0.8 * loss(network())
    dist.all_gather_object(everyone := [None] * 3, weights(model))
    torch.testing.assert_close(everyone, [weights(model)] * 3, rtol=0, atol=0)


@on_ranks()
def test_zero(rank):
    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.2, momentum=0.5)
    assert_matches(train(model, [rank], optimizer), alone())
    optimizer.consolidate_state_dict(to=1)
    assert rank != 1 or len(optimizer.state_dict()["state"]) == 6


@on_ranks()
def test_fsdp1(rank):
    model = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), use_orig_params=True, auto_wrap_policy=lambda **_: True
    )
    train(model, [rank])
    with FullyShardedDataParallel.summon_full_params(model):
        assert_matches(model, alone())


@on_ranks()
def test_fsdp2(rank):
    assert_matches(train(fsdp2(), [rank]), alone())


@on_ranks(4)
def test_hsdp(rank):
    assert_matches(train(fsdp2(shape=(2, 2)), [rank]), alone())


@on_ranks(4)
def test_tensor_parallel(rank):
    model = parallelize_module(
        network(), init_device_mesh("cpu", (4,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    assert_matches(train(model, [0]), alone(1))


@pytest.mark.parametrize("schedule_type", [ScheduleGPipe, Schedule1F1B])
@on_ranks()
def test_pipeline(rank, schedule_type):
    mine = slice(2 * rank, 2 * rank + 2)
    part = network()[mine]
    schedule = schedule_type(PipelineStage(part, rank, 3, torch.device("cpu")), 4, loss_fn=nn.functional.mse_loss)
    optimizer = optimizer_of(part)
    for step in range(STEPS):
        optimizer.zero_grad()
        inputs, targets = batch(step, 0)
        schedule.step(*([inputs] if rank == 0 else []), target=targets if rank == 2 else None)
        optimizer.step()
    assert_matches(part, alone(1)[mine])


@on_ranks(4)
def test_a_checkpoint_resumes_under_another_sharding(rank, tmp_path):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model = fsdp2()
    train(model, [rank], optimizer := optimizer_of(model), range(2))
    checkpoint.async_save(state_of(model, optimizer), checkpoint_id=tmp_path).result()

    model = fsdp2(shape=(2, 2), seed=1)
    state = state_of(model, optimizer := optimizer_of(model))
    checkpoint.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_matches(train(model, [rank], optimizer, range(2, STEPS)), alone())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("compiler", [None, pytest.param("inductor", marks=pytest.mark.long)])
@on_ranks(2, timeout=400, patience=600)
def test_functional_collectives(rank, compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    world = dist.group.WORLD

    def descend(shard, inputs, targets):
        """One step of sharded least squares, with the loss."""
        errors = inputs @ functional.all_gather_tensor(shard, 0, world) - targets
        gradient = functional.reduce_scatter_tensor(inputs.t() @ errors * (2 / errors.numel()), "avg", 0, world)
        return shard - 0.2 * gradient, functional.all_reduce(errors.square().mean(), "avg", world)

    if compiler:
        descend = torch.compile(descend, backend=compiler, fullgraph=True, options={"compile_threads": 1})
    torch.manual_seed(0)
    reference = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.float64)
    shard = reference.weight.detach().t().chunk(2)[rank].contiguous().clone()
    for step in range(STEPS):
        shard, loss = descend(shard, *batch(step, rank))
        inputs, targets = torch.cat([batch(step, r) for r in range(2)], 1)
        assert loss.item() == pytest.approx(nn.functional.mse_loss(reference(inputs), targets).item())
        train(reference, range(2), torch.optim.SGD(reference.parameters(), lr=0.2), [step])
    torch.testing.assert_close(shard, reference.weight.t().chunk(2)[rank], rtol=0, atol=1e-12)
