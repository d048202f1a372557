"""The libraries that Colligo is compared with: how each is installed, built for and started."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colligo-peers"
COMPILER = os.environ.get("CXX", "c++")


def compiled(source: str, program: Path, *flags: object, compiler: object = COMPILER) -> Path:
    """Builds `program` from a file of this folder, unless it is up to date."""
    methods = [ROOT / "cli" / "bench" / name for name in ("method.hpp", "loop.hpp")]
    sources = [ROOT / "bench" / source, ROOT / "bench" / "peer_bench.hpp", *methods]
    if not program.exists() or any(each.stat().st_mtime > program.stat().st_mtime for each in sources):
        command = [compiler, "-std=c++20", "-O3", "-I", ROOT / "cli", sources[0], *flags, "-o", program]
        wrapped = {"OMPI_CXX": COMPILER, "MPICH_CXX": COMPILER}
        subprocess.run([str(word) for word in command], check=True, env=os.environ | wrapped)
    return program


def conda_version(home: Path, package: str) -> str:
    record = next((home / "conda-meta").glob(f"{package}-[0-9]*.json"))
    return str(json.loads(record.read_text())["version"])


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
        return conda_version(self.home, self.package)

    def build(self, directory: Path) -> Path:
        """Installs this MPI if need be, and returns mpi_bench built for it."""
        toolchain = MPIS[self.built_with]
        self.install()
        toolchain.install()
        program = directory / f"mpi_bench_{toolchain.package}"
        return compiled("mpi_bench.cpp", program, compiler=toolchain.home / "bin" / "mpicxx")

    def launcher(self, ranks: int, cores: int) -> list[str]:
        placement = self.bound if ranks <= cores else self.crowded
        return [str(self.home / "bin" / "mpiexec"), *self.flags.split(), *placement.split(), "-n", str(ranks)]

    def environment(self) -> dict[str, str]:
        return host_environment(self.home)


def host_environment(home: Path) -> dict[str, str]:
    return os.environ | {
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(home / "lib"),
        "I_MPI_ROOT": str(home),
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


class Ucc:
    """Comes with conda-forge's Open MPI, which starts its ranks. It runs over UCX's shared memory."""

    title = "UCC"
    mpi = MPIS["openmpi"]

    def version(self) -> str:
        return conda_version(self.mpi.home, "ucc")

    def build(self, directory: Path) -> Path:
        self.mpi.install()
        return compiled("ucc_bench.cpp", directory / "ucc_bench", "-lucc", compiler=self.mpi.home / "bin" / "mpicxx")

    def launcher(self, ranks: int, cores: int) -> Sequence[str]:
        return self.mpi.launcher(ranks, cores)

    def environment(self) -> dict[str, str]:
        return self.mpi.environment() | {"UCC_CLS": "basic", "UCC_TLS": "ucp,self"}


class OneCcl:
    """Intel's packages for CPUs. They bring their own Intel MPI, which is oneCCL's default transport."""

    title = "oneCCL"
    home = CACHE / "oneccl"

    def version(self) -> str:
        return "2022.1.2"

    def install(self) -> None:
        # The library for CPUs links to this one, which only the package for GPUs holds.
        missing = self.home / "lib" / "libccl.so.2"
        if missing.exists():
            return
        print(f"installing {self.title} in {self.home}", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        packages = [f"{name}=={self.version()}" for name in ("oneccl-cpu", "oneccl-cpu-devel")]
        subprocess.run([*pip, "install", "--ignore-installed", "--prefix", str(self.home), *packages], check=True)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*pip, "download", "--no-deps", "--dest", folder, f"oneccl=={self.version()}"], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                missing.write_bytes(wheel.read(f"oneccl-{self.version()}.data/data/lib/{missing.name}"))

    def build(self, directory: Path) -> Path:
        self.install()
        MPIS["mpich"].install()  # For mpi.h.
        libraries = self.home / "lib"
        includes = ["-I", self.home / "include", "-I", MPIS["mpich"].home / "include"]
        linked = ["-L", libraries, f"-Wl,-rpath-link,{libraries}", "-lccl", "-lmpi"]
        return compiled("ccl_bench.cpp", directory / "ccl_bench", *includes, *linked)

    def launcher(self, ranks: int, cores: int) -> Sequence[str]:
        return [str(self.home / "bin" / "mpiexec"), *MPIS["impi_rt"].launcher(ranks, cores)[1:]]

    def environment(self) -> dict[str, str]:
        return host_environment(self.home) | {
            "CCL_ROOT": str(self.home),
            "CCL_ATL_TRANSPORT": "mpi",
            "CCL_KVS_MODE": "mpi",
            "CCL_KVS_IFACE": "lo",
            # Its worker threads want cores of their own. Here a rank has one core, so the caller does the work.
            "CCL_WORKER_OFFLOAD": "0",
        }


Peer = Mpi | Ucc | OneCcl
PEERS: dict[str, Peer] = {**MPIS, "oneccl": OneCcl(), "ucc": Ucc()}
