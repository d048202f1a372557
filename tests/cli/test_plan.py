"""Where `colligo run` would put ranks, as `--dry-run` tells it."""

import os
import shlex
import subprocess

import pytest

PBS = {"PBS_NODEFILE": "nodes"}
RACKS = {"SLURM_JOB_NODELIST": "n.rack1,n.rack2"}
HERE = os.uname().nodename
SLURM = {"SLURM_JOB_NODELIST": "n[09-10]"}


@pytest.fixture
def plan(colligo_command, tmp_path):
    (tmp_path / "nodes").write_text("a.site\na.site\nb.site\nb.site\n")

    def plan(options, env=None, status=0):
        command = [colligo_command, "run", "--dry-run", *options.split(), "touch", "it's run"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env or {})
        assert result.returncode == status, result.stderr
        if status != 0:
            return result.stderr
        program, folder, *rest = result.stdout.splitlines()
        assert (shlex.split(program), folder) == (["command:", "touch", "it's run"], f"folder: {tmp_path}")
        assert not (tmp_path / "it's run").exists()
        return rest

    return plan


@pytest.mark.parametrize(
    ("options", "env", "places"),
    [
        ("--hosts a,b", {}, ["a: rank 0, through ssh", "b: rank 1, through ssh"]),
        ("--hosts a,b -n 5", {}, ["a: ranks 0-2, through ssh", "b: ranks 3-4, through ssh"]),
        ("--hosts a:3,b:3,c:3 -n 4", {}, ["a: ranks 0-2, through ssh", "b: rank 3, through ssh"]),
        ("--hosts a:9,localhost --nproc-per-node 2", {}, ["a: ranks 0-1, through ssh", "localhost: ranks 2-3, here"]),
        ("--hostfile nodes", {}, ["a.site: ranks 0-1, through ssh", "b.site: ranks 2-3, through ssh"]),
        ("--nproc-per-node 12", PBS, ["a.site: ranks 0-11, through pbsdsh", "b.site: ranks 12-23, through pbsdsh"]),
        ("--hosts b", PBS, ["b.site: rank 0, through pbsdsh"]),
        ("--hosts c", PBS, ["c: rank 0, through ssh"]),
        ("--nproc-per-node 1", SLURM, ["n09: rank 0, through srun", "n10: rank 1, through srun"]),
        ("--via ssh", SLURM, ["n09: rank 0, through ssh", "n10: rank 1, through ssh"]),
        ("-n 2", SLURM, [f"{os.uname().nodename}: ranks 0-1, here"]),
        ("--nproc-per-node 2", {}, [f"{os.uname().nodename}: ranks 0-1, here"]),
        *[
            (options, {}, [f"{HERE}: ranks 0-9, here"])
            for options in ("-n 010", "-n10", "-n=10", "-np 10", "--np=10", "--nproc_per_node 10 --replace nccl")
        ],
        ("--hosts LocalHost,2,a,1", {}, ["LocalHost: ranks 0-1, here", "a: rank 2, through ssh"]),
        ("-hostfile nodes -np 1", {}, ["a.site: rank 0, through ssh"]),
        ("--hosts 127.example", {}, ["127.example: rank 0, through ssh"]),
        ("--hosts B", PBS, ["b.site: rank 0, through pbsdsh"]),
        ("--hosts b.elsewhere", PBS, ["b.elsewhere: rank 0, through ssh"]),
        ("--nproc-per-node 1", RACKS, ["n.rack1: rank 0, through srun", "n.rack2: rank 1, through srun"]),
        (
            "--nnodes 20 --node_rank 08 --master a --nproc_per_node 1",
            {},
            [f"{HERE}: node rank 8 of 20, with 1 ranks; the first is on a, at port 29600"],
        ),
    ],
)
def test_places(plan, options, env, places):
    assert [line for line in plan(options, env) if not line.startswith("start: ")] == places


def test_pbsdsh_is_given_each_hosts_first_line(plan):
    assert [line.split()[1:4] for line in plan("--nproc-per-node 1", PBS)[2:]] == [["pbsdsh", "-n", n] for n in "02"]


@pytest.mark.parametrize("prefix", ["", "verbose,"])
def test_cpu_lists(plan, prefix):
    lines = plan(f"-n 3 --cpu-bind {prefix}list:0-7,104-111:112-119,8-15:16:17")[1:]
    assert lines == [f"local rank {n}: CPUs {cpus}" for n, cpus in enumerate(["0-7,104-111", "8-15,112-119", "16"])]


@pytest.mark.parametrize(
    ("options", "env", "complaint"),
    [
        ("--hosts a --hostfile nodes", {}, "excludes"),
        ("--hostfile missing", {}, "cannot read the host file missing"),
        ("--hosts a:2,b -n 4", {}, "room for 3"),
        ("--hosts a:2000,b", {}, "at most 1024"),
        ("--hosts n[1-40]:1000", {}, "at most 32768"),
        ("--via pbsdsh -n 2", {}, "needs --hosts"),
        ("--via srun --hosts n11", SLURM, "n11, which is not in this allocation"),
        ("--nnodes 2 --nproc-per-node 1", {}, "--master"),
        ("--nnodes 2 --nproc-per-node 1 --master a", {}, "--node-rank"),
        ("--nnodes 2 --nproc-per-node 1 --master a --node-rank 2", {}, "out of range"),
        ("--nnodes 2 --nproc-per-node 1 --master a:http --node-rank 1", {}, "HOST:PORT"),
        ("--nnodes 2 -n 4 --master a --node-rank 1", {}, "--nproc-per-node"),
        ("--nnodes 2 --master a --hosts a,b", {}, "excludes"),
        ("--nnodes 1 --nproc-per-node 2 -n 5", {}, "contradicts"),
        ("--hosts a,max_slots=2 --nproc-per-node 3", {}, "a would get 3 ranks, but has max_slots=2"),
        ("--hosts a,max_slots=1,b -n 4", {}, "a would get 2 ranks"),
        ("--hosts n", RACKS, "could be n.rack1 or n.rack2"),
        ("--hosts a,a.site", PBS, "are both a.site"),
        ("--hosts a\x1b[2J", {}, '"a?[2J"'),
        ("-n 3 --cpu-bind list:0:1", {}, "lists for 2 ranks"),
        *[
            (f"-n 1 --cpu-bind {text}", {}, "list:0-3")
            for text in ("depth", "list:", "list:1::2", "list:3-1", "list:99999")
        ],
    ],
)
def test_refusals(plan, options, env, complaint):
    assert complaint in plan(options, env, status=2)
