"""Reno replaces a default of BBR between hosts that are near each other. Any other choice stands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import Network

# Prints the congestion control of each connection that has brought it an array, on both ends.
JOB = """
import colligo, numpy, re, subprocess
world = colligo.init(device_type="cpu")
data = numpy.zeros(1 << 17)
world.all_reduce(data)
world.sendrecv(data, 1 - world.rank, data.copy(), 1 - world.rank)
world.barrier()
for line in subprocess.check_output(["ss", "--tcp", "--info"], text=True).splitlines():
    if re.search(r"bytes_(received|sent):[0-9]{7}", line):
        print(line.split()[0])
world.barrier()
"""


def algorithms_in_use(network: Network) -> list[str]:
    """Each of the two ranks has a connection for collectives, and one for messages in each direction."""
    return "".join(network.run_ranks("1+1", [sys.executable, "-c", JOB])).split()


@pytest.fixture
def default(network: Network) -> str:
    return network.first(2)[0].shell("cat /proc/sys/net/ipv4/tcp_congestion_control").strip()


def test_near_hosts_do_not_run_bbr(network: Network, default: str) -> None:
    assert algorithms_in_use(network) == 6 * ["reno" if default.startswith("bbr") else default]


def test_the_choice_of_a_route_stands(network: Network, default: str) -> None:
    for host in network.hosts:
        host.shell(f"ip route replace 10.77.0.0/24 dev eth0 congctl {default}")
    assert algorithms_in_use(network) == 6 * [default]


def test_distant_hosts_run_the_default(network: Network, default: str, tmp_path: Path) -> None:
    source, line = Path(__file__).parents[2] / "bench" / "delay_line.cpp", tmp_path / "delay_line"
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++20", source, "-o", line], check=True)
    network.hosts[0].delay(line, 4000)
    assert algorithms_in_use(network) == 6 * [default]
