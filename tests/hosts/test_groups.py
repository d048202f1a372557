"""Groups between real network namespaces, over TCP: results, blame, and the bytes on the wire."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from namespaces import LAYOUTS
from waiting import eventually

# The ranks of the property tests that make up these layouts; the pretend hosts of the quick tests cover the rest.
SUITE = "Ranks.*/4:Collectives.Named*:Messages.*:Mismatch.*:Timeout.*:Abort.*:Subgroups.*:Arguments.*"

LOOP = """
import colligo, json, numpy, os, sys, time
world = colligo.init(device_type="cpu")
data = numpy.zeros(int(sys.argv[1]), "float32")
world.barrier()
if sys.argv[2] == "fork" and os.fork() == 0:
    time.sleep(60)
print("ready", flush=True)
try:
    while True:
        world.recv(data, 3 - world.rank) if sys.argv[2] == "recv" else world.all_reduce(data)
except colligo.Error as error:
    print(json.dumps([time.monotonic(), type(error).__name__, list(error.culprits), str(error)]), flush=True)
"""

SUM = """
import colligo, numpy, sys
world = colligo.init(device_type="cpu")
steps = numpy.arange(int(sys.argv[2])) % 251
data = (steps + world.rank).astype(sys.argv[1])
world.all_reduce(data)
assert (data == 4 * steps + 6).all()
"""


def start_looping(network, layout, count, mode, env=None):
    ranks = network.start_ranks(layout, [sys.executable, "-c", LOOP, count, mode], env)
    eventually(
        lambda: all("ready" in rank.output for rank in ranks), explain=lambda: [rank.complaints for rank in ranks]
    )
    return ranks


def expect_errors(ranks, since, limit, kind, culprits, part):
    for rank in ranks:
        at, *error, text = json.loads(rank.finish().splitlines()[-1])
        assert error == [kind, culprits] and part in text, text
        assert at - since < limit, text


@pytest.mark.parametrize("layout", ["2x2", "3+1", "interleaved"])
def test_the_suites_pass_between_hosts(network, root, layout):
    env = os.environ | {
        "TEST_HOSTS": ",".join(map(str, LAYOUTS[layout])),
        "TEST_NAMESPACES": ",".join(f"/proc/{host.pid}/ns/net" for host in network.first(2)),
    }
    done = subprocess.run([root / "build/tests/group_test", f"--gtest_filter={SUITE}"], env=env, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
    assert min(network.hosts[1].traffic()) > 1_000_000


@pytest.mark.parametrize(
    ("layout", "victim", "count", "mode"),
    [("2x2", 0, 8, "sum"), ("interleaved", 3, 1 << 20, "sum"), ("3+1", 3, 8, "fork"), ("2x2", 2, 8, "recv")],
)
def test_a_killed_rank_is_named_within_a_second(network, layout, victim, count, mode):
    ranks = start_looping(network, layout, count, mode)
    since = time.monotonic()
    ranks.pop(victim).kill()
    expect_errors(ranks, since, 1, "PeerLost", [victim], f"rank {victim} (host node")


@pytest.mark.parametrize(("setting", "limit", "count", "mode"), [("", 10, 1 << 20, "sum"), ("3", 3, 8, "recv")])
def test_a_cut_off_host_is_named_in_time(network, setting, limit, count, mode):
    ranks = start_looping(network, "2x2", count, mode, {"COLLIGO_HOST_TIMEOUT": setting})
    network.hosts[0].cut_off()  # The store's host.
    since = time.monotonic()
    expect_errors(ranks[2:], since, limit, "Unresponsive", [0, 1], "cut off")
    expect_errors(ranks[:2], since, limit, "Unresponsive", [2, 3], "cut off")


def test_a_job_that_is_suspended_in_mid_transfer_goes_on(network):
    ranks = start_looping(network, "2x2", 1 << 22, "sum", {"COLLIGO_HOST_TIMEOUT": "3"})
    for rank in ranks:
        rank.send_signal(signal.SIGSTOP)
    time.sleep(5)
    for rank in ranks:
        rank.send_signal(signal.SIGCONT)
    sent = network.hosts[1].traffic()[0]
    eventually(lambda: network.hosts[1].traffic()[0] > sent + (100 << 20) or ranks[0].poll() is not None)
    assert [rank.output for rank in ranks] == ["ready\n"] * 4


@pytest.mark.parametrize(("dtype", "width", "bound"), [("float32", 4, 1.1), ("float16", 2, 1.6)])
def test_a_large_sum_crosses_the_wire_once(network, dtype, width, bound):
    count = 8 << 20
    network.run_ranks("2x2", [sys.executable, "-c", SUM, dtype, count])
    shares = [total / (count * width) for total in network.hosts[0].traffic()]
    print(f"{dtype}: sent {shares[0]:.4f} and received {shares[1]:.4f} times the vector")
    assert all(bound - 0.1 <= share <= bound for share in shares)


def test_without_a_route_the_error_lists_each_address(network, tmp_path):
    # The ranks meet through a file, and then find that their hosts share no network.
    hosts = [network.add_host(families=[4]), network.add_host(families=[6])]
    for host in hosts:
        host.add_bridge()
    script = "import colligo, sys; colligo.init(rank=int(sys.argv[1]), size=2, store=colligo.file_store(sys.argv[2]))"
    ranks = [host.start([sys.executable, "-c", script, rank, tmp_path / "store"]) for rank, host in enumerate(hosts)]
    for rank, other in zip(ranks, reversed(hosts), strict=True):
        rank.finish(status=1)
        assert f"{other.address} port " in rank.complaints and "Network is unreachable" in rank.complaints
        assert "172.17.0.1 port " in rank.complaints and "Connection refused" in rank.complaints
