"""Builds programs against Debian's MPICH, as their users would, and runs them."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COMMAND = ROOT / "build/bin/colligo"
LIBRARY = ROOT / "build/lib/colligo/mpi/libmpi.so.12"
PATIENCE = 240


def environment(**variables: object) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("COLLIGO_")}
    return inherited | {name: str(value) for name, value in variables.items()}


def run(*command: object, **variables: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=environment(**variables),
    )


def output(*command: object, **variables: object) -> str:
    result = run(*command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def mpiexec(ranks: int, *command: object) -> list[object]:
    return [COMMAND, "mpiexec", "-n", ranks, *command]


def build(source: Path, program: Path, *flags: object) -> Path:
    compiler = "mpif90.mpich" if source.suffix == ".f90" else "mpicc.mpich"
    output(compiler, "-pthread", source, "-o", program, *flags)
    return program


def mpich_file(name: str) -> Path:
    """One of MPICH's libraries."""
    return Path(output("cc", f"-print-file-name={name}").strip()).resolve()
