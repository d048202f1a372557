"""Real ranks under Debian's Open MPI and MPICH."""

import shutil

import pytest

LAUNCHERS = {
    "openmpi": [
        *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "oob_tcp_if_include", "lo"),
    ],
    "mpich": ["mpirun.mpich", "-launcher", "fork", "-localhost", "127.0.0.1"],
}
SHELL = ["sh", "-c", '"$@"; exit', "sh"]  # Stays between the launcher and the program.


@pytest.fixture(params=LAUNCHERS)
def mpirun(request, unavailable, tmp_path_factory):
    command = LAUNCHERS[request.param]
    if shutil.which(command[0]) is None:
        unavailable(f"{command[0]} is not installed")
    # Copies of Open MPI that share a folder race to make and remove it.
    return lambda ranks: ["env", f"TMPDIR={tmp_path_factory.mktemp('mpi')}", *command, "-n", ranks]


def test_jobs_at_once(check_jobs, mpirun):
    check_jobs([mpirun(3) for _ in range(16)], size=3)


def test_behind_a_wrapper_and_one_after_another(check_jobs, mpirun):
    check_jobs([[*mpirun(3), "sh", "-c", '"$@" && "$@"', "sh"] for _ in range(2)], size=3, copies=2)


def test_a_wrapper_that_sets_torchs_variables(check_jobs, mpirun):
    script = 'RANK=${PMI_RANK:-$OMPI_COMM_WORLD_RANK} WORLD_SIZE=3 exec "$@"'
    check_jobs([[*mpirun(3), "sh", "-c", script, "sh"]], size=3)


def test_stale_variables_do_not_make_jobs_of_one(check_jobs, mpirun):
    check_jobs([[*mpirun(3), *SHELL]], size=3, env={"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "29500"})


def test_a_run_inside(check_jobs, mpirun, colligo_command):
    check_jobs([[*mpirun(2), colligo_command, "run", "-n", 3, *SHELL]], size=3, copies=2)


def test_inside_a_run(check_jobs, mpirun, colligo_command):
    check_jobs([[colligo_command, "run", "-n", 1, *mpirun(3), *SHELL]], size=3)


def test_in_a_container_that_hides_the_ancestors_environments(check_jobs, mpirun):
    """As under apptainer: a process in a user namespace may not read those of the processes outside."""
    check_jobs([[*mpirun(3), *SHELL, "unshare", "--user", "--map-current-user"] for _ in range(2)], size=3)
