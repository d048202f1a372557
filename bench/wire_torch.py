"""Times single calls of a torch backend for wire.py, and prints JSON as `colligo bench` does.

The ranks are forked into their hosts' namespaces, so that torch is imported once.
"""

import argparse
import ctypes
import json
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

from wire import BFLOAT16_SUM


def enter_host(pid: int) -> None:
    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), namespace.name)


def prepare(op: str, size: int) -> tuple[Callable[[], object], torch.Tensor, torch.Tensor]:
    """Returns the call, its output, and what that must hold after the first call."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype = torch.bfloat16 if op == BFLOAT16_SUM else torch.float32
    block = size // dtype.itemsize // ranks
    own = slice(rank * block, (rank + 1) * block)
    # A rank's values are a pattern plus its rank. They are small enough that every sum is exact in bfloat16.
    pattern = torch.arange(11, dtype=dtype).repeat(block * ranks // 11 + 1)[: block * ranks]
    data, total = pattern + rank, pattern * ranks + sum(range(ranks))
    whole, part = torch.zeros_like(data), torch.zeros(block)
    blocks_of_all = torch.arange(ranks, dtype=dtype).unsqueeze(1)
    match op:
        case "reduce_scatter":
            return lambda: dist.reduce_scatter_tensor(part, data), part, total[own]
        case "all_gather":
            return lambda: dist.all_gather_into_tensor(whole, data[:block]), whole, pattern[:block] + blocks_of_all
        case "all_to_all":
            return lambda: dist.all_to_all_single(whole, data), whole, pattern[own] + blocks_of_all
        case "broadcast":
            return lambda: dist.broadcast(data, 0), data, pattern
        case _:
            return lambda: dist.all_reduce(data), data, total


def slowest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def measure(op: str, size: int, calls: int) -> float | None:
    """The median microseconds of the slowest rank, or None if the result is wrong."""
    call, output, expected = prepare(op, size)
    dist.barrier()
    call()
    if slowest(not torch.equal(output, expected.flatten())):
        return None
    times = []
    for _ in range(calls):
        dist.barrier()
        start = time.perf_counter()
        call()
        times.append(slowest((time.perf_counter() - start) * 1e6))
    return median(times)


def be_rank(rank: int, store: str, args: argparse.Namespace) -> None:
    enter_host(args.hosts[rank])
    dist.init_process_group(args.backend, f"file://{store}", rank=rank, world_size=len(args.hosts))
    results = [{"op": op, "bytes": int(size), "us": measure(op, int(size), args.calls)} for op, size in args.cell]
    if rank == 0:
        print(json.dumps({"version": 1, "results": results}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--hosts", type=int, nargs="+", required=True, help="for each rank, a process on its host")
    parser.add_argument("--cell", nargs=2, action="append", required=True, metavar=("OP", "BYTES"))
    parser.add_argument("--calls", type=int, required=True)
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store"
        ranks = [fork.Process(target=be_rank, args=(rank, store, args), daemon=True) for rank in range(len(args.hosts))]
        for process in ranks:
            process.start()
        while running := [process.sentinel for process in ranks if process.exitcode is None]:
            if any(process.exitcode for process in ranks):
                break
            multiprocessing.connection.wait(running)
    if any(process.exitcode for process in ranks):
        raise SystemExit(f"a rank of {args.backend} has failed")


if __name__ == "__main__":
    main()
