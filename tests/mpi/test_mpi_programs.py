"""Right programs, which check their own results."""

import re
from collections.abc import Callable
from pathlib import Path

import pytest
from mpi_jobs import mpiexec, output, run

Programs = Callable[[str], Path]


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
@pytest.mark.parametrize("name", ["messages.c", "collectives.c", "communicators.c"])
def test_program(program: Programs, name: str, ranks: int) -> None:
    result = run(*mpiexec(ranks, program(name)))
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(rf"^\d+ cases passed on {ranks} ranks$", result.stdout, re.MULTILINE)
    assert ("the attribute of MPI_COMM_SELF was deleted" in result.stdout) == (name == "communicators.c")


@pytest.mark.parametrize("case", ["random_types", "dimensions"])
def test_answers_as_mpich_does(program: Programs, case: str) -> None:
    expected = output(program("datatypes.c"), case, UCX_TLS="self").splitlines()
    assert len(expected) > 500
    assert output(*mpiexec(1, program("datatypes.c"), case)).splitlines() == expected


def test_the_external_representation(program: Programs) -> None:
    assert "1 cases passed" in output(*mpiexec(1, program("datatypes.c"), "external_representation"))


def test_fortran(program: Programs) -> None:
    assert output(*mpiexec(3, program("sums.f90"))) == "Fortran on 3 ranks\n"
