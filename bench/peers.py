"""The MPIs that Colligo is compared with: how each is installed from conda-forge, built for and started."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path.home() / ".cache" / "colligo-peers"


@dataclass(frozen=True)
class Mpi:
    title: str
    package: str
    major_version: str
    built_with: str  # The package whose compiler wrapper builds the program.
    flags: str  # These and the environment keep the job on this host, over shared memory.
    bound: str  # Added when each rank has a core.
    crowded: str  # Added when ranks outnumber cores.

    @property
    def home(self) -> Path:
        return CACHE / self.package

    def install(self) -> None:
        if (self.home / "bin" / "mpiexec").exists():
            return
        if shutil.which("micromamba") is None:
            raise SystemExit(f"micromamba is needed to install {self.title}, and is not on the PATH")
        print(f"installing {self.title} in {self.home}", file=sys.stderr)
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix", str(self.home)]
        subprocess.run([*create, f"{self.package}={self.major_version}"], check=True, stdout=sys.stderr)

    def version(self) -> str:
        record = next((self.home / "conda-meta").glob(f"{self.package}-[0-9]*.json"))
        return str(json.loads(record.read_text())["version"])

    def build(self, directory: Path) -> Path:
        """Installs this MPI if need be, and returns mpi_bench built for it."""
        toolchain = MPIS[self.built_with]
        self.install()
        toolchain.install()
        program = directory / f"mpi_bench_{toolchain.package}"
        sources = [ROOT / "bench" / "mpi_bench.cpp", ROOT / "cli" / "bench_method.hpp"]
        if not program.exists() or any(source.stat().st_mtime > program.stat().st_mtime for source in sources):
            compiler = os.environ.get("CXX", "c++")
            subprocess.run(
                [toolchain.home / "bin" / "mpicxx", "-std=c++20", "-O3", "-I", ROOT / "cli", sources[0], "-o", program],
                check=True,
                env=os.environ | {"OMPI_CXX": compiler, "MPICH_CXX": compiler},
            )
        return program

    def launcher(self, ranks: int, cores: int) -> list[str]:
        placement = self.bound if ranks <= cores else self.crowded
        return [str(self.home / "bin" / "mpiexec"), *self.flags.split(), *placement.split(), "-n", str(ranks)]

    def environment(self) -> dict[str, str]:
        return os.environ | {
            "PATH": f"{self.home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(self.home / "lib"),
            "I_MPI_ROOT": str(self.home),
            "I_MPI_FABRICS": "shm",
            "UCX_TLS": "sm,self",
        }


MPIS = {
    mpi.package: mpi
    for mpi in (
        Mpi(
            title="Open MPI",
            package="openmpi",
            major_version="5",
            built_with="openmpi",
            flags="--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,sm",
            bound="--bind-to core",
            # It yields by itself only if the whole machine is short of cores.
            crowded="--bind-to none --mca mpi_yield_when_idle 1",
        ),
        Mpi(
            title="MPICH",
            package="mpich",
            major_version="5",
            built_with="mpich",
            flags="-localhost 127.0.0.1",
            bound="-bind-to core",
            crowded="-bind-to none",
        ),
        Mpi(
            title="Intel MPI",
            package="impi_rt",
            major_version="2021",
            built_with="mpich",  # The package is a runtime only, with MPICH's ABI. It binds ranks by default.
            flags="-localhost 127.0.0.1 -hosts 127.0.0.1",
            bound="",
            crowded="",
        ),
    )
}
