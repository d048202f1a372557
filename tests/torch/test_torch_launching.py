"""Fresh interpreters: the examples, each way of starting ranks, and the ways of ending."""

import re
import socket
import sys
from pathlib import Path

import pytest
from torch_ranks import REPOSITORY, colligo_run, python

from colligo.torch import _hooks

EXAMPLES = REPOSITORY / "examples" / "torch"
SCRIPTS = Path(__file__).parent / "scripts"


def lines(output, containing):
    return sorted(line for line in output.splitlines() if containing in line)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def test_tour_on_forked_processes():
    table, zeros = [[1, 10], [2, 20], [3, 30]], [[0, 0]] * 3
    results = {
        "broadcast": [[2, 20]] * 3,
        "all_reduce": [[6, 60]] * 3,
        "reduce": [[6, 6000], *table[1:]],
        "scatter": [[0, 1], [2, 3], [4, 5]],
        "gather": [zeros, zeros, table],
        "all_gather": [table] * 3,
    }
    wanted = [f"{step}: rank {rank} has {values[rank]}" for step, values in results.items() for rank in range(3)]
    assert lines(python(EXAMPLES / "tour.py"), " has ") == sorted(wanted)


def test_reduce_scatter_on_a_process_pool():
    wanted = ["rank 0 has [100.0, 102.0, 104.0]", "rank 1 has [120.0, 122.0, 124.0]"]
    assert lines(python(EXAMPLES / "pool_reduce_scatter.py"), " has ") == wanted


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_all_gather_under_torchrun(rendezvous):
    options = {
        "static": ["--master-addr=127.0.0.1", f"--master-port={free_port()}"],
        "c10d": ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
    }[rendezvous]
    output = python("-m", "torch.distributed.run", "--nproc-per-node=2", *options, EXAMPLES / "all_gather_check.py")
    assert lines(output, "heard") == [f"rank {rank} of 2 heard from everyone" for rank in range(2)]


def test_fsdp_transformer_under_colligo_run():
    output = colligo_run(2, sys.executable, EXAMPLES / "fsdp_transformer.py")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert first > 2
    assert last < 0.2


@pytest.mark.parametrize("victim", [0, pytest.param(2, marks=pytest.mark.long)])
def test_ddp_loses_a_rank_goes_on_and_gets_a_replacement(victim):
    example = EXAMPLES / "elastic_ddp.py"
    output = colligo_run(3, "--on-failure", "restart", sys.executable, example, f"--kill={victim}")
    stages = sorted((int(step), ranks) for step, ranks in re.findall(r"step (\d+): training on ranks (\S+)", output))
    assert [ranks for _, ranks in stages] == ["0,1,2", "1,2" if victim == 0 else "0,1", "0,1,2"], output
    assert stages[1][0] == 10 < stages[2][0] < 30
    ranks, digests, norms = zip(
        *re.findall(r"rank (\d) of 3 ends with weights (\w+), of norm (\S+)", output), strict=True
    )
    assert (sorted(ranks), len(set(digests))) == (["0", "1", "2"], 1)
    undisturbed = re.search(r"of norm (\S+)", python(example))[1]
    assert float(norms[0]) == pytest.approx(float(undisturbed), rel=3e-6)


def test_new_threads_of_a_forked_rank_find_torchs_thread_pool_replaced():
    assert "threads gained: 0" in python(SCRIPTS / "forked_pool.py")


def test_mp_spawn(tmp_path):
    assert lines(python(SCRIPTS / "spawned.py", f"file://{tmp_path}/store"), " has ") == [
        "rank 0 has 3",
        "rank 1 has 3",
    ]


def test_replace_serves_scripts_that_name_another_backend_or_none():
    names = ["gloo", "ccl", "cpu:gloo", "none", "colligo"]
    output = python(SCRIPTS / "unedited.py", *names, COLLIGO_REPLACE="Gloo, ccl,mpi")
    wanted = [f"{name}: called {name.replace('none', 'undefined')}, served by colligo" for name in names]
    assert lines(output, "served") == sorted(wanted)


def test_without_replace_other_backends_are_untouched():
    output = python(SCRIPTS / "unedited.py", "colligo", "gloo", "ccl", status=1, COLLIGO_REPLACE="")
    assert lines(output, "served") == [
        "colligo: called colligo, served by colligo",
        "gloo: called gloo, served by gloo",
    ]
    assert "Intel's bindings were used" in output


def test_replace_stands_in_for_mpi():
    output = colligo_run(2, "--replace", "mpi", sys.executable, SCRIPTS / "expects_mpi.py")
    assert lines(output, " has ") == [f"mpi rank {rank} of 2 has 3" for rank in range(2)]


@pytest.mark.parametrize(
    ("asked", "replaced", "chosen"),
    [
        ("cpu:gloo,cuda:nccl", {"gloo"}, "cpu:colligo,cuda:nccl"),
        ("cpu:gloo,cuda:nccl", {"gloo", "nccl"}, "colligo"),
        ("nccl", {"ccl"}, "nccl"),
        ("undefined", set(), "undefined"),
    ],
)
def test_replace_changes_only_the_names_listed(asked, replaced, chosen):
    assert _hooks._translate(asked, replaced) == chosen


@pytest.mark.parametrize("exits", [14, pytest.param(500, marks=pytest.mark.long)])
def test_exits_with_work_in_flight_return_0(exits):
    assert f"exit codes: {{0: {exits}}}" in python(SCRIPTS / "exits.py", str(exits), limit=1200)


def test_a_rank_that_crashes_tells_the_others_and_waits_for_nobody():
    output = python(SCRIPTS / "exits.py", "crash")
    assert re.search("rank 0 .*uncaught ValueError: out of cheese", output)
    assert "exit codes: {'a_crash 1': 1, 0: 1}" in output


@pytest.mark.long
def test_torchs_own_distributed_suite():
    output = python(SCRIPTS / "upstream_suite.py", limit=1800)
    ran, skipped = map(int, re.search(r"Ran (\d+) tests.*skipped=(\d+)", output, re.DOTALL).groups())
    assert ran - skipped >= 110
