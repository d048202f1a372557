"""What a listener on the link between two hosts can read."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE

import pytest
from jobs import lines
from namespaces import Host
from waiting import eventually

# Writes every packet of eth0 to a file, until its input ends.
CAPTURE = """
import select, socket, struct, sys
ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
link.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 26)
link.bind(("eth0", ETH_P_ALL))
print("ready", flush=True)
with open(sys.argv[1], "wb") as file:
    while link in select.select([link, sys.stdin], [], [])[0]:
        file.write(link.recv(1 << 17))
_, dropped = struct.unpack("II", link.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
assert dropped == 0
"""

# Sends a text of its own by each kind of connection that ranks have.
JOB = """
import colligo, os, sys
world = colligo.init(device_type="cpu", name="secret-in-the-store")
for call, text in [("broadcast", b"secret-in-a-collective" * 5000), ("send", b"secret-in-a-message" * 5000)]:
    data = bytearray(text if world.rank == 0 else len(text))
    if call == "broadcast":
        world.broadcast(data, 0)
    else:
        world.send(data, 1) if world.rank == 0 else world.recv(data, 0)
    assert data == text
world.barrier()
print(os.environ["KEY"], sys.stdin.read())
"""
DATA = {b"secret-in-a-collective", b"secret-in-a-message"}
OTHERS = {b"secret-in-the-store", b"secret-in-the-environment", b"secret-in-the-input"}

# The job's text is an argument, which `colligo run` sends too.
PYTHON = [sys.executable, "-c", JOB]


@contextlib.contextmanager
def readable_at(host: Host, file: Path) -> Iterator[set[bytes]]:
    """Yields a set that afterwards holds the secrets that have crossed the host's link in the clear."""
    capture = host.start([sys.executable, "-S", "-c", CAPTURE, file], stdin=PIPE)
    eventually(lambda: capture.output, explain=lambda: capture.complaints)
    found: set[bytes] = set()
    yield found
    capture.stdin.close()
    capture.finish()
    packets = file.read_bytes()
    assert len(packets) > 200_000
    found.update(secret for secret in DATA | OTHERS if secret in packets)


@pytest.mark.parametrize(("setting", "expected"), [("", set()), ("0", DATA)])
def test_colligo_run_shows_only_the_data_and_only_if_asked(ssh_hosts, colligo_command, tmp_path, setting, expected):
    env = {"COLLIGO_ENCRYPT": setting, "COLLIGO_TRANSPORT": "tcp", "KEY": "secret-in-the-environment"}
    with readable_at(ssh_hosts[1], tmp_path / "packets") as found:
        job = ssh_hosts[0].start([colligo_command, "run", "--hosts", "node1,node2", *PYTHON], env, stdin=PIPE)
        job.communicate(b"secret-in-the-input")
        assert lines(job.finish()) == ["secret-in-the-environment ", "secret-in-the-environment secret-in-the-input"]
    assert found == expected


def test_a_job_without_a_token_shows_nothing(network, tmp_path):
    with readable_at(network.first(2)[1], tmp_path / "packets") as found:
        network.run_ranks("1+1", PYTHON, {"COLLIGO_TOKEN": "", "COLLIGO_TRANSPORT": "tcp", "KEY": ""})
    assert found == set()


def test_ranks_that_differ_get_an_error(network, init_again):
    for rank in network.start_ranks("1+1", lambda rank: ["env", f"COLLIGO_ENCRYPT={rank}", init_again]):
        rank.finish(status=None)
        assert rank.returncode != 0 and "ranks disagree on COLLIGO_ENCRYPT" in rank.complaints


def test_a_value_that_is_neither_0_nor_1_is_refused(network, init_again):
    [rank] = network.start_ranks([0], [init_again], {"COLLIGO_ENCRYPT": "off"})
    rank.finish(status=None)
    assert rank.returncode != 0 and 'COLLIGO_ENCRYPT must be 0 or 1, not "off"' in rank.complaints
