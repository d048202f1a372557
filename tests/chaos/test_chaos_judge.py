"""The judge of the chaos run passes what is right, and finds each kind of wrong in a made-up history."""

import pytest
from chaos_judge import HARNESS, Event, History, judge
from chaos_plan import Fault, Plan


def findings(fault, *stories, workload="collectives"):
    """Four ranks on two hosts start well. Each story is what some of them then log: (ranks, kind, detail, named)."""
    history = History(Plan(0, "tcp", [0, 0, 1, 1], [Fault(fault, "call", 0)], workload))
    for time, (ranks, kind, detail, named) in enumerate([(range(4), "group", "", range(4)), *stories]):
        history.events += [Event(time, rank, kind, detail, frozenset(named)) for rank in ranks]
    return {finding for finding, _ in judge(history)}


def fail(ranks, kind, culprits, phase="call"):
    return ranks, "error", f"{phase} {kind}", culprits


def form(ranks, members=None):
    return ranks, "group", "", members or ranks


KILL = ([3], "kill", "", [])
STOP = ([3], "stop", "", [])
PARTITION = ([HARNESS], "partition", "", [0, 1])
CUT = (PARTITION, fail([0, 1], "Unresponsive", [2, 3]), fail([2, 3], "Unresponsive", [0, 1]))
LOST = (KILL, fail([0, 1, 2], "PeerLost", [3]))
FROZEN = (STOP, fail([0, 1, 2], "Unresponsive", [3]), form([0, 1, 2]), fail([3], "Unresponsive", [3]))


@pytest.mark.parametrize(
    ("fault", "stories", "expected"),
    [
        ("kill", [*LOST, form([0, 1, 2])], []),
        ("stop", [*FROZEN, fail([3], "Aborted", [], "shrink")], []),
        ("partition", [*CUT, form([0, 1]), fail([2, 3], "Unresponsive", [0, 1], "shrink")], []),
        ("kill", [([1, 2, 3], "kill", "", []), fail([0], "PeerLost", [2]), form([0])], []),
        ("loss", [([0], "wrong", "", [])], ["wrong result"]),
        ("loss", [fail([0], "Unresponsive", [2, 3])], ["false alarm"]),
        ("slowness", [fail([0], "Unresponsive", [2, 3])], ["false alarm"]),
        ("kill", [KILL, fail([0], "PeerLost", [2, 3])], ["wrong blame"]),
        ("kill", [KILL, fail([0], "PeerLost", [])], ["wrong blame"]),
        ("kill", [KILL, fail([0], "Unresponsive", [3])], ["wrong blame"]),
        ("kill", [KILL, fail([0], "Timeout", [3])], ["wrong blame"]),
        ("stop", [STOP, fail([0], "PeerLost", [3])], ["wrong blame"]),
        ("partition", [PARTITION, fail([0], "Unresponsive", [2])], ["wrong blame"]),
        ("partition", [PARTITION, fail([0], "Unresponsive", [0, 1])], ["wrong blame"]),
        ("kill", [*LOST, form([0, 1])], ["wrong group"]),
        ("kill", [*LOST, form([0, 1], [0, 1, 2]), form([2], [0, 1, 2, 3])], ["groups differ"]),
        ("stop", [*FROZEN, form([3])], ["groups differ", "minority went on", "wrong group"]),
        ("partition", [*CUT, form([2, 3])], ["minority went on"]),
        ("partition", [*CUT, fail([0, 1], "Unresponsive", [2, 3], "shrink")], ["majority gave up"]),
    ],
)
def test_findings(fault, stories, expected):
    assert findings(fault, *stories) == set(expected)


@pytest.mark.parametrize(
    ("stories", "expected"),
    [
        ([KILL, fail([1], "PeerLost", [3]), ([0], "subgroup", "", [0, 1]), fail([0], "PeerLost", [1])], []),
        (
            [KILL, fail([1], "PeerLost", [3]), ([0], "subgroup", "", [0, 1, 3]), fail([0], "PeerLost", [1])],
            ["wrong blame"],
        ),
        ([KILL, ([0], "subgroup", "", [0, 1]), fail([0], "PeerLost", [1])], ["wrong blame"]),
    ],
)
def test_a_rank_that_leaves_after_an_error_may_be_blamed_only_where_the_culprit_is_no_member(stories, expected):
    assert findings("kill", *stories, workload="groups") == set(expected)
