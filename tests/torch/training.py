"""Small training runs whose weights must match one process that sees every rank's data."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

STEPS = 4
WIDTH = 12


def network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH, 20), nn.Tanh(), nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, WIDTH)]
    return nn.Sequential(*layers).to(device, torch.float64)


def batch(step, rank, device="cpu"):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(2, 8, WIDTH, generator=generator, dtype=torch.float64).to(device)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)


def train(model, ranks, optimizer=None, steps=range(STEPS), device="cpu"):
    """Each step follows the mean loss over the batches of `ranks`."""
    optimizer = optimizer or optimizer_of(model)
    for step in steps:
        optimizer.zero_grad()
        inputs, targets = torch.cat([batch(step, rank, device) for rank in ranks], 1)
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu() for p in model.parameters()]


def assert_matches(model, reference, tolerance=1e-12):
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=tolerance)


def alone(size=None):
    return train(network(), range(size or dist.get_world_size()))


def ddp(device="cpu", **options):
    """Ranks start from different weights, which DDP must replace, and there are several buckets."""
    return DistributedDataParallel(network(dist.get_rank(), device), bucket_cap_mb=0.001, **options)


def fsdp2(device="cpu", shape=None, seed=0):
    shape = shape or (dist.get_world_size(),)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = network(seed, device)
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh)
    return model
