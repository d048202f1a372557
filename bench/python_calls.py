"""Times short calls from Python on NumPy arrays, as one of the two ranks of a job, and prints JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

BATCHES = 9
BATCH_SECONDS = 0.01

Loop = Callable[[int], None]


class Library(NamedTuple):
    rank: int
    send: Callable[..., object]
    recv: Callable[..., object]
    all_reduces: Callable[[Any, Any, int], None]  # The whole loop, because a wrapper around each call would be timed.


def start_colligo() -> Library:
    import colligo

    world = colligo.init()

    def all_reduces(data: Any, out: Any, steps: int) -> None:
        for _ in range(steps):
            world.all_reduce(data, out=out)

    return Library(world.rank, world.send, world.recv, all_reduces)


def start_mpi4py() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def all_reduces(data: Any, out: Any, steps: int) -> None:
        for _ in range(steps):
            world.Allreduce(data, out)

    return Library(world.rank, world.Send, world.Recv, all_reduces)


def round_trips(library: Library, data: Any, out: Any, steps: int) -> None:
    send, recv = library.send, library.recv
    if library.rank == 0:
        for _ in range(steps):
            send(data, 1)
            recv(out, 1)
    else:
        for _ in range(steps):
            recv(out, 0)
            send(data, 0)


def microseconds(library: Library, loop: Loop, out: Any, expected: Any) -> float:
    """The median time of a step. Each batch must leave `expected` in `out`."""

    def batch(steps: int) -> float:
        out[:] = 0
        loop(1)  # It brings the ranks together.
        start = time.perf_counter()
        loop(steps)
        seconds = time.perf_counter() - start
        np.testing.assert_array_equal(out, expected)
        return seconds / steps

    batch(10)
    both = np.zeros(1)
    library.all_reduces(np.array([batch(10)]), both, 1)  # The ranks must agree on the number of steps.
    steps = 1 + int(BATCH_SECONDS / (both[0] / 2))
    return statistics.median(batch(steps) for _ in range(BATCHES)) * 1e6


def measure(library: Library, size: int) -> list[dict[str, object]]:
    inputs = [(np.arange(size // 4) % 1000 + 1000 * rank + 1).astype("f4") for rank in range(2)]
    data, out = inputs[library.rank], np.zeros_like(inputs[0])
    trip = microseconds(library, lambda steps: round_trips(library, data, out, steps), out, inputs[1 - library.rank])
    total = microseconds(library, lambda steps: library.all_reduces(data, out, steps), out, sum(inputs))
    return [{"op": "ping_pong", "bytes": size, "us": trip / 2}, {"op": "all_reduce", "bytes": size, "us": total}]


def main() -> None:
    starts = {"colligo": start_colligo, "mpi4py": start_mpi4py}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=starts)
    parser.add_argument("sizes", nargs="+", type=int, metavar="BYTES")
    options = parser.parse_args()
    library = starts[options.library]()
    results = [row for size in options.sizes for row in measure(library, size)]
    if library.rank == 0:
        print(json.dumps({"version": 1, "results": results}))


if __name__ == "__main__":
    main()
