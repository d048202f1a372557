"""Runs contenders in turn, and sums up their times."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median
from typing import Any

Record = dict[str, Any]
Contender = Callable[[Sequence[int]], list[Record]]  # From sizes to rows as `colligo bench --json` has them.

LARGEST_QUICK = 4 << 20
QUICK_TURNS = 3


def run(command: Sequence[object], cores: Collection[int], env: Mapping[str, str] | None = None) -> str:
    """Returns the output. The command inherits the cores from this process."""
    words = [str(word) for word in command]
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        done = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    finally:
        os.sched_setaffinity(0, allowed)
    if done.returncode != 0:
        raise SystemExit(f"{done.stdout}status {done.returncode} from: {shlex.join(words)}")
    return done.stdout


def run_for_json(command: Sequence[object], cores: Collection[int], env: Mapping[str, str] | None = None) -> Record:
    return json_in(run(command, cores, env), command)


def json_in(output: str, command: Sequence[object]) -> Record:
    result = re.search(r"^\{.*\}$", output, re.MULTILINE | re.DOTALL)  # A library may print warnings around it.
    if result is None:
        raise SystemExit(f"{output}no result from: {shlex.join(map(str, command))}")
    return dict(json.loads(result[0]))


def race(contenders: Mapping[str, Contender], sizes: Sequence[int], rounds: int) -> list[Record]:
    """Returns a cell for each op and size, with every contender's samples in `samples_us` and their median in `us`.

    The contenders take turns, so that a drift in the machine's speed falls on all alike. Small sizes vary most and cost
    least, so they get several turns in a round. Of a contender's variants, the one with the lowest median counts.
    """
    quick = [size for size in sizes if size <= LARGEST_QUICK]
    turns = [quick] * QUICK_TURNS + [[size] for size in sizes if size > LARGEST_QUICK]
    samples: dict[tuple[str, int], Record] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for number in range(1, rounds + 1):
        print(f"  round {number} of {rounds}", file=sys.stderr)
        for turn in filter(None, turns):
            for name, contender in contenders.items():
                for row in contender(turn):
                    samples[row["op"], row["bytes"]][name][row.get("variant")].append(row["us"])

    ops = list(dict.fromkeys(op for op, _ in samples))
    return [summed_up(op, size, samples[op, size]) for op in ops for size in sizes]


def summed_up(op: str, size: int, samples: Record) -> Record:
    """A contender that failed in any turn has the time None."""
    best: dict[str, list[float]] = {
        name: min((times for times in variants.values() if None not in times), key=median, default=[])
        for name, variants in samples.items()
    }
    medians = {name: median(times) if times else None for name, times in best.items()}
    return {"op": op, "bytes": size, "us": medians, "samples_us": best}
