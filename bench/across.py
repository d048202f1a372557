#!/usr/bin/env python3
"""Times all_reduce between two network namespaces, beside Open MPI and Gloo, and prints Markdown. Needs root."""

import argparse
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, median

from hosts import Network, new_network, run_open_mpi
from peers import MPIS, ROOT
from text import size_text, table, time_text

SIZES = [32, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
COLLIGO = [ROOT / "build" / "bin" / "colligo", "bench", "--json", "--sizes", ",".join(map(str, SIZES))]

Contender = Callable[[Network], str]  # Returns output that holds the results.


def ranks_of(command: Sequence[object], layout: str = "1+1", **env: str) -> Contender:
    """With one rank on each host, each gets a core of its own."""
    cores = sorted(os.sched_getaffinity(0))
    bind = ["sh", "-c", f'exec taskset -c $((RANK == 0 ? {cores[0]} : {cores[-1]})) "$@"', "sh"]
    return lambda network: network.run_ranks(layout, [*(bind if layout == "1+1" else []), *command], env)[0]


def open_mpi(network: Network) -> str:
    cores = sorted(os.sched_getaffinity(0))
    bind = ["sh", "-c", f'exec taskset -c $((OMPI_COMM_WORLD_RANK == 0 ? {cores[0]} : {cores[-1]})) "$@"', "sh"]
    cells = [word for size in SIZES for word in ("all_reduce", size)]
    return run_open_mpi(network.first(2), 1, [*bind, MPIS["openmpi"].build(ROOT / "build" / "bench"), *cells])


def race(network: Network, contenders: Mapping[str, Contender], rounds: int) -> str:
    """The contenders take turns. The last row is the geometric mean of their times over the first one's."""
    samples: dict[str, dict[int, list[float]]] = {name: defaultdict(list) for name in contenders}
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            print(f"round {number} of {rounds}: {name}", file=sys.stderr)
            for row in json.loads(re.findall(r"^\{.*\}$", contender(network), re.M | re.S)[0])["results"]:
                samples[name][row["bytes"]].append(row["us"])
    columns = [[median(times[size]) for size in SIZES] for times in samples.values()]
    rows = [[size_text(size), *(time_text(column[i]) for column in columns)] for i, size in enumerate(SIZES)]
    means = [geometric_mean(us / ours for us, ours in zip(column, columns[0], strict=True)) for column in columns]
    return table(["µs per call", *contenders], [*rows, ["relative time", *(f"{mean:.2f}x" for mean in means)]])


def main() -> None:
    races = {
        "transports": {
            "Colligo, TCP": ranks_of(COLLIGO, COLLIGO_TRANSPORT="tcp"),
            "Colligo, TCP in the clear": ranks_of(COLLIGO, COLLIGO_TRANSPORT="tcp", COLLIGO_ENCRYPT="0"),
            "Colligo, UCX": ranks_of(COLLIGO, COLLIGO_TRANSPORT="ucx"),
            "Open MPI, TCP": open_mpi,
            "Gloo": ranks_of([sys.executable, ROOT / "bench" / "gloo_bench.py", *SIZES], GLOO_SOCKET_IFNAME="eth0"),
        },
        "invariant": {
            "by host": ranks_of(COLLIGO, "2x2"),
            "placement invariant": ranks_of([*COLLIGO, "--placement-invariant"], "2x2"),
        },
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=races, default=list(races))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with new_network() as network:
        for part in args.parts:
            print(race(network, races[part], args.rounds), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
