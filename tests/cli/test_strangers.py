"""Every port of a real job, called from loopback by those who do not belong."""

import contextlib
import os
import random
import re
import resource
import socket
import struct
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
from launching import PATIENCE, THROUGH_THE_PORT, finish, numbers, one_host, sh
from tls_client import GREETING_BYTES, HELLO, TlsClient
from waiting import eventually

ALERT = b"\x15"  # The type of TLS's record.
SET, GET, DONE = 0, 2, 4
SPEC_KEY = b"colligo/launch-spec"
HELD = '[ "$RANK" = 0 ] && echo "$COLLIGO_STORE $COLLIGO_TOKEN"; until [ -e go ]; do sleep 0.01; done; exec "$@"'
FEW_DESCRIPTORS = [*sh('ulimit -n 256; exec "$@"'), "sh"]


def family(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]


def ports(job):
    """Where the job's own processes listen."""
    own = set()
    with contextlib.suppress(FileNotFoundError):
        for pid in family(job.pid):
            for entry in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    own.add(os.readlink(entry))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def resident_kib(job):
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in family(job.pid))
    return sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses)))


def call(port, words=b""):
    connection = socket.create_connection(("127.0.0.1", port), PATIENCE)
    with contextlib.suppress(ConnectionError):
        connection.sendall(words)
    return connection


def receive(connection, length=1 << 30):
    """Up to the end of the connection."""
    heard = b""
    with contextlib.suppress(ConnectionError):
        while len(heard) < length and (more := connection.recv(min(length - len(heard), 4096))):
            heard += more
    return heard


def varint(number):
    """A number that is not negative, as the serialiser writes it: doubled, seven bits to a byte, the lowest first."""
    bits, encoded = 2 * number, b""
    while bits >= 0x80:
        bits, encoded = bits >> 7, encoded + bytes([bits & 0x7F | 0x80])
    return encoded + bytes([bits])


def ask(port, token, verb, key, value=b""):
    """Makes one request of a store, and returns the value in its reply."""
    with call(port) as connection:
        client = TlsClient(connection, token)
        assert client.admitted
        request = varint(0) + varint(verb) + varint(10**11) + varint(len(key)) + key + varint(len(value)) + value
        client.sendall(struct.pack("<I", len(request)) + request)
        reply = receive(client, *struct.unpack("<I", receive(client, 4)))
    return re.fullmatch(b"\0" + varint(DONE) + b"\0\0[\x80-\xff]*.(.*)", reply, re.DOTALL)[1]


def plant(port, token, key, value):
    """Sets a key, as a process of the job that has a bug might."""
    assert ask(port, token, SET, key, value) == b""


@pytest.fixture
def pester():
    """Does all that a stranger can to a port, and leaves 1,000 connections idle there."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    idle = []

    def pester(port):
        with call(port) as connection:
            assert not TlsClient(connection, b"a guess").admitted
            assert receive(connection) == b""
        noise = random.Random(port).randbytes(1 << 20)
        for words in [b"GET / HTTP/1.1\r\n\r\n", noise, HELLO + noise, b"\xff" * 24, HELLO + b"\xff" * 1000]:
            with call(port, words) as connection:
                reply = receive(connection)[GREETING_BYTES:]
                assert reply == b"" or (reply[:1], len(reply)) == (ALERT, 7)
        idle.extend(call(port, HELLO if count % 10 == 0 else HELLO[: count % 3]) for count in range(1000))

    yield pester
    for connection in idle:
        connection.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@one_host
def test_the_store_and_the_ranks_links(start, init_again, pester):
    job = start(2, init_again.with_name("keep_linking"), stdin=PIPE, prefix=FEW_DESCRIPTORS)

    def check(number):
        job.stdin.write(b"%d\n" % number)
        assert numbers(job, 1) == [2 * number + 1]

    check(5)
    before = resident_kib(job)
    assert len(ports(job)) == 3
    for port in ports(job):
        pester(port)
        check(port)
    assert resident_kib(job) - before < 2048
    assert finish(job) == (0, "", "")


@pytest.mark.parametrize("route", [[], THROUGH_THE_PORT], ids=["unix", "tcp"])
@one_host
def test_ranks_meet_in_a_store_that_is_besieged(start, init_again, tmp_path, pester, route):
    job = start(3, *sh(HELD), "sh", *route, init_again, prefix=FEW_DESCRIPTORS)
    address, token = job.stdout.readline().split()
    port = int(address.rpartition(b":")[2])
    with call(port) as connection:  # Even with the token, a length beyond the limit ends the connection.
        client = TlsClient(connection, token)
        assert client.admitted
        client.sendall(struct.pack("<I", (16 << 20) + (5 << 10)))
        assert receive(connection) == b""
    pester(port)
    (tmp_path / "go").touch()
    status, output, errors = finish(job)
    assert (status, sorted(output.splitlines()), errors) == (0, [f"{rank}/3 3 6 9" for rank in range(3)], "")


@pytest.mark.parametrize("place", ["2 2", "7 2", "-1 2", "0 0", "0"])
@one_host
def test_a_card_that_fits_no_job_is_refused(start, init_again, tmp_path, place):
    job = start(2, *sh('[ "$RANK" = 1 ] && exit 0; ' + HELD), "sh", init_again)  # Rank 1 would close the round.
    address, token = job.stdout.readline().split()
    plant(int(address.rpartition(b":")[2]), token, b"colligo/0/cards", f"1 {place} m n d 1 0 0 [] host\n".encode())
    (tmp_path / "go").touch()
    status, _, errors = finish(job)
    assert status == 1
    assert "the store holds something else" in errors


@pytest.fixture
def gathering(colligo_command, init_again):
    """The first of two copies, its bootstrap port, the spec there, and a way to start the second."""
    with socket.socket() as reserved, contextlib.ExitStack() as stack:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        bootstrap = reserved.getsockname()[1]

        def copy(node):
            options = ["--nnodes=2", f"--node-rank={node}", "--nproc-per-node=1", f"--master=127.0.0.1:{bootstrap}"]
            program = [*sh('echo "$COLLIGO_TOKEN"; exec "$@"'), "sh", init_again]
            command = [*FEW_DESCRIPTORS, colligo_command, "run", *options, *program]
            job = subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env={**os.environ, "COLLIGO_TOKEN": "a pass"})
            stack.enter_context(job)
            stack.callback(job.kill)
            return job

        first = copy(0)
        eventually(lambda: len(ports(first)) == 3)  # Two stores, and the agents' control port.
        spec = ask(bootstrap, b"a pass", GET, SPEC_KEY)
        eventually(lambda: len(family(first.pid)) >= 4)  # Its agent starts a guard once it has read the spec.
        yield first, bootstrap, spec, lambda: copy(1)


def test_hosts_gather_at_a_launcher_that_is_besieged(gathering, pester):
    first, _, spec, second = gathering
    for port in ports(first):
        pester(port)
    for node, (status, output, errors) in enumerate(map(finish, [first, second()])):
        token, sums = output.splitlines()
        assert (status, sums, errors) == (0, f"{node}/2 1 3 5", "")
        assert b"init_again" in spec and token.encode() not in spec and b"a pass" not in spec


def test_a_launch_spec_that_is_cut_short_is_refused(gathering):
    _, bootstrap, spec, second = gathering
    for length in range(20, len(spec) - 2, 23):
        plant(bootstrap, b"a pass", SPEC_KEY, spec[:length])
        status, _, errors = finish(second())
        assert (status, "malformed" in errors) == (1, True), errors
