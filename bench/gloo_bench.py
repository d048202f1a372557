"""Times Gloo's all_reduce by the method of cli/bench_method.hpp, as one rank of a job. The arguments are sizes."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist


def batch(data: torch.Tensor, calls: int) -> float:
    seconds = 0.0
    for call in range(calls):
        data.fill_(call)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(data)
        seconds += time.perf_counter() - start
    slowest = torch.tensor(seconds / calls * 1e6, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def measure(size: int) -> float:
    data = torch.zeros(size // 4)
    batch(data, 2)
    calls = 1 + int(3000 / (batch(data, 2) + 2))
    return statistics.median(batch(data, calls) for _ in range(15))


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results = [{"op": "all_reduce", "bytes": size, "us": measure(size)} for size in map(int, sys.argv[1:])]
    if dist.get_rank() == 0:
        print(json.dumps({"version": 1, "results": results}))
    dist.destroy_process_group()
