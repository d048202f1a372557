"""Sums a CPU tensor on two ranks through torch.distributed, which shows that the packed adapter works."""

import shutil
import tempfile

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes


def run(rank: int, store: str) -> None:
    dist.init_process_group("colligo", store, rank=rank, world_size=2)
    tensor = torch.arange(3) + 10 * rank
    dist.all_reduce(tensor)
    assert tensor.tolist() == [10, 12, 14], tensor
    dist.destroy_process_group()


if __name__ == "__main__":
    assert shutil.which("c++") is None, "a compiler on PATH could stand in for the packed adapter"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(run, (f"file://{folder}/store",), 2, start_method="fork")  # type: ignore[no-untyped-call]
