#!/usr/bin/env python3
"""Measures Colligo beside Open MPI, MPICH and Intel MPI, and prints Markdown. docs/performance.md has the method."""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from statistics import median

from peers import MPIS, ROOT, Mpi
from report import COLLIGO, FAMILIES, Record, geometric_means, markdown

PARTS = ("speed", "crowded", "wait", "memory")
OPS = tuple(op for family in FAMILIES for op in family)
WAIT_SECONDS = 5


def run_for_json(command: Sequence[object], cores: Collection[int], env: dict[str, str] | None = None) -> Record:
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    # An MPI may print warnings around the result.
    result = re.search(r"^\{.*\}$", done.stdout, re.MULTILINE | re.DOTALL)
    if done.returncode != 0 or result is None:
        raise SystemExit(f"{done.stdout}no result (status {done.returncode}) from: {shlex.join(words)}")
    return dict(json.loads(result[0]))


def race(args: argparse.Namespace, ranks: int, cores: list[int], ops: list[str], mpis: list[Mpi]) -> Record:
    """Times every library in turn, round after round, so that a drift in the machine's speed falls on all alike."""
    programs = {mpi: mpi.build(args.build / "bench") for mpi in mpis}
    samples: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def sample(library: str, command: Sequence[object], env: dict[str, str] | None = None) -> None:
        for row in run_for_json(command, cores, env)["results"]:
            samples[row["op"], row["bytes"]][library].append(row["us"])

    for index in range(args.rounds):
        print(f"{ranks} ranks: round {index + 1} of {args.rounds}", file=sys.stderr)
        sample(COLLIGO, [args.colligo, "bench", "-n", ranks, "--op", ",".join(ops), "--sizes", args.sizes, "--json"])
        pairs = [word for cell in samples for word in cell]
        for mpi, program in programs.items():
            sample(mpi.title, [*mpi.launcher(ranks, len(cores)), program, *pairs], mpi.environment())

    cells = [
        {"op": op, "bytes": size, "us": {library: median(us) for library, us in times.items()}, "rounds_us": times}
        for (op, size), times in samples.items()
    ]
    return {"ranks": ranks, "cores": min(ranks, len(cores)), "cells": cells, "means": geometric_means(cells)}


def footprint(args: argparse.Namespace, ranks: int, what: str, amount: int) -> Record:
    print(f"{ranks} ranks: {what} {amount}", file=sys.stderr)
    command = [args.colligo, "run", "-n", ranks, args.build / "bench" / "footprint", what, amount]
    result = run_for_json(command, os.sched_getaffinity(0))
    del result["version"]
    return result


def machine() -> Record:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    return {"processor": processor, "cores": len(os.sched_getaffinity(0)), "kernel": platform.release()}


def measure(args: argparse.Namespace) -> Record:
    cores = sorted(os.sched_getaffinity(0))
    version = subprocess.check_output([args.colligo, "--version"], text=True).split()[-1]
    results: Record = {"version": 1, "machine": machine(), "libraries": {COLLIGO: version}, "rounds": args.rounds}
    races = {
        "speed": (args.ranks, cores, args.ops, [MPIS[peer] for peer in args.peers]),
        "crowded": (8, cores[:2], ["all_reduce"], [MPIS["openmpi"]]),
    }
    for part, (ranks, allowed, ops, mpis) in races.items():
        if part in args.parts:
            results[part] = race(args, ranks, allowed, ops, mpis)
            results["libraries"] |= {mpi.title: mpi.version() for mpi in mpis}
    if "wait" in args.parts:
        results["wait"] = {"seconds": WAIT_SECONDS, **footprint(args, 2, "wait", WAIT_SECONDS)}
    if "memory" in args.parts:
        results["memory"] = [
            {"ranks": ranks, "bytes": size, **footprint(args, ranks, "memory", size)}
            for ranks, size in ((2, 4 << 20), (2, 64 << 20), (8, 8 << 20))
        ]
    return results


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = list(dict.fromkeys(text.split(",")))
        for word in words:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return words

    return parse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in (("--parts", PARTS), ("--ops", OPS), ("--peers", MPIS)):
        parser.add_argument(flag, type=some_of(choices), default=list(choices), help=f"some of {','.join(choices)}")
    parser.add_argument("--sizes", default="32,1K,16K,256K,4M,64M", help="as for colligo bench (%(default)s)")
    parser.add_argument("--ranks", type=positive, default=2, help="for the speed part (%(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each library (%(default)s)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build tree")
    parser.add_argument("--json", type=Path, help="where the results go (BUILD/bench/results.json)")
    args = parser.parse_args()
    args.colligo = args.build / "bin" / "colligo"
    for program in (args.colligo, args.build / "bench" / "footprint"):
        if not program.exists():
            parser.error(f"{program} is not built")

    results = measure(args)
    print(markdown(results))
    (args.json or args.build / "bench" / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
