#!/usr/bin/env python3
"""Measures Colligo beside its peers, prints Markdown and draws plots. docs/performance.md has the method.

The results of each part are saved as it ends, and replace only that part's earlier ones.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import report
from parts import COLLIGO, OPS, PARTS, Setup
from peers import PEERS, ROOT
from race import Record
from wire import NETWORKS

VERSION = 2
PAGE = ROOT / "docs" / "performance.md"


def machine() -> Record:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    kernel = ".".join(platform.release().split(".")[:2])
    return {"processor": processor, "cores": len(os.sched_getaffinity(0)), "kernel": kernel}


def earlier_results(file: Path) -> Record:
    """Those of another format or machine are not carried over."""
    fresh = {"version": VERSION, "machine": machine()}
    saved: Record = json.loads(file.read_text()) if file.exists() else {}
    return saved if fresh.items() <= saved.items() else fresh | {"libraries": {}, "parts": {}}


def measure(setup: Setup, names: list[str], file: Path) -> Record:
    results = earlier_results(file)
    is_standard = setup == Setup(setup.build)
    setup.versions[COLLIGO] = subprocess.check_output([setup.command, "--version"], text=True).split()[-1]
    for name in names:
        print(f"measuring: {name}", file=sys.stderr)
        start = time.monotonic()
        results["parts"][name] = PARTS[name](setup) | {"standard": is_standard}
        results["libraries"] |= setup.versions
        file.write_text(json.dumps(results, indent=1) + "\n")
        print(f"  took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return results


def draw(results: Record, folder: Path) -> None:
    import plots  # Only this needs matplotlib.

    plots.draw(results["parts"], folder)
    print(f"the plots are in {folder}", file=sys.stderr)


def publish(results: Record) -> None:
    if lacking := [name for name in PARTS if not results["parts"].get(name, {}).get("standard")]:
        raise SystemExit(f"not published: first run --parts {','.join(lacking)} with no other choice")
    draw(results, PAGE.with_name("plots"))
    PAGE.write_text(report.filled(PAGE.read_text(), report.blocks(results) | report.PLOTS))


def some_of(choices: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        words = tuple(dict.fromkeys(text.split(",")))
        for word in words:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return words

    return parse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    shifts = {"K": 10, "M": 20, "G": 30}
    return tuple(sorted({positive(word.rstrip("KMG")) << shifts.get(word[-1:], 0) for word in text.split(",")}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    lists = {"--parts": [*PARTS, "none"], "--ops": OPS, "--peers": list(PEERS), "--networks": list(NETWORKS)}
    for flag, choices in lists.items():
        parser.add_argument(flag, type=some_of(choices), default=tuple(choices), help=f"some of {', '.join(choices)}")
    parser.add_argument("--sizes", type=sizes, default=Setup.sizes, help="such as 32,4M (each part has its own)")
    parser.add_argument("--ranks", type=positive, default=Setup.ranks, help="for the speed part (%(default)s)")
    parser.add_argument("--rounds", type=positive, default=Setup.rounds, help="of turns (%(default)s)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build tree")
    parser.add_argument("--json", type=Path, help="where the results are kept (BUILD/bench/results.json)")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--no-plots", action="store_true", help="do not draw BUILD/bench/plots")
    output.add_argument("--publish", action="store_true", help="write the tables and plots into docs/")
    args = parser.parse_args()
    setup = Setup(args.build, args.ops, args.sizes, args.peers, args.ranks, args.rounds, args.networks)
    for program in (setup.command, setup.footprint):
        if not program.exists():
            parser.error(f"{program} is not built")

    names = [name for name in args.parts if name in PARTS]
    if "wire" in names and os.geteuid() != 0:
        print("leaving out the part wire: its network namespaces need root", file=sys.stderr)
        names.remove("wire")
    results = measure(setup, names, args.json or args.build / "bench" / "results.json")
    shown = results | {"parts": {name: results["parts"][name] for name in names}} if names else results
    print("\n\n".join(f"### {name}\n\n{block}" for name, block in report.blocks(shown).items()))
    if args.publish:
        publish(results)
    elif not args.no_plots:
        draw(results, args.build / "bench" / "plots")


if __name__ == "__main__":
    main()
