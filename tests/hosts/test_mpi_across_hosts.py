"""Programs that were built for MPICH, on Colligo's MPI library across hosts."""

import subprocess

import pytest
from jobs import MPIRUN, lines, sums


@pytest.fixture
def build(root, require, tmp_path):
    def build(name):
        require("mpicc.mpich")
        source = root / f"tests/mpi/programs/{name}.c"
        subprocess.run(["mpicc.mpich", "-pthread", source, "-o", tmp_path / name], check=True)
        return tmp_path / name

    return build


@pytest.fixture
def mpiexec(ssh_hosts, colligo_command):
    def run(*command, status=0):
        return ssh_hosts[0].run([colligo_command, "mpiexec", "-host", "node1:2,node2:1", *command], status)

    return run


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("messages", []),
        ("collectives", ["locations", "types_that_match", "several_in_flight"]),
        ("communicators", ["groups", "duplicates_are_separate", "grids", "graphs", "error_handlers"]),
    ],
)
def test_program(mpiexec, build, name, cases):
    assert "cases passed on 3 ranks" in mpiexec(build(name), *cases).output


def test_mistakes(mpiexec, build):
    program = build("mistakes")
    assert "MPI_Bcast MPI_REAL[4]" in mpiexec(program, "moved_type", status=1).complaints
    assert "a message from 1 with tag 42 is waiting" in mpiexec(program, "tag", status=1).complaints
    assert "has left the group" in mpiexec(program, "all_sources_have_left", status=1).complaints


TORCHS_VARIABLES = 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=3 MASTER_ADDR=node1 MASTER_PORT=29500 exec "$@"'


@pytest.mark.parametrize(("family", "wrapper"), [("mpich", []), ("openmpi", ["sh", "-c", TORCHS_VARIABLES, "sh"])])
def test_under_another_launcher(ssh_hosts, build, root, require, family, wrapper):
    require(MPIRUN[family][0])
    preload = f"LD_PRELOAD={root}/build/lib/colligo/mpi/libmpich.so.12"
    rank = [*wrapper, "env", preload, build("messages"), "probes"]
    assert "on 3 ranks" in ssh_hosts[0].run([*MPIRUN[family], "node1:2,node2:1", "-n", 3, *rank]).output


def test_several_inits_beside_the_library_under_hydra(ssh_hosts, init_again, root):
    rank = ["env", f"LD_PRELOAD={root}/build/lib/colligo/mpi/libmpi.so.12", init_again]
    assert lines(ssh_hosts[0].run([*MPIRUN["mpich"], "node1:2,node2:2", "-n", 4, *rank]).output) == sums(4)
