"""Ranks find rank 0, and `colligo run` its hosts, on networks that are set up badly in the usual ways."""

import re
import sys

import pytest
from jobs import lines, sums
from sites import serve_ssh
from waiting import eventually


def own_name_is_loopback(network):
    for host in network.first(2):
        host.know({other.name: "127.0.1.1" if other is host else other.address for other in network.hosts})


def own_name_is_unknown(network):
    for host in network.first(2):
        host.know({other.name: other.address for other in network.hosts if other is not host})


def same_docker_bridge(network):
    for host in network.first(2):
        host.add_bridge()
        host.know({other.name: ["172.17.0.1", other.address] for other in network.hosts})


def first_address_swallows_packets(network):
    first, second = network.first(2)
    first.add_bridge("ib0", "10.88.0.1/24")
    second.shell("ip route add 10.88.0.0/24 dev eth0; ip neighbour add 10.88.0.1 lladdr 02:00:00:00:00:01 dev eth0")
    second.know({"node0": ["10.88.0.1", first.address]})


def ipv6_only(network):
    for _ in range(2):
        network.add_host(families=[6])


def mixed_stacks(network):
    network.add_host(families=[4, 6])
    network.add_host(families=[6])


def ipv6_switched_off(network):
    for host in network.first(2):
        host.shell("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")


TORCHRUN = {"TORCHELASTIC_RUN_ID": "job"}
SITES = [
    own_name_is_loopback,
    own_name_is_unknown,
    same_docker_bridge,
    first_address_swallows_packets,
    ipv6_only,
    mixed_stacks,
    ipv6_switched_off,
]


def by_hand(rank, size=2, **more):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "node0", "MASTER_PORT": 29500, **more}


def listening(host):
    return host.shell("ss --no-header --listening --tcp --numeric | awk '{print $4}'").split()


@pytest.mark.parametrize("site", SITES)
def test_ranks_meet_by_name(network, init_again, site):
    site(network)
    assert lines(*network.run_ranks("interleaved", [init_again], {"MASTER_ADDR": "node0"})) == sums(4)


@pytest.mark.parametrize("site", SITES)
def test_ranks_meet_at_a_given_name_and_port(network, init_again, site):
    site(network)
    assert lines(*network.run_ranks("2x2", [init_again, 0, "node0", 5000], {"MASTER_ADDR": ""})) == sums(4)


@pytest.mark.parametrize("site", SITES)
def test_agents_find_the_launcher(network, require, colligo_command, init_again, site):
    require("ssh", "/usr/sbin/sshd")
    site(network)
    serve_ssh(network.hosts)
    job = network.hosts[0].run([colligo_command, "run", "--hosts", "node0:2,node1:2", init_again])
    assert lines(job.output) == sums(4)


def test_no_name_resolves(ssh_hosts, colligo_command, init_again):
    for host in ssh_hosts:
        host.know({})
    addresses = ",".join(host.address for host in ssh_hosts)
    assert lines(ssh_hosts[1].run([colligo_command, "run", "--hosts", addresses, init_again]).output) == sums(3)


def test_ranks_start_before_rank_zero_has_a_name(network, init_again):
    first, second = network.first(2)
    second.know({})
    early = second.start([init_again], by_hand(1))
    with pytest.raises(AssertionError, match="status None"):
        early.finish(timeout=0.5)
    second.know({"node0": first.address})
    eventually(lambda: second.traffic()[1] > 0)
    assert lines(first.run([init_again], env=by_hand(0)).output, early.finish()) == sums(2)


def test_strangers_hold_the_jobs_ports(network, init_again):
    """One says nothing, one talks nonsense, and one is the store of another job."""
    first, second = network.first(2)
    complaint = second.run([init_again], 1, env=by_hand(1, COLLIGO_TIMEOUT=0.1)).complaints
    ports = re.findall(r"10.77.0.1:(\d+)", complaint)
    script = f"""
import socket
silent, noisy = socket.create_server(("", {ports[0]})), socket.create_server(("", {ports[1]}))
while True:
    with noisy.accept()[0] as peer:
        try:
            peer.recv(1000), peer.send(b"HTTP/1.1 400 Bad Request, and then some")
        except OSError:
            pass
"""
    first.start([sys.executable, "-c", script])
    other = first.start([init_again, 7, "node0", ports[2]], by_hand(0))
    eventually(lambda: len(listening(first)) == 3)
    reasons = ["does not answer", "another program is there", "another job is there", "Connection refused"]
    complaint = second.run([init_again], 1, env=by_hand(1, COLLIGO_TIMEOUT=2)).complaints
    for port, reason in zip(ports, reasons, strict=True):
        assert re.search(f"10.77.0.1:{port}: .*{reason}", complaint), complaint
    assert lines(*network.run_ranks("1+1", [init_again], {"MASTER_ADDR": "node0"})) == sums(2)
    assert lines(second.run([init_again, 7, "node0", ports[2]], env=by_hand(1)).output, other.finish()) == sums(2, 7)


