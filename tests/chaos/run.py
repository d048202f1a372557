#!/usr/bin/env python3
"""Kills, stops, slows and cuts off ranks at seeded moments, checks how jobs cope, and prints Markdown. Needs root."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

sys.path += [str(Path(__file__).resolve().parents[2] / folder) for folder in ("tests/hosts", "bench")]
from chaos_judge import History, judge
from chaos_plan import Plan, draw, draw_kill_on_one_host
from chaos_round import Round
from namespaces import Network

from report import table

TRANSPORTS = ["shm", "tcp", "ucx"]


@dataclass
class Outcome:
    history: History
    findings: list[str]


def tell(game: Round, findings: list[str]) -> str:
    plan = game.history.plan
    lines = [f"seed {plan.seed}: {plan}", *(f"  FOUND {finding}" for finding in findings)]
    latest = {}
    for event in sorted(game.history.events, key=lambda event: event.time):
        if event.kind != "ok" or latest.get(event.rank) != "ok":
            lines.append(f"  {event}")
        latest[event.rank] = event.kind
    for rank, process in enumerate(game.ranks):
        said = (process.output + process.complaints)[-2000:]
        lines.append(f"  rank {rank}: pid {process.pid}, status {process.poll()} {said}")
    return "\n".join(lines)


def play_all(plans: Iterator[Plan], verbose: bool) -> list[Outcome]:
    """Takes rounds from `plans`, which others share, on hosts of its own."""
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(Path(folder))) as network:
        for plan in plans:
            if plan.transport == "ucx":
                for host in network.first(max(plan.hosts) + 1):
                    host.await_link()
            with contextlib.closing(Round(network, plan)) as game:
                troubles = game.play()
                faults = judge(game.history)
                if troubles or faults or verbose:
                    print(tell(game, troubles + [f"{what}: {event}" for what, event in faults]), flush=True)
            outcomes.append(Outcome(game.history, troubles + [what for what, _ in faults]))
    return outcomes


def reaction(history: History) -> tuple[float, float] | None:
    """Seconds from a lone fault until the last survivor had its error, and until it had completed a call again."""
    fault, *others = history.plan.faults
    survivors = history.who("done")
    if others or fault.phase != "call" or fault.lasts or not survivors:
        return None
    struck = history.of(fault.kind)[0].time
    errors = [history.of("error", rank)[0].time for rank in survivors]
    formed = {rank: history.of("group", rank)[-1].time for rank in survivors}
    calls = [next(ok.time for ok in history.of("ok", rank) if ok.time >= formed[rank]) for rank in survivors]
    return max(errors) - struck, max(calls) - struck


def summarise(outcomes: list[Outcome]) -> str:
    histories = [outcome.history for outcome in outcomes]
    struck: dict[str, Counter[str]] = defaultdict(Counter)
    for history in histories:
        struck["rounds"][history.plan.transport] += 1
        struck[f"rounds of {history.plan.workload}"][history.plan.transport] += 1
        for fault in history.plan.faults:
            if history.of(fault.kind, fault.rank):
                struck[f"{fault.kind} during {fault.phase}"][history.plan.transport] += 1
    counts = [[what, *(str(struck[what][transport]) for transport in TRANSPORTS)] for what in sorted(struck)]

    samples = defaultdict(list)
    for outcome in outcomes:
        if not outcome.findings and (times := reaction(outcome.history)):
            samples[f"{outcome.history.plan.faults[0].kind}, {outcome.history.plan.transport}"].append(
                (*times, outcome.history.plan.seed)
            )
    speeds = []
    for what, rows in sorted(samples.items()):
        detect, recover, seeds = zip(*rows, strict=True)
        cells = [f"{1e3 * pick(column):,.0f}" for column in (detect, recover) for pick in (median, max)]
        speeds.append([what, str(len(rows)), *cells, str(seeds[recover.index(max(recover))])])

    errors = Counter(" in ".join(e.detail.split()[::-1]) for history in histories for e in history.of("error"))
    shrunk = sum(max(len(history.of("group", rank)[1:]) for rank in history.everyone) for history in histories)
    return "\n\n".join(
        [
            table(["", *TRANSPORTS], counts),
            table(
                ["ms after one", "rounds", "to detect, median", "worst", "to recover, median", "worst", "its seed"],
                speeds,
            ),
            f"{shrunk} groups were shrunk. Errors: {', '.join(f'{n} {what}' for what, n in sorted(errors.items()))}.",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first; the rest count up")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="run just these, and print their logs")
    parser.add_argument("--also", type=int, nargs="+", default=[], metavar="SEED", help="further rounds")
    parser.add_argument("--at-once", type=int, default=12, help="rounds side by side (default: %(default)s)")
    parser.add_argument("--time-kills", action="store_true", help="only kill one of four ranks on a host, one by one")
    args = parser.parse_args()
    if os.geteuid() != 0:
        print("skipped: network namespaces need root")
        return 0

    seeds = args.replay or [*range(args.first, args.first + args.rounds), *args.also]
    plans = iter([(draw_kill_on_one_host if args.time_kills else draw)(seed) for seed in seeds])
    workers = 1 if args.time_kills else min(args.at_once, len(seeds))
    start = time.monotonic()
    with ThreadPoolExecutor(workers) as pool:
        shares = [pool.submit(play_all, plans, bool(args.replay)) for _ in range(workers)]
        try:
            outcomes = [outcome for share in shares for outcome in share.result()]
        finally:
            list(plans)  # After an interrupt, no further round begins.

    print(summarise(outcomes), end="\n\n")
    failed = sorted(outcome.history.plan.seed for outcome in outcomes if outcome.findings)
    for finding in sorted({finding for outcome in outcomes for finding in outcome.findings}):
        print(f"{finding}: --replay", *sorted(o.history.plan.seed for o in outcomes if finding in o.findings))
    print(f"{len(outcomes) - len(failed)} rounds passed and {len(failed)} failed in {time.monotonic() - start:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
