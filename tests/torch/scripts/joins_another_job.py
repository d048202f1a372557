"""Joins a backend of two processes, each of which a launcher of its own may have started."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import colligo.torch

path, rank = sys.argv[1], int(sys.argv[2])
backend = colligo.torch.new_backend(dist.FileStore(path, 2), rank, 2, timedelta(seconds=int(sys.argv[3])))
backend.allreduce([total := torch.tensor([10.0**rank])]).wait()
print(f"rank {rank} has {total.item()}")