def test_each_failed_address_is_listed(network, init_again):
    first_address_swallows_packets(network)
    second = network.hosts[1]
    second.know({"node0": ["10.88.0.1", "10.77.0.1", "fd99::1"]})
    complaint = second.run([init_again, 0, "node0", 5000], 1, env=by_hand(1, COLLIGO_TIMEOUT=1)).complaints
    for line in ("10.88.0.1:5000: no answer", "10.77.0.1:5000: Connection refused", "[fd99::1]:5000: "):
        assert line in complaint
    complaint = second.run([init_again], 1, env=by_hand(1, MASTER_ADDR="typo", COLLIGO_TIMEOUT=0.1)).complaints
    assert "typo: the name resolves to no address" in complaint


def test_the_interface_can_be_chosen(ssh_hosts, colligo_command):
    first = ssh_hosts[0]
    first.add_bridge("ib0", "10.88.0.1/24")
    command = [colligo_command, "run", "--hosts", "node0,node1", "printenv", "MASTER_ADDR"]
    assert first.run(command, env={"COLLIGO_INTERFACE": "eth0"}).output == "10.77.0.1\n" * 2
    complaint = first.run(command, 1, env={"COLLIGO_INTERFACE": "ib0"}).complaints
    assert re.search(r"cannot be reached from node1:\n  10.88.0.1:\d+: Network is unreachable\n", complaint)
    assert "cannot start on node1: ssh exited with status 1" in complaint


@pytest.mark.parametrize(
    "variables",
    [{"LOCAL_WORLD_SIZE": 2, **TORCHRUN}, {"GROUP_WORLD_SIZE": 1, **TORCHRUN}, {"MASTER_ADDR": "localhost"}],
    ids=lambda variables: next(iter(variables)),
)
def test_a_job_on_one_host_opens_no_port(network, init_again, variables):
    [host] = network.first(1)
    first = host.start([init_again], by_hand(0, **variables))
    eventually(lambda: "colligo-store" in host.shell("ss --listening --unix"))
    assert listening(host) == []
    assert lines(host.run([init_again], env=by_hand(1, **variables)).output, first.finish()) == sums(2)


@pytest.mark.parametrize(
    "where", ["-n 2", "--hosts node0:2", "--hosts node0,localhost", "--nnodes 1 --nproc-per-node 2"]
)
def test_a_run_on_one_host_stays_on_loopback(network, colligo_command, where):
    [host] = network.first(1)
    output = host.run([colligo_command, "run", *where.split(), "ss", "--no-header", "-ltn"]).output
    assert {line.split()[3].partition(":")[0] for line in output.splitlines()} == {"127.0.0.1"}


@pytest.mark.parametrize("claim", [{"LOCAL_WORLD_SIZE": 2}, {"LOCAL_WORLD_SIZE": 8}, {"GROUP_WORLD_SIZE": 1}])
@pytest.mark.parametrize("place", [[], [0, "node0", 5000]])
def test_a_wrong_claim_of_one_host_does_not_hide_the_address(network, init_again, claim, place):
    assert lines(*network.run_ranks("1+1", [init_again, *place], claim)) == sums(2)


def test_kubeflow_gives_rank_zero_localhost(network, init_again):
    master, worker = network.add_host("job-master-0"), network.add_host("job-worker-0")
    ranks = [
        host.start([init_again], by_hand(rank, MASTER_ADDR=address, KUBERNETES_SERVICE_HOST="kubernetes"))
        for rank, (host, address) in enumerate([(master, "localhost"), (worker, master.name)])
    ]
    assert lines(*(rank.finish() for rank in ranks)) == sums(2)


@pytest.mark.parametrize("place", [{"COLLIGO_TOKEN": "shared", "MASTER_ADDR": "localhost"}, {}])
def test_two_users_on_a_host_with_only_loopback(network, init_again, place):
    [host] = network.first(1)
    host.shell("ip link set dev eth0 down")
    other = ["setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    ranks = [host.start([*user, init_again], by_hand(rank, **place)) for rank, user in enumerate([[], other])]
    assert lines(*(rank.finish() for rank in ranks)) == sums(2)


def test_a_host_of_another_domain_is_not_this_one(network, colligo_command):
    here, there = network.first(2)
    here.know({"node0.rack1": here.address, "node0.rack2": there.address})
    hosts = "node0.rack1,node0.rack2,node0.rack3"
    plan = here.run([colligo_command, "run", "--dry-run", "--hosts", hosts, "true"]).output
    assert re.findall(r"rank \d, (.*)", plan) == ["here", "through ssh", "through ssh"]
