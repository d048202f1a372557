"""PBS, through a stand-in for pbsdsh."""

import json
import os

import pytest
from jobs import PROBE, greetings, lines, sums
from sites import PbsJob


@pytest.fixture
def submit(network, colligo_command, root, tmp_path):
    env = {"PATH": f"{colligo_command.parent}:{os.environ['PATH']}"}
    return lambda *nodes: PbsJob([network.first(3)[node] for node in nodes], tmp_path, root / "build/examples", env)


def test_the_example(submit, root):
    job = submit(0, 1)
    assert lines(job.start([root / "examples/cluster/pbs.sh"]).finish()) == greetings(24)
    assert job.output == ""


def test_a_run_carries_what_pbsdsh_does_not(submit, colligo_command):
    job = submit(0, 0, 2, 2, 1)
    command = [colligo_command, "run", "--hostfile", "nodes", *PROBE, "a 'b'"]
    ranks = sorted(
        map(json.loads, job.start(command, {"LATE": "x y"}).finish().splitlines()), key=lambda seen: seen[0]["RANK"]
    )
    assert [(host, env["PBS_NODENUM"]) for env, host, *_ in ranks] == [("node0", "0")] * 2 + [("node2", "1")] * 2 + [
        ("node1", "2")
    ]
    assert all(env["LATE"] == "x y" and words == ["a 'b'"] for env, _, _, words in ranks)


def test_a_failure_gives_the_status_that_pbsdsh_hides(submit, colligo_command):
    script = submit(0, 1).start([colligo_command, "run", "--nproc-per-node=1", "sh", "-c", "exit $((RANK * 6))"])
    script.finish(6)
    assert "rank 1 (host node1, " in script.complaints


def test_an_agent_that_cannot_start_is_named(submit, network, colligo_command):
    job = submit(0, 1)
    network.hosts[1].shell(f"mount -t tmpfs tmpfs '{colligo_command.parent}'")
    script = job.start([colligo_command, "run", "--nproc-per-node=1", "true"])
    script.finish(1)
    assert "cannot start on node1: pbsdsh exited" in script.complaints


def test_the_script_is_one_process_and_tasks_are_ranks(submit, init_again):
    job = submit(1, 0, 2)
    assert lines(job.start([init_again]).finish()) == sums(1)
    job.start(["pbsdsh", "--", init_again]).finish()
    assert lines(job.output) == sums(3)


def test_tasks_that_share_a_host_cannot_tell_their_ranks(submit, init_again):
    job = submit(0, 0, 1, 1)
    job.start(["pbsdsh", "--", init_again]).finish()
    assert job.output.count("4 ranks under pbsdsh, but this process's rank is unknown: set RANK") == 4


def test_copies_under_pbsdsh(submit, colligo_command, init_again):
    job = submit(0, 1)
    job.start(
        ["pbsdsh", "--", colligo_command, "run", "--nnodes=2", "--master=node0", "--nproc-per-node=2", init_again]
    ).finish()
    assert lines(job.output) == sums(4)


@pytest.mark.parametrize(("chosen", "expected"), [("4096", None), ("77", "77")])
def test_the_threads_that_pbs_exports_are_divided(submit, colligo_command, chosen, expected):
    command = [colligo_command, "run", "--nproc-per-node=2", "printenv", "OMP_NUM_THREADS"]
    job = submit(0, 1)
    share = expected or job.start(["env", "-u", "OMP_NUM_THREADS", *command]).finish().split()[0]
    assert job.start(command, {"NCPUS": "4096", "OMP_NUM_THREADS": chosen}).finish().split() == [share] * 4
