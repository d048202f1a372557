"""Long collectives use every network card that reaches the peer, and a card that does not costs nothing."""

import json
import sys

import pytest
from namespaces import Host, Network, Process
from waiting import eventually

# Makes checked sums of 4 MiB until the file `stop` exists. After an error it prints that, and goes on in a new group.
JOB = """
import colligo, json, numpy, os, sys
world = colligo.init(device_type="cpu")
steps = numpy.arange(1 << 20, dtype="int32")
turn, stop = 0, False
while not stop:
    turn += 1
    data = steps * turn + world.rank
    try:
        world.all_reduce(data)
        stop = world.all_reduce(int(os.path.exists(sys.argv[1]))) > 0
    except colligo.Error as error:
        print(json.dumps(str(error)), flush=True)
        world, turn = world.shrink(), 0
        continue
    assert (data == world.size * steps * turn + sum(range(world.size))).all()
    print("sum", flush=True)
"""
MIB = 1 << 20


class Job:
    def __init__(self, network: Network, layout: list[int], **env: object):
        self._stop = network.hosts[0].folder / "stop"
        self.ranks: list[Process] = network.start_ranks(layout, [sys.executable, "-c", JOB, self._stop], env)

    def run(self, sums: int) -> None:
        """Waits for that many more."""
        goal = self.ranks[0].output.count("sum\n") + sums
        eventually(lambda: self.ranks[0].output.count("sum\n") >= goal, explain=lambda: self.ranks[0].complaints)

    def finish(self) -> list[list[str]]:
        """Returns each rank's errors."""
        self._stop.touch()
        return [[json.loads(line) for line in rank.finish().splitlines() if line != "sum"] for rank in self.ranks]


def with_two_cards(network: Network, count: int, mbit: tuple[int, int] = (200, 200)) -> list[Host]:
    for host in network.first(count):
        host.add_card()
        host.shape(mbit[0], "eth0")
        host.shape(mbit[1], "eth1")
    return network.hosts


def second_cards_shares(network: Network, layout: list[int]) -> list[float]:
    """Of the bytes that each host sends and receives, once the ranks have had three sums to learn the cards' rates."""

    def counters(card: str) -> list[int]:
        return [count for host in network.hosts for count in host.traffic(card)]

    job = Job(network, layout)
    job.run(3)
    before = counters("eth0"), counters("eth1")
    job.run(5)
    assert job.finish() == [[]] * len(layout)
    return [
        (second - second_before) / (first - first_before + second - second_before)
        for first_before, second_before, first, second in zip(*before, counters("eth0"), counters("eth1"), strict=True)
    ]


@pytest.fixture(autouse=True)
def shaping(require):
    require("tc")


@pytest.mark.parametrize(
    ("layout", "mbit", "least", "most"),
    [([0, 1, 2], (200, 200), 0.35, 0.65), ([0, 0, 1, 1], (200, 10), 0, 0.15), ([0, 1], (10, 200), 0.85, 1)],
)
def test_each_card_carries_what_its_speed_allows(network, layout, mbit, least, most):
    with_two_cards(network, max(layout) + 1, mbit)
    shares = second_cards_shares(network, layout)
    assert all(least < share < most for share in shares), shares


def test_cards_on_one_subnet_are_used_if_each_address_has_its_own_routes(network):
    for number, host in enumerate(with_two_cards(network, 2)):
        address = f"10.77.0.{number + 101}"
        host.plug("eth1", "switch")
        host.shell(f"""
            ip address flush dev eth1
            ip address add {address}/24 dev eth1
            ip route add 10.77.0.0/24 dev eth1 table 1
            ip rule add from {address} table 1
            echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore
            echo 2 > /proc/sys/net/ipv4/conf/all/arp_announce""")
    shares = second_cards_shares(network, [0, 1])
    assert all(0.35 < share < 0.65 for share in shares), shares


def cut_off(network: Network) -> dict[str, str]:
    network.hosts[1].cut_off("eth1")
    return {}


def drops_long_packets(network: Network) -> dict[str, str]:
    """The switch drops the jumbo frames, but the handshake needs none."""
    for host in network.hosts:
        host.shell("ip link set dev eth1 mtu 9000 gso_max_segs 1")
    return {}


def not_chosen(network: Network) -> dict[str, str]:
    for number, host in enumerate(network.hosts):
        host.shell(f"ip address add 10.77.9.{number + 1}/24 dev eth0")
    return {"COLLIGO_INTERFACE": "eth0"}


@pytest.mark.parametrize("fault", [cut_off, drops_long_packets, not_chosen])
def test_a_second_card_is_left_alone(network, fault):
    hosts = with_two_cards(network, 2)
    job = Job(network, [0, 1], **fault(network))
    job.run(5)
    assert job.finish() == [[], []]
    assert max(hosts[0].traffic("eth1")) < MIB / 4


def test_more_addresses_on_one_card_make_no_more_connections(network):
    for number, host in enumerate([network.add_host(families=[4, 6]) for _ in range(2)]):
        host.shell(f"ip address add 10.77.9.{number + 1}/24 dev eth0")
        host.add_bridge()
    job = Job(network, [0, 1])
    job.run(5)
    connections = network.hosts[0].shell("ss --no-header --tcp --numeric")
    assert job.finish() == [[], []]
    assert "10.77.0.2" in connections and "10.77.9." not in connections and "fd77" not in connections, connections


def test_a_card_that_fails_in_use_is_an_error_and_the_next_group_does_without_it(network):
    hosts = with_two_cards(network, 2)
    job = Job(network, [0, 1], COLLIGO_HOST_TIMEOUT=3)
    eventually(lambda: hosts[0].traffic("eth1")[0] > 4 * MIB)
    hosts[1].cut_off("eth1")
    eventually(lambda: "cut off" in job.ranks[0].output, explain=lambda: job.ranks[0].output)
    job.run(3)
    assert [len(errors) for errors in job.finish()] == [1, 1]


def test_a_rank_that_is_killed_between_stripes_is_named_and_the_rest_go_on(network):
    hosts = with_two_cards(network, 3)
    job = Job(network, [0, 1, 2])
    eventually(lambda: hosts[2].traffic("eth1")[0] > 4 * MIB)
    job.ranks.pop().kill()
    job.run(3)
    for [error] in job.finish():
        assert "rank 2 (host node2" in error, error
