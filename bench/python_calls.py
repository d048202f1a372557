"""Times short calls from Python, on Colligo and on mpi4py, which take turns in the same two processes.

mpirun -n 2 python bench/python_calls.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import colligo

Loop = Callable[[int], None]


def ping_pong(send: Callable[..., Any], recv: Callable[..., Any], rank: int, data: Any, out: Any) -> Loop:
    """Each step is a round trip."""

    def ping(steps: int) -> None:
        for _ in range(steps):
            send(data, 1)
            recv(out, 1)

    def pong(steps: int) -> None:
        for _ in range(steps):
            recv(out, 0)
            send(data, 0)

    return pong if rank else ping


def loops_of(world: colligo.Group, data: Any, out: Any) -> dict[str, tuple[Loop, Loop, int]]:
    """For each call: Colligo's loop, mpi4py's, and the value that each must leave in `out`."""
    comm = MPI.COMM_WORLD

    def our_all_reduce(steps: int) -> None:
        for _ in range(steps):
            world.all_reduce(data, out=out)

    def their_all_reduce(steps: int) -> None:
        for _ in range(steps):
            comm.Allreduce(data, out)

    ours = ping_pong(world.send, world.recv, world.rank, data, out)
    theirs = ping_pong(comm.Send, comm.Recv, world.rank, data, out)
    return {"round trip": (ours, theirs, 2 - world.rank), "all_reduce": (our_all_reduce, their_all_reduce, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="calls in each sample")
    parser.add_argument("--samples", type=int, default=9)
    options = parser.parse_args()
    world = colligo.init()
    if world.size != 2:
        parser.error("this needs two ranks")

    rows = ["| call | bytes | Colligo, µs | mpi4py, µs | speed-up |", "| --- | --- | --- | --- | --- |"]
    for size in (32, 16 << 10):
        data, out = np.full(size // 4, world.rank + 1, "f4"), np.zeros(size // 4, "f4")
        for call, (*loops, expected) in loops_of(world, data, out).items():
            samples: list[list[float]] = [[], []]
            for _ in range(options.samples):
                for loop, times in zip(loops, samples, strict=True):
                    out[:] = 0
                    loop(1 + options.steps // 10)
                    start = time.perf_counter()
                    loop(options.steps)
                    times.append((time.perf_counter() - start) / options.steps * 1e6)
                    np.testing.assert_array_equal(out, expected)
            ours, theirs = map(statistics.median, samples)
            rows.append(f"| {call} | {size} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")
    if world.rank == 0:
        print(MPI.Get_library_version().splitlines()[0].rstrip("\0"), "", *rows, sep="\n")


if __name__ == "__main__":
    main()
