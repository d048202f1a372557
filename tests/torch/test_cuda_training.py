"""Training on CUDA tensors, by both routes."""

import re
import sys

import pytest
import torch
import torch.distributed as dist
import training
from cuda_ranks import MARKS, by_both_routes
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_ranks import REPOSITORY, colligo_run, python

pytestmark = MARKS

# Runs a script in place of this one, on the route that is named first.
BY_ROUTE = """
import os, runpy, sys
import colligo
os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
_, route, *sys.argv = sys.argv
with colligo.override_backend(route):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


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


@by_both_routes(4, device_id=torch.device("cuda", 0))
def test_fsdp_with_tensor_parallelism_on_a_mesh_of_split_groups(rank, route):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
    model = training.network(device="cuda")
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh["data"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5, foreach=False)
    training.assert_matches(training.train(model, [rank // 2], optimizer, device="cuda"), training.alone(2))


@pytest.mark.parametrize("route", ["shm", "nccl"])
def test_ddp_loses_a_rank_and_no_survivor_keeps_its_broken_step(route):
    example = [REPOSITORY / "examples/torch/elastic_ddp.py", "--device=cuda"]
    output = colligo_run(3, "--on-failure", "restart", sys.executable, "-c", BY_ROUTE, route, *example, "--kill=1")
    digests, norms = zip(*re.findall(r"of 3 ends with weights (\w+), of norm (\S+)", output), strict=True)
    assert (len(digests), len(set(digests))) == (3, 1), output
    undisturbed = re.search(r"of norm (\S+)", python(example[0]))[1]
    assert float(norms[0]) == pytest.approx(float(undisturbed), rel=1e-5)
