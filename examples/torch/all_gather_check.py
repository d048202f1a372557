"""Checks that all ranks of a job reach each other: `torchrun --nproc-per-node 4 all_gather_check.py`."""

import torch
import torch.distributed as dist

LENGTH = 1000

dist.init_process_group("colligo")
rank, size = dist.get_rank(), dist.get_world_size()

parts = [torch.empty(LENGTH, dtype=torch.int64) for _ in range(size)]
dist.all_gather(parts, torch.arange(rank * LENGTH, (rank + 1) * LENGTH))
if not torch.equal(torch.cat(parts), torch.arange(size * LENGTH)):
    raise SystemExit(f"rank {rank} got wrong data")
print(f"rank {rank} of {size} heard from everyone\n", end="")

dist.destroy_process_group()
