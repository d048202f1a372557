"""A rank that never calls init: the others learn of its exit, and a long wait says for whom it is."""

import os
import re
import socket
import subprocess
import sys
import time

import pytest
from launching import PATIENCE, finish, one_host, sh

import colligo

WARNING = "colligo: init: warning: still waiting"
TORCH = [sys.executable, "-c", "import torch.distributed as d; d.init_process_group('colligo'); d.barrier()"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def leaving(ranks):
    return [*sh(f'case $RANK in {ranks}) exit 0;; esac; exec "$@"'), "sh"]


def late(rank):
    return [*sh(f'[ $RANK = {rank} ] && until [ -e go ]; do sleep 0.05; done; exec "$@"'), "sh"]


@pytest.mark.parametrize("gone", [0, 1])
@pytest.mark.parametrize("store", ["launcher", "rank 0"])
def test_an_exit_ends_the_wait_and_is_named(run, init_again, gone, store):
    place = ["0", "127.0.0.1", free_port()] if store == "rank 0" else []
    status, _, errors = run(3, "--grace", str(PATIENCE), *leaving(gone), init_again, *place)
    assert status == 1
    assert errors.count(f"init: rank {gone} exited with status 0 without joining") == 2, errors


@one_host
def test_an_exit_is_a_peer_lost_with_its_culprits(run, tmp_path):
    script = """
import colligo, os
try:
    colligo.init(rank=int(os.environ["RANK"]), size=4, store=colligo.file_store("store"))
except colligo.PeerLost as error:
    print(list(error.culprits))
"""
    assert run(4, *leaving("1|2"), sys.executable, "-c", script) == (0, "[1, 2]\n" * 2, "")


@one_host
def test_a_spare_rank_may_exit(run):
    script = """
import colligo, os, time
time.sleep(2 * int(os.environ["RANK"]))
colligo.init(size=2).barrier()
"""
    assert run(3, *leaving(2), sys.executable, "-c", script) == (0, "", "")


@one_host
@pytest.mark.parametrize(("ranks", "gone"), [(2, 0), (2, 1), (3, 1)])
def test_an_exit_ends_the_wait_of_torch(run, ranks, gone):
    status, _, errors = run(ranks, "--grace", str(PATIENCE), *leaving(gone), *TORCH)
    assert status == 1
    assert errors.count(f"init: rank {gone} exited with status 0 without joining") == ranks - 1, errors


def test_a_function_that_returns_ends_the_wait():
    @colligo.launcher(2, device_type="cpu", timeout=PATIENCE)
    def job():
        if colligo.get_rank() == 0:
            colligo.init(timeout=PATIENCE)

    with pytest.raises(colligo.PeerLost, match="rank 1 returned from its function"):
        job()


@one_host
@pytest.mark.parametrize(
    ("missing", "route", "words"),
    [
        (2, "launcher", 'rank 2 of 4 to call init for group "world"'),
        (0, "rank 0", "rank 0 to call init"),
        (2, "torch", "rank 2 of 4 to call init_process_group"),
    ],
)
def test_one_rank_says_who_is_missing(start, init_again, tmp_path, missing, route, words):
    program = {"launcher": [init_again], "rank 0": [init_again, "0", "127.0.0.1", free_port()], "torch": TORCH}[route]
    job = start(4, *late(missing), *program)
    first = next(line for line in map(bytes.decode, job.stderr) if WARNING in line)
    assert re.match(f"{WARNING} after 8 s for {words}", first)
    time.sleep(2)  # For the others to repeat it.
    (tmp_path / "go").touch()
    status, _, errors = finish(job)
    assert status == 0, errors
    assert route == "torch" or WARNING not in errors  # A rank that is slow to load torch is a second wait.
    assert words not in errors


def test_ranks_with_different_tokens_are_told_so(tmp_path):
    script = "import colligo, sys; colligo.init(rank=int(sys.argv[1]), size=2, store=colligo.file_store('store'))"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, rank],
            env={**os.environ, "COLLIGO_TOKEN": rank, "COLLIGO_TIMEOUT": str(PATIENCE)},
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        assert re.match(f"{WARNING} .* from rank 0 .* the same COLLIGO_TOKEN", ranks[1].stderr.readline())
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
