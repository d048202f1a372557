"""Debian's Slurm, on three nodes whose names make a compressed list."""

import json
import os

import pytest
from jobs import PROBE, greetings, lines, sums
from sites import serve_slurm
from waiting import eventually

NO_BINDING = "srun: cluster configuration lacks support for cpu binding"


@pytest.fixture(scope="module")
def cluster(make_network, require):
    require("slurmctld", "slurmd", "srun", "munged")
    with make_network() as network:
        nodes = dict(zip(["gpu08", "gpu09", "gpu10"], network.first(3), strict=True))
        yield nodes, serve_slurm(nodes)


@pytest.fixture
def start(cluster, colligo_command):
    nodes, env = cluster
    for host in nodes.values():
        host.know({name: other.address for node, other in nodes.items() for name in (node, other.name)})
    path = {"PATH": f"{colligo_command.parent}:{os.environ['PATH']}"}
    return lambda *command, **options: nodes["gpu08"].start(command, {**env, **path}, **options)


@pytest.mark.parametrize(
    "layout", ["-N3 -n5", "-N2 -n5 -m cyclic -w gpu[09-10]", "-n5 -m arbitrary -w gpu10,gpu08,gpu10,gpu09,gpu08"]
)
def test_srun(start, init_again, layout):
    assert lines(start("srun", *layout.split(), init_again).finish()) == sums(5)


def test_steps_at_once(start, init_again):
    steps = 'for base in 1 2 3 4; do srun --overlap -n4 "$0" $base & done; wait'
    output = start("salloc", "-N2", "-n4", "sh", "-c", steps, init_again).finish()
    assert lines(output) == sorted(line for base in (1, 2, 3, 4) for line in sums(4, base))


def test_node_names_that_resolve_to_nothing(start, cluster, init_again):
    for host in cluster[0].values():
        host.know({})
    assert lines(start("srun", "-n4", "-N2", "-w", "gpu[09-10]", init_again).finish()) == sums(4)


def test_a_run_spans_the_allocation(start, init_again):
    job = start("salloc", "-N3", "colligo", "run", "--nproc-per-node=2", init_again)
    assert lines(job.finish()) == sums(6)
    assert [line for line in lines(job.complaints) if not line.startswith(("salloc:", NO_BINDING))] == []


def test_a_run_on_some_of_its_nodes(start):
    output = start("salloc", "-N3", "colligo", "run", "--hosts=gpu10:2,gpu09", *PROBE, "a b").finish()
    seen = [
        (env["RANK"], env["SLURMD_NODENAME"], host, words) for env, host, _, words in map(json.loads, lines(output))
    ]
    assert sorted(seen) == [
        ("0", "gpu10", "node2", ["a b"]),
        ("1", "gpu10", "node2", ["a b"]),
        ("2", "gpu09", "node1", ["a b"]),
    ]


def test_no_rank_outlives_a_killed_run(start):
    script = 'echo $$; exec colligo run --nproc-per-node=1 sh -c "echo \\$\\$; exec sleep 1000"'
    job = start("salloc", "-N2", "sh", "-c", f"sh -c '{script}'; sleep 1000")
    eventually(lambda: job.output.count("\n") == 3, explain=lambda: job.complaints)
    launcher, *ranks = map(int, job.output.split())
    os.kill(launcher, 9)
    eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in ranks))
    start("scancel", "--me").finish()


def test_copies_inside_a_step(start, init_again):
    run = ["srun", "-N2", "-n2", "-w", "gpu[09-10]", "colligo", "run", "--nproc-per-node=2"]
    assert lines(start(*run, "--nnodes=2", "--master=gpu09", init_again).finish()) == sums(4)
    job = start(*run, init_again)
    job.finish(2)
    assert job.complaints.count("srun has started several of this launcher") == 2


def test_the_example(start, root, tmp_path):
    script = root / "examples/cluster/slurm.sh"
    start("sbatch", "--wait", f"--output={tmp_path}/out", script, cwd=root / "build/examples").finish()
    assert lines((tmp_path / "out").read_text().replace(NO_BINDING + "\n", "")) == sorted(greetings(8) * 2)


def test_requests_for_each_task_reach_the_ranks_but_not_srun(start):
    variables = ["SLURM_CPUS_PER_TASK=2", "SLURM_NTASKS_PER_GPU=3"]
    run = ["colligo", "run", "--nproc-per-node=1", "printenv", "SLURM_CPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"]
    job = start("salloc", "-N2", "-c2", "env", *variables, *run)
    assert lines(job.finish()) == ["2", "2", "3", "3"]
    assert "Ignoring --whole" not in job.complaints
