import sys

import torch
import torch.distributed as dist


def main(rank, store):
    dist.init_process_group("colligo", store, rank=rank, world_size=2)
    dist.all_reduce(tensor := torch.tensor([rank + 1]))
    print(f"rank {rank} has {tensor.item()}\n", end="")


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
