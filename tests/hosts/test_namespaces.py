"""The other tests here are worth only as much as these hosts are apart."""

import sys

import pytest

LISTEN = """
import socket, sys
server = socket.create_server((sys.argv[1], 5000), family=socket.getaddrinfo(sys.argv[1], 0)[0][0])
while True:
    with server.accept()[0] as peer:
        while peer.recv(1 << 20): pass
"""
SEND = """
import socket
with socket.create_connection(("node0", 5000), timeout=1) as peer:
    peer.settimeout(None), peer.sendall(bytes(1_000_000)), peer.shutdown(socket.SHUT_WR), peer.recv(1)
"""


@pytest.mark.parametrize("family", [4, 6])
def test_traffic_is_counted_and_can_be_cut(network, family):
    server, client = (network.add_host(families=[family]) for _ in range(2))
    server.start([sys.executable, "-c", LISTEN, server.address])
    while client.run([sys.executable, "-c", SEND], status=None).returncode:
        assert server.processes()
    assert client.traffic()[0] > 1_000_000 > client.traffic()[1]
    server.cut_off()
    assert "timed out" in client.run([sys.executable, "-c", SEND], status=1).complaints


def test_ranks_start_where_the_layout_says(network):
    outputs = network.run_ranks("interleaved", ["sh", "-c", "echo $(hostname) $LOCAL_RANK $(ls /sys/class/net)"])
    assert outputs == [f"node{rank % 2} {rank // 2} eth0 lo\n" for rank in range(4)]
