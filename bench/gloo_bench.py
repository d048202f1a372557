"""Times Gloo's all_reduce with the loop of torch_bench.py, as one rank of a job. The arguments are sizes."""

import json
import sys

import torch
import torch.distributed as dist

from torch_bench import Contender, measure

if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    gloo = Contender(dist.group.WORLD, route=None)
    results = [
        {"op": "all_reduce", "bytes": size, "us": measure([gloo], "all_reduce", size, batches=15)[0]}
        for size in map(int, sys.argv[1:])
    ]
    if dist.get_rank() == 0:
        print(json.dumps({"version": 1, "results": results}))
    dist.destroy_process_group()
