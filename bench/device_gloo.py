"""Times a staged all_reduce beside Gloo's on the same CUDA tensors: `colligo run -n 2 python bench/device_gloo.py`."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

import colligo
from colligo import WORLD

ROUNDS = 9


def start_gloo() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.NamedTemporaryFile(delete=WORLD.rank != 0) as file:  # Torch removes the one that it uses.
        path = bytearray(file.name.encode())
    WORLD.broadcast(path)
    dist.init_process_group("gloo", init_method=f"file://{path.decode()}", rank=WORLD.rank, world_size=WORLD.size)


def timed(all_reduce: Callable[[torch.Tensor], object], data: torch.Tensor, source: torch.Tensor) -> float:
    """Microseconds from a common start until the slowest rank's device has the result."""
    data.copy_(source)
    torch.cuda.synchronize()
    WORLD.barrier()
    start = time.perf_counter()
    all_reduce(data)
    torch.cuda.synchronize()
    elapsed = np.array([time.perf_counter() - start])
    WORLD.all_reduce(elapsed, "max")
    return float(elapsed[0]) * 1e6


def main() -> None:
    colligo.init_process_group(backend="shm", device_type="cuda")
    torch.cuda.set_device(WORLD.device)
    torch.manual_seed(WORLD.rank)
    start_gloo()
    if WORLD.rank == 0:
        print(f"{WORLD.size} ranks, {torch.cuda.get_device_name()}, torch {torch.__version__}, median us")
        print(f"{'bytes':>10}{'staged':>12}{'Gloo':>12}{'ratio':>8}")
    for size in (1 << 10, 64 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20):
        source = torch.randn(size // 4, device="cuda")
        ours, theirs = torch.empty_like(source), torch.empty_like(source)
        rounds = ROUNDS if size > 16 << 20 else 5 * ROUNDS
        pairs = [
            (timed(WORLD.all_reduce, ours, source), timed(dist.all_reduce, theirs, source)) for _ in range(1 + rounds)
        ]
        torch.testing.assert_close(ours, theirs)
        staged, gloo = (statistics.median(times) for times in zip(*pairs[1:], strict=True))
        if WORLD.rank == 0:
            print(f"{size:10}{staged:12.0f}{gloo:12.0f}{gloo / staged:8.1f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
