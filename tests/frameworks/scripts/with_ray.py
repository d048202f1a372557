"""Data-parallel training with Ray Train, on a cluster that this script starts."""

from pathlib import Path

import ray
import ray.train.torch
import regression
import torch


def train(config):
    context = ray.train.get_context()
    rank = context.get_world_rank()
    model = ray.train.torch.prepare_model(regression.Model())
    optimizer = regression.optimizer(model)
    for _ in range(regression.STEPS):
        optimizer.zero_grad()
        model(**regression.shard(rank, context.get_world_size()))["loss"].backward()
        optimizer.step()
    torch.save(regression.weights(model), f"{config['folder']}/weights{rank}.pt")


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"folder": str(Path.cwd())},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=str(Path.cwd())),
).fit()
