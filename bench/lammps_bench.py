"""Times LAMMPS, built for MPICH, under a given mpiexec."""

import re
import subprocess
import sys
from collections.abc import Collection, Sequence

from peers import CACHE, MPIS, ROOT, host_environment
from race import run

HOME = CACHE / "lammps"
MPICH = [HOME / "bin" / "mpiexec", *MPIS["mpich"].flags.split()]


def install() -> str:
    """Returns the version. The `mpich` package is the library that `lammps` links."""
    if not (HOME / "bin" / "lmp").exists():
        print(f"installing LAMMPS in {HOME}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
        subprocess.run([HOME / "bin" / "python", "-m", "pip", "install", "--quiet", "lammps", "mpich"], check=True)
    return next(HOME.glob("lib/*/site-packages/lammps-*.dist-info")).stem.removeprefix("lammps-")


def simulate(mpiexec: Sequence[object], ranks: int, cores: Collection[int]) -> tuple[float, float]:
    """Returns the seconds that the time steps took, and the total energy after them."""
    command = [*mpiexec, "-n", ranks, HOME / "bin" / "lmp", "-log", "none", "-in", ROOT / "bench" / "liquid.lammps"]
    output = run(command, cores, host_environment(HOME) | {"OMP_NUM_THREADS": "1"})
    result = re.search(rf"(\S+) *\nLoop time of (\S+) on {ranks} procs", output)
    if result is None:
        raise SystemExit(f"{output}LAMMPS did not run on {ranks} ranks")
    return float(result[2]), float(result[1])
