"""Six collectives on a group of three processes, which this script starts itself: `python tour.py`."""

import multiprocessing
import tempfile

import torch
import torch.distributed as dist

RANKS = 3


def tour(rank: int, meeting_place: str) -> None:
    dist.init_process_group("colligo", meeting_place, rank=rank, world_size=RANKS)
    group = dist.new_group(range(RANKS))

    def mine() -> torch.Tensor:
        return torch.tensor([rank + 1, 10 * (rank + 1)])

    def show(step: str, result: torch.Tensor) -> None:
        print(f"{step}: rank {rank} has {result.tolist()}\n", end="", flush=True)
        dist.barrier(group)

    dist.broadcast(tensor := mine(), src=1, group=group)
    show("broadcast", tensor)

    dist.all_reduce(tensor := mine(), dist.ReduceOp.SUM, group=group)
    show("all_reduce", tensor)

    dist.reduce(tensor := mine(), dst=0, op=dist.ReduceOp.PRODUCT, group=group)
    show("reduce", tensor)

    pieces = list(torch.arange(2 * RANKS).chunk(RANKS)) if rank == 0 else None
    dist.scatter(tensor := mine(), pieces, src=0, group=group)
    show("scatter", tensor)

    table = torch.zeros(RANKS, 2, dtype=torch.int64)
    dist.gather(mine(), list(table) if rank == 2 else None, dst=2, group=group)
    show("gather", table)

    dist.all_gather(list(table), mine(), group=group)
    show("all_gather", table)

    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=tour, args=(rank, f"file://{folder}/store")) for rank in range(RANKS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    raise SystemExit(any(process.exitcode for process in processes))
