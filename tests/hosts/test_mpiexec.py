"""Real Open MPI and MPICH reach the hosts through ssh, and MPI is the meeting point. PALS is a stand-in."""

import subprocess
from pathlib import Path

import pytest
from jobs import MPIRUN, lines, sums
from sites import STAND_INS


@pytest.fixture
def mpirun(ssh_hosts, require):
    def run(family, *command, hosts="node1:2,node2:2", ranks=4, status=0):
        require(MPIRUN[family][0])
        return ssh_hosts[0].run([*MPIRUN[family], hosts, "-n", ranks, *command], status)

    return run


@pytest.mark.parametrize("family", MPIRUN)
def test_nothing_is_set(mpirun, ssh_hosts, init_again, family):
    for host in ssh_hosts[1:]:  # The ranks have no name for each other.
        host.know({"node0": ssh_hosts[0].address, host.name: host.address})
    assert lines(mpirun(family, init_again).output) == sums(4)


@pytest.mark.parametrize("family", MPIRUN)
def test_a_wrapper_sets_torchs_variables(mpirun, init_again, family):
    script = (
        'export RANK=${PMI_RANK:-$OMPI_COMM_WORLD_RANK} WORLD_SIZE=4 MASTER_PORT=29500; "$@" && MASTER_ADDR=node1 "$@"'
    )
    assert lines(mpirun(family, "sh", "-c", script, "sh", init_again).output) == sorted(sums(4) * 2)


@pytest.mark.parametrize("family", MPIRUN)
def test_copies_of_a_run_inside(mpirun, colligo_command, init_again, family):
    run = [colligo_command, "run", "--nnodes=2", "--master=node1", "--nproc-per-node=3", init_again]
    assert lines(mpirun(family, *run, hosts="node1,node2", ranks=2).output) == sums(6)


@pytest.mark.parametrize(("version", "hosts"), [(5, "node2:3,node1:1"), (1, "node1:2,node2:2"), (5, "node1:4")])
def test_pals_needs_no_mpi(mpirun, init_again, tmp_path: Path, version: int, hosts: str) -> None:
    places = [entry.split(":")[0] for entry in hosts.split(",") for _ in range(int(entry.split(":")[1]))]
    subprocess.run([STAND_INS / "pals-apinfo", tmp_path / "apinfo", str(version), *places], check=True)
    task = [STAND_INS / "pals-task", "env", f"PALS_APINFO={tmp_path}/apinfo", "LD_DEBUG=files"]
    job = mpirun("openmpi", *task, init_again, hosts=hosts)
    assert lines(job.output) == sums(4)
    assert "libcolligo" in job.complaints and "libmpi" not in job.complaints


def build_library(path: Path, *options: str | Path) -> None:
    subprocess.run(["cc", "-shared", "-fPIC", STAND_INS / "cray_mpich.c", *options, "-o", path], check=True)


def test_cray_mpich_starts_with_or_without_its_gpu_library(mpirun, init_again, tmp_path: Path) -> None:
    build_library(tmp_path / "libmpi.so.12", "-l:libmpich.so.12")
    command = ["env", f"LD_LIBRARY_PATH={tmp_path}", "MPICH_GPU_SUPPORT_ENABLED=1", init_again]
    for support in ("off", "on"):
        job = mpirun("mpich", *command)
        assert lines(job.output) == sums(4)
        assert job.complaints.count(f"GPU support is {support}") == 4
        build_library(tmp_path / "libmpi_gtl_cuda.so.0", "-DGTL")


def test_hydra_does_without_an_mpi_that_fails_to_load(mpirun, init_again, tmp_path: Path) -> None:
    build_library(needed := tmp_path / "libneeded.so", "-DGTL")
    for name in ("libmpi.so.12", "libmpich.so.12"):
        build_library(tmp_path / name, "-Wl,--no-as-needed", needed)
    needed.unlink()
    broken = ["env", f"LD_LIBRARY_PATH={tmp_path}"]
    complaint = mpirun("mpich", *broken, init_again, status=None).complaints
    assert "libneeded.so" in complaint and "set MASTER_ADDR and MASTER_PORT on all ranks" in complaint
    assert lines(mpirun("mpich", *broken, "MASTER_ADDR=node1", "MASTER_PORT=29500", init_again).output) == sums(4)


@pytest.mark.parametrize("hosts", ["node1:3,node2:1", "node1:4"])
def test_pals_without_its_file_leaves_the_size_to_mpi(mpirun, init_again, hosts):
    assert lines(mpirun("openmpi", STAND_INS / "pals-task", init_again, hosts=hosts).output) == sums(4)


def test_pals_without_mpi_asks_for_what_is_missing(mpirun, init_again, tmp_path):
    def pals(*variables, status):
        return mpirun("openmpi", STAND_INS / "pals-task", "--no-pmix", "env", *variables, init_again, status=status)

    (tmp_path / "nodes").write_text("node1\nnode2\n")
    assert "under PALS, but the job's size is unknown: set WORLD_SIZE" in pals(status=1).complaints
    assert "set MASTER_ADDR" in pals("WORLD_SIZE=4", status=1).complaints
    for hint in ("MASTER_ADDR=node1", f"PBS_NODEFILE={tmp_path}/nodes"):
        assert lines(pals("WORLD_SIZE=4", hint, status=0).output) == sums(4)
