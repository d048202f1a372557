"""Behind a deep queue a round trip takes seconds. That makes no rank frozen or late, and hides none that is."""

import json
import signal
import sys
import time

import pytest
from waiting import eventually

# Prints what the call raised, and then the members of the shrunk group if it is asked to.
JOB = """
import colligo, json, numpy, sys
call, count, timeout = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
world = colligo.init(device_type="cpu")
steps = numpy.arange(count, dtype="int32")
data = steps + world.rank
peer = (world.rank + world.size // 2) % world.size
world.barrier()
print("ready", flush=True)
try:
    if call == "all_reduce":
        world.all_reduce(data, timeout=timeout)
        assert (data == world.size * steps + sum(range(world.size))).all()
    elif world.rank < peer:  # The send returns long before its data has arrived. Both ends then wait in a recv.
        world.send(data, peer, timeout=timeout)
        world.recv(data[:1], peer, timeout=timeout)
    else:
        world.recv(data, peer, timeout=timeout)
        assert (data == steps + peer).all()
        world.send(data[:1], peer)
    print(json.dumps(["nothing", [], ""]), flush=True)
except colligo.Error as error:
    print(json.dumps([type(error).__name__, list(error.culprits), str(error)]), flush=True)
    if "shrink" in sys.argv:
        print(json.dumps(list(world.shrink().members)))
"""


@pytest.fixture
def start(network, require):
    """Starts a job on two hosts that get 250 kB/s each, with room for 2 s in the queue."""
    require("tc")
    for host in network.first(2):
        host.slow_down(2000, 2)

    def start_job(layout, call, count, timeout=None, *more):
        ranks = network.start_ranks(layout, [sys.executable, "-c", JOB, call, count, json.dumps(timeout), *more])
        eventually(lambda: all("ready" in r.output for r in ranks), explain=lambda: [r.complaints for r in ranks])
        return ranks

    return start_job


def outcome(rank):
    return json.loads(rank.finish().splitlines()[1])


@pytest.mark.parametrize(("call", "count"), [("all_reduce", 1_500_000), ("message", 500_000)])
def test_a_long_transfer_succeeds_in_silence(start, call, count):
    ranks = start([0, 0, 0, 0, 1, 1, 1, 1] if call == "all_reduce" else "2x2", call, count)
    assert [outcome(rank) for rank in ranks] == [["nothing", [], ""]] * len(ranks)
    assert [rank.complaints for rank in ranks] == [""] * len(ranks)


@pytest.mark.parametrize("call", ["all_reduce", "message"])
def test_a_timeout_blames_nobody_and_all_can_shrink(start, call):
    for rank in start("2x2", call, 3_000_000, 4, "shrink"):
        kind, culprits, text = outcome(rank)
        assert (kind, culprits) == ("Timeout", []) and "the transfer is slow" in text, text
        assert json.loads(rank.output.splitlines()[2]) == [0, 1, 2, 3]


@pytest.mark.parametrize(("layout", "timeout"), [("2x2", None), ("2x2", 5), ("3+1", None)])
def test_a_stopped_rank_is_still_named_by_all(network, start, layout, timeout):
    *others, victim = start(layout, "all_reduce", 3_000_000, timeout)
    eventually(lambda: network.hosts[1].traffic()[1] > 500_000)
    victim.send_signal(signal.SIGSTOP)
    assert [outcome(rank)[:2] for rank in others] == [["Unresponsive", [3]]] * 3


def test_a_message_that_is_stuck_in_the_network_is_no_deadlock(network, require):
    require("nft")
    network.first(2)
    network.lose_long_packets()  # The ranks can still ask each other what they wait for.
    ranks = network.start_ranks("1+1", [sys.executable, "-c", JOB, "message", 2000, "null"])
    eventually(lambda: all("ready" in rank.output for rank in ranks))
    time.sleep(5)
    assert [rank.poll() for rank in ranks] == [None] * 2
    network.heal()
    assert [outcome(rank) for rank in ranks] == [["nothing", [], ""]] * 2


# The first call measures the links, so the later ones are paced and have shorter chunks.
PACED = """
import colligo, numpy
world = colligo.init(device_type="cpu")
rank, size, each = world.rank, world.size, 100_003
steps = numpy.arange(size * each, dtype="int32").reshape(size, each)
ranks = numpy.arange(size, dtype="int32").reshape(size, 1)
for turn in range(1, 3):
    values = steps * turn + rank
    whole, part = values.copy(), numpy.empty(each, "int32")
    world.all_reduce(whole)
    assert (whole == size * steps * turn + ranks.sum()).all()
    world.reduce_scatter(part, values)
    assert (part == whole[rank]).all()
    world.all_gather(whole, values[0])
    assert (whole == steps[0] * turn + ranks).all()
    world.all_to_all(values, values)
    assert (values == steps[rank] * turn + ranks).all()
    whole = steps + rank
    world.broadcast(whole, turn)
    assert (whole == steps + turn).all()
"""


@pytest.mark.parametrize("layout", [[0, 1, 2, 0, 0], [0, 0, 1, 1, 2, 2, 3, 3]])
def test_paced_calls_are_right_on_hosts_of_several_ranks(network, require, layout):
    require("tc")
    for host in network.first(max(layout) + 1):
        host.shape(200)
    network.run_ranks(layout, [sys.executable, "-c", PACED])
