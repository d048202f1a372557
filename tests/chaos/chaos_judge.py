"""Holds what the ranks of a round saw against what was done to them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from chaos_plan import Plan

HARNESS = -1


@dataclass(frozen=True)
class Event:
    """A rank logs init, group, ok, error, shrink, wrong, done, and the kill or stop that it is about to suffer.

    Before an error of a subgroup, it logs that subgroup.

    The harness logs what it does, and when that is over.
    """

    time: float
    rank: int
    kind: str
    detail: str = ""  # Of an error, its phase and its type.
    ranks: frozenset[int] = frozenset()  # Members, culprits or a side, always numbered as in the job.
    text: str = ""

    @staticmethod
    def parse(line: str) -> "Event":
        time, rank, kind, detail, ranks, text = line.split("\t", 5)
        return Event(float(time), int(rank), kind, detail, frozenset(int(r) for r in ranks.split(",") if r), text)

    def __str__(self) -> str:
        who = "harness" if self.rank == HARNESS else f"rank {self.rank}"
        return f"{self.time:.4f} {who}: {self.kind} {self.detail} {sorted(self.ranks) or ''} {self.text}"


class History:
    def __init__(self, plan: Plan):
        self.plan = plan
        self.everyone = frozenset(range(len(plan.hosts)))
        self.events: list[Event] = []

    def of(self, kind: str, rank: int | None = None, by: float = float("inf")) -> list[Event]:
        return [e for e in self.events if e.kind == kind and rank in (None, e.rank) and e.time <= by]

    def who(self, kind: str, by: float = float("inf")) -> frozenset[int]:
        return frozenset(event.rank for event in self.of(kind, by=by))

    def gave_up(self, by: float = float("inf"), phases: tuple[str, ...] = ("init", "shrink")) -> frozenset[int]:
        return frozenset(event.rank for event in self.of("error", by=by) if event.detail.startswith(phases))

    def parted_from(self, rank: int, by: float = float("inf")) -> frozenset[int]:
        sides = [event.ranks for event in self.of("partition", by=by)]
        return frozenset(other for side in sides for other in self.everyone if (other in side) != (rank in side))

    def members(self, rank: int, by: float = float("inf")) -> frozenset[int]:
        return groups[-1].ranks if (groups := self.of("group", rank, by)) else self.everyone


def has_majority(side: frozenset[int], voters: frozenset[int]) -> bool:
    votes = 2 * len(side & voters)
    return votes > len(voters) or (votes == len(voters) > 0 and min(voters) in side)


def subsets(ranks: frozenset[int]) -> Iterator[frozenset[int]]:
    return (frozenset(some) for size in range(len(ranks) + 1) for some in itertools.combinations(ranks, size))


def is_secondary(history: History, error: Event, guilty: frozenset[int]) -> bool:
    """Whether `error` blames ranks that left a group over an error in another, where it could name no better."""
    earlier = history.of("error", by=error.time)
    if not error.ranks or not error.ranks <= guilty | {other.rank for other in earlier if other != error}:
        return False
    if error.detail == "call Aborted":
        return "shrinking" in error.text
    subgroups = history.of("subgroup", error.rank, error.time)
    in_subgroup = subgroups and not any(
        subgroups[-1].time < g.time <= error.time for g in history.of("group", error.rank)
    )
    members = subgroups[-1].ranks if in_subgroup else history.members(error.rank, error.time)
    # The rank that left may have passed on an error whose culprit is no member either.
    passed_on = frozenset().union(*(other.ranks for other in earlier if other.rank in error.ranks))
    return error.detail in ("call PeerLost", "call Unresponsive") and bool(passed_on - members)


def judge_blame(history: History, error: Event) -> Iterator[str]:
    phase, kind = error.detail.split()
    rank, time, culprits = error.rank, error.time, error.ranks
    killed, stopped, parted = history.who("kill", time), history.who("stop", time), history.parted_from(rank, time)
    silent = stopped | parted
    if parted and history.of("healing", by=time):
        silent = history.everyone  # The other side's verdict may have come through.
    if kind == "Aborted" and rank in silent | (history.everyone if parted else frozenset()):
        return  # Whether it was rightly left out is for `judge_shrink`.

    in_world = history.plan.workload != "groups"
    # Who gave up is not the first cause, except to a rank that slept through that.
    may_know_no_better = rank in stopped or history.of("error", rank, time)[0] != error
    gone = killed | (history.gave_up(time) if may_know_no_better else frozenset())
    if history.plan.workload == "groups" and phase == "call" and is_secondary(history, error, gone | silent):
        return
    if phase == "init" and kind in ("Timeout", "PeerLost", "Unresponsive"):
        guilty, named = gone | silent, True
    elif kind == "Unresponsive":
        guilty, named = gone | silent, bool(culprits & silent)
    else:
        guilty, named = gone | silent, kind == "PeerLost" and phase == "call" and bool(culprits & gone)
    if not guilty:
        yield "false alarm"
    elif not named or not culprits or not culprits <= guilty & history.members(rank, time):
        yield "wrong blame"
    elif phase == "call" and len(history.plan.faults) == 1 and parted and rank not in silent and in_world:
        hosts = {history.plan.hosts[culprit] for culprit in culprits}
        if any(history.plan.hosts[other] in hosts for other in history.members(rank, time) - culprits):
            yield "wrong blame"  # A host is cut off as a whole.


def judge_shrink(history: History, outcome: Event, before: frozenset[int]) -> Iterator[str]:
    """`outcome` is the new group, or the error."""
    rank, time = outcome.rank, outcome.time
    killed, stopped, parted = history.who("kill", time), history.who("stop", time), history.parted_from(rank, time)
    dead = (killed | history.gave_up(time, ("init",))) & before
    side = before - dead - stopped - parted
    if outcome.kind == "group":
        if not side | {rank} <= outcome.ranks | history.gave_up(time) or not outcome.ranks <= before:
            yield "wrong group"
        gone = (dead | history.gave_up(time)) & before
        if not any(has_majority(outcome.ranks, before - known) for known in subsets(gone)):
            yield "minority went on"
    elif rank not in stopped | killed:
        # Of a death beyond a partition, or of one that follows a stop, this side may or may not have heard.
        unsure = dead & (parted | stopped)
        if all(has_majority(side, before - (dead - unheard)) for unheard in subsets(unsure)):
            yield "majority gave up"


def judge(history: History) -> list[tuple[str, Event]]:
    """What is wrong, and the event that shows it."""
    findings = [("wrong result", event) for event in history.of("wrong")]
    findings += [(finding, error) for error in history.of("error") for finding in judge_blame(history, error)]
    lineage: dict[int, Event] = {}
    for rank in history.everyone:
        groups = history.of("group", rank)
        for generation, group in enumerate(groups):
            first = lineage.setdefault(generation, group)
            if (group.ranks, group.text) != (first.ranks, first.text):
                findings.append(("groups differ", group))
        refusals = [error for error in history.of("error", rank) if error.detail.startswith("shrink")]
        for before, outcome in zip(groups, groups[1:] + refusals, strict=False):
            findings += [(finding, outcome) for finding in judge_shrink(history, outcome, before.ranks)]
    return findings
