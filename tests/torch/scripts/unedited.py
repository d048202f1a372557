"""A script that has never heard of Colligo. For each argument, it tells who served a world made with that backend."""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed import init_process_group


def intels_backend(*_):
    raise RuntimeError("Intel's bindings were used")


dist.Backend.register_backend("ccl", intels_backend, devices=["cpu", "xpu"])  # As importing them does.


def main(rank, folder):
    for number, name in enumerate(sys.argv[1:]):
        init_process_group(None if name == "none" else name, f"file://{folder}/{number}", rank=rank, world_size=2)
        for group in (dist.group.WORLD, dist.new_group()):
            dist.all_reduce(tensor := torch.tensor([rank + 1.0]), group=group)
            assert tensor == 3
            dist.monitored_barrier(group)
        if rank == 0:
            print(f"{name}: called {dist.get_backend(group)}, served by {group._get_backend(tensor.device).name()}")
        dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(main, (folder,), 2, start_method="fork")
