"""What start-up asks of torch's TCPStore, and how a wait for that store ends."""

import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from store_proxy import StoreProxy
from torch_ranks import PATIENCE, on_ranks, run_ranks

LIMIT = timedelta(seconds=PATIENCE / 2)


def leave_for_a_tcp_store(rank: int) -> tuple[dist.TCPStore | None, int]:
    """Ends the default group. Returns the store that rank 0 now serves on loopback, and its port."""
    server, port = None, torch.zeros(1, dtype=torch.int64)
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port += listener.getsockname()[1]
        descriptor = listener.detach()
        server = dist.TCPStore("127.0.0.1", int(port), None, True, wait_for_workers=False, master_listen_fd=descriptor)
    dist.all_reduce(port)
    dist.destroy_process_group()
    return server, int(port)


@pytest.mark.parametrize(("size", "hosts"), [(4, 1), (4, 2), (20, 2)])
def test_init_and_four_groups_take_a_few_requests(size: int, hosts: int, unavailable) -> None:
    if hosts > 1 and os.geteuid() != 0:
        unavailable("changing user needs root")

    def body(rank: int) -> None:
        _server, port = leave_for_a_tcp_store(rank)
        os.environ["COLLIGO_INTERFACE"] = "lo"
        proxy = StoreProxy(port)
        store = dist.TCPStore("127.0.0.1", proxy.port, size, False, LIMIT)
        if rank % hosts == 1:
            os.seteuid(65534)  # Another user's ranks count as another host.
        if rank == 1:
            time.sleep(0.5)  # A hundred requests from each other rank, if it polled.
        start = time.monotonic()
        dist.init_process_group("colligo", store=store, rank=rank, world_size=size, timeout=LIMIT)
        seconds = time.monotonic() - start
        for step in (1, 2, 3, 4):
            members = list(range(0, size, step))
            group = dist.new_group(members)
            if rank in members:
                dist.all_reduce(total := torch.tensor([rank]), group=group)
                assert total.item() == sum(members)
        dist.barrier()
        os.seteuid(os.getuid())

        # While ranks are missing, the first to arrive shows each second that it lives, and looks at the list.
        heartbeats = sum(key.endswith("/heartbeat") for key in proxy.keys)
        assert heartbeats <= seconds
        assert len(proxy.keys) - 2 * heartbeats <= 30, proxy.keys

    run_ranks(body, size)


@on_ranks(2)
def test_a_wait_for_the_store_ends_on_time_and_on_ctrl_c(rank: int, capfd) -> None:
    _server, port = leave_for_a_tcp_store(rank)
    if rank == 1:
        return
    store = dist.TCPStore("127.0.0.1", port)
    with pytest.raises(dist.DistBackendError, match="rank 1 of 2 did not arrive"):
        dist.init_process_group("colligo", store=store, rank=0, world_size=2, timeout=timedelta(seconds=0.3))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dist.init_process_group("colligo", store=store, rank=0, world_size=2, timeout=LIMIT)
    store.set("still", "usable")
    assert store.get("still") == b"usable"
    assert "timeout" not in capfd.readouterr().err


@on_ranks(2)
def test_a_wait_for_the_store_ends_with_the_store(rank: int) -> None:
    server, port = leave_for_a_tcp_store(rank)
    if server is not None:
        while server.num_keys() < 5:  # Until rank 1 has entered the rendezvous.
            time.sleep(0.01)
        return
    with pytest.raises(dist.DistBackendError, match="torch's store failed"):
        dist.init_process_group("colligo", store=dist.TCPStore("127.0.0.1", port), rank=1, world_size=2, timeout=LIMIT)
