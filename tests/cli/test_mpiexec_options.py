"""The command line of `colligo mpiexec`, with shell one-liners as ranks."""

import subprocess

import pytest
from launching import PATIENCE, sh

AGENTS = ["-hosts", "127.0.0.1,127.0.0.2"]


@pytest.fixture
def mpiexec(colligo_command, tmp_path):
    def mpiexec(*arguments, status=0, **variables):
        result = subprocess.run(
            [colligo_command, "mpiexec", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={"PATH": "/usr/bin:/bin"} | variables,
            timeout=PATIENCE,
        )
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout.splitlines()

    return mpiexec


@pytest.mark.parametrize(
    ("options", "variables", "places"),
    [
        ("-hosts a,b -ppn 2", {}, ["a: ranks 0-1", "b: ranks 2-3"]),
        ("-H a:1,b:2 -np 3 --oversubscribe --allow-run-as-root", {}, ["a: rank 0", "b: ranks 1-2"]),
        ("-f nodes -n 3 -genvall", {}, ["a: ranks 0-1", "b: rank 2"]),
        ("--machinefile nodes -N 1 -wdir /", {}, ["a: rank 0", "b: rank 1"]),
        ("-n 3", {"PBS_NODEFILE": "nodes"}, ["a: ranks 0-1", "b: rank 2"]),
        ("", {"PBS_NODEFILE": "nodes"}, ["a: ranks 0-1", "b: ranks 2-3"]),
        ("-n 4", {"SLURM_JOB_NODELIST": "n[1-2]"}, ["n1: ranks 0-1", "n2: ranks 2-3"]),
    ],
)
def test_ranks_are_placed_as_by_mpiexec(mpiexec, tmp_path, options, variables, places):
    (tmp_path / "nodes").write_text("a:2\nb:2\n")
    plan = mpiexec("--dry-run", *options.split(), "true", **variables)
    assert [line.partition(",")[0] for line in plan if ", through" in line] == places


def test_without_a_count_there_is_one_rank(mpiexec):
    assert mpiexec(*sh("echo $RANK of $WORLD_SIZE")) == ["0 of 1"]


@pytest.mark.parametrize("hosts", [[], AGENTS], ids=["here", "agents"])
def test_each_program_gets_its_ranks_and_variables(mpiexec, tmp_path, hosts):
    (tmp_path / "a folder").mkdir()
    show = sh('echo "$0 $RANK/$WORLD_SIZE $A,$B,$C,$D $(basename "$(pwd -P)")"')
    shared = ["-l", "-wdir", "a folder", "-genv", "A", "-x y", "-x", "B=b=", "-x", "D", "-bind-to", "none"]
    first = ["-n", "1", "-env", "C=$c", *show, "first"]
    second = ["-np", "2", "-env", "A", "own", *show, "second"]
    assert sorted(mpiexec(*hosts, *shared, *first, ":", *second, D="d")) == [
        "[0] first 0/3 -x y,b=,$c,d a folder",
        "[1] second 1/3 own,b=,,d a folder",
        "[2] second 2/3 own,b=,,d a folder",
    ]


def test_the_library_comes_before_the_users_own_entries(mpiexec):
    show = sh("echo $LD_PRELOAD; echo $LD_LIBRARY_PATH")
    preload, search = mpiexec("-genv", "LD_PRELOAD", "libm.so.6", *show, LD_LIBRARY_PATH="/own")
    folder = search.removesuffix(":/own")
    assert folder.endswith("/colligo/mpi")
    assert preload == f"{folder}/libmpi.so.12:libm.so.6"


def test_help_lists_mpiexecs_options(mpiexec):
    assert any("-genv NAME VALUE" in line for line in mpiexec("-help"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-n 2", "mpiexec needs a program"),
        ("-n 1 true : -n 1", "mpiexec needs a program"),
        ("-n 1 true : true", "its own -n"),
        ("-n 1 true : -n x true", "not a whole number"),
        ("-n 1 true : -n 1 -host b true", "--host applies to the whole job"),
        ("-genv A", "--genv needs a value"),
        ("-x =1 true", "a variable's name"),
        ("-bind-to numa true", "none or core"),
        ("-n 2 --mca btl tcp true", "--mca"),
    ],
)
def test_bad_usage(mpiexec, arguments, complaint):
    assert complaint in mpiexec(*arguments.split(), status=2)


def test_a_missing_folder_is_named(mpiexec):
    assert "nowhere" in mpiexec("-wdir", "nowhere", "true", status=1)
