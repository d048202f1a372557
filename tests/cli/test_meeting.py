"""Real ranks find each other under `colligo run` and torchrun, also one inside the other."""

import importlib.util
import re
import socket
import subprocess
import sys

import pytest
from launching import THROUGH_THE_PORT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
STANDALONE = [*TORCHRUN, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SHELL = ["sh", "-c", '"$@"; exit', "sh"]  # Stays between the launcher and the program.


@pytest.fixture
def run(colligo_command):
    return lambda ranks: [colligo_command, "run", "-n", ranks]


@pytest.fixture
def torch(unavailable):
    if importlib.util.find_spec("torch") is None:
        unavailable("torch is not installed")


def test_alone(check_jobs):
    check_jobs([[]], size=1)


def test_sixty_four_jobs_at_once(check_jobs, run):
    check_jobs([run(3)] * 64, size=3)


def test_a_run_inside_a_run(check_jobs, run):
    check_jobs([[*run(2), *run(3), *SHELL]], size=3, copies=2)


def test_programs_one_after_another(check_jobs, run):
    check_jobs([[*run(3), "sh", "-c", '"$@" && "$@" && "$@"', "sh"]], size=3, copies=3)


def test_variables_set_by_hand(check_jobs):
    """Each copy of the program is followed by another, which must not join the job that is just ending."""
    script = 'for RANK in 2 1 0; do export RANK; ("$@" && "$@" && "$@") & done; wait'
    with socket.create_server(("127.0.0.1", 0)) as held:
        env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(held.getsockname()[1])}
        check_jobs([["sh", "-c", script, "sh"]], size=3, copies=3, env=env)


def test_a_job_on_one_host_makes_no_tcp_connection(run):
    """Each would need TLS, whose set-up doubles the time that a job takes to start."""
    script = """
import colligo, os, pathlib
group = colligo.init()
assert group.store.address == os.environ["COLLIGO_STORE"]
own = {os.path.basename(entry.resolve()) for entry in list(pathlib.Path("/proc/self/fd").iterdir())}
rows = [line.split() for table in pathlib.Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
print(any(name.startswith("socket:") for name in own), [row for row in rows if f"socket:[{row[9]}]" in own])
"""
    result = subprocess.run([*map(str, run(2)), sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"True []\n" * 2, b"")


@pytest.mark.parametrize("route", [[], THROUGH_THE_PORT], ids=["unix", "tcp"])
def test_a_wrong_token_is_refused(run, init_again, route):
    command = [*map(str, run(2)), *route, "env", "COLLIGO_TOKEN=guess", init_again]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "token is different" in result.stderr


@pytest.mark.parametrize("twin", [0, 1])
@pytest.mark.parametrize("route", [[], ["env", "-u", "COLLIGO_STORE"]])
def test_a_duplicate_rank_is_named_to_all(run, init_again, twin, route):
    impostor = ["sh", "-c", f'[ "$RANK" = 2 ] && RANK={twin}; exec "$@"', "sh"]
    command = [*map(str, run(3)), "--grace=120", *route, *impostor, init_again]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stderr.count(f"several processes claim rank {twin}") == 3, result.stderr


@pytest.mark.parametrize(
    ("manner", "own_status", "status", "first"),
    [("leave", 7, 7, "1"), ("abort", 7, 7, "1"), ("die", 7, 7, "1"), ("leave", 0, 3, "[02]")],
)
def test_the_cause_is_blamed_even_if_it_ends_last(run, init_again, tmp_path, manner, own_status, status, first):
    script = f"""
[ "$RANK" = 1 ] || {{ echo $$ >> others; exec "$@"; }}
"$@"
for pid in $(cat others); do while kill -0 "$pid" 2> /dev/null; do sleep 0.01; done; done
exit {own_status}
"""
    command = [*map(str, run(3)), "--grace=120", "sh", "-c", script, "sh", init_again.with_name("desert"), manner]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=tmp_path)
    assert result.returncode == status
    assert re.search(rf"rank {first} \(pid \d+\) failed first", result.stderr), result.stderr
    assert result.stderr.count("exited with status 3") == 2


def test_torchrun_whose_agent_holds_the_port(check_jobs, torch):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        check_jobs([[*TORCHRUN, "--nproc-per-node=3", f"--master-port={reserved.getsockname()[1]}"]], size=3)


def test_torchrun_inside_a_run(check_jobs, run, torch):
    check_jobs([[*run(2), *STANDALONE, "--nproc-per-node=2", *SHELL]], size=2, copies=2)


def test_a_run_inside_torchrun(check_jobs, run, torch):
    check_jobs([[*STANDALONE, "--nproc-per-node=2", *run(2), *SHELL]], size=2, copies=2)


def test_torch_can_serve_at_master_port(run, torch):
    script = """
import torch.distributed as dist
store, rank, size = next(dist.rendezvous("env://"))
print(rank, size, store.add("count", 1) <= size)
store.set(f"done{rank}", "")
rank == 0 and store.wait(["done1"])
"""
    output = subprocess.check_output([*map(str, run(2)), sys.executable, "-c", script], text=True, timeout=300)
    assert sorted(output.splitlines()) == ["0 2 True", "1 2 True"]
