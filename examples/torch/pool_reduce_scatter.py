"""A reduce_scatter of lists, on the workers of a process pool: `python pool_reduce_scatter.py`."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

RANKS = 2


def reduce_scatter(rank: int, meeting_place: str) -> list[float]:
    dist.init_process_group("colligo", meeting_place, rank=rank, world_size=RANKS)
    # Each rank has a tensor for every rank, and gets the sum of those that are meant for it.
    inputs = [torch.arange(3.0) + 10 * destination + 100 * rank for destination in range(RANKS)]
    output = torch.empty(3)
    dist.reduce_scatter(output, inputs)
    dist.destroy_process_group()
    return output.tolist()


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool,
    ):
        for rank, result in enumerate(pool.map(reduce_scatter, range(RANKS), [f"file://{folder}/store"] * RANKS)):
            print(f"rank {rank} has {result}")
