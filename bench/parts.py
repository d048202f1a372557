"""The parts of the comparison. Each measures one thing, and returns it as JSON would hold it."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median

import lammps_bench
import wire
from peers import MPIS, PEERS, ROOT, Mpi, Peer, compiled
from race import Contender, Record, race, run, run_for_json

COLLIGO = "Colligo"
FAMILIES = (("all_reduce", "reduce_scatter"), ("all_gather", "all_to_all", "broadcast"))
OPS = tuple(op for family in FAMILIES for op in family)
SIZES = (32, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
MESSAGE_OPS = ("ping_pong", "exchange", "stream")
MESSAGE_SIZES = (32, 1 << 10, 16 << 10, 256 << 10, 4 << 20)
ASYNC_SIZES = (32, 1 << 10)
PYTHON_SIZES = (32, 16 << 10)
LARGE_SIZES = (64 << 20, 256 << 20, 640 << 20)
WAIT_SECONDS = 5


@dataclass
class Setup:
    """What to measure, and the versions of the libraries that have taken part."""

    build: Path
    ops: Sequence[str] = OPS
    sizes: Sequence[int] = ()  # If empty, each part uses its own.
    peers: Sequence[str] = tuple(PEERS)
    ranks: int = 2
    rounds: int = 3
    networks: Sequence[str] = tuple(wire.NETWORKS)
    cores: Sequence[int] = tuple(sorted(os.sched_getaffinity(0)))
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> Path:
        return self.build / "bin" / "colligo"

    @property
    def footprint(self) -> Path:
        return self.build / "bench" / "footprint"

    def chosen(self, among: Sequence[str]) -> list[Peer]:
        return [PEERS[name] for name in among if name in self.peers]

    def program(self, peer: Peer) -> Path:
        program = peer.build(self.build / "bench")
        self.versions[peer.title] = peer.version()
        return program

    def colligo(self, *flags: str, ops: Sequence[str] = ("all_reduce",), ranks: int = 2, cores: int = 2) -> Contender:
        command = [self.command, "bench", "-n", ranks, "--op", ",".join(ops), "--json", *flags, "--sizes"]
        return lambda sizes: run_for_json([*command, ",".join(map(str, sizes))], self.cores[:cores])["results"]

    def rivals(
        self, among: Sequence[str], ops: Sequence[str] = ("all_reduce",), ranks: int = 2, cores: int = 2
    ) -> dict[str, Contender]:
        return {
            peer.title: self.peer_program(peer, peer.launcher(ranks, cores), ops, cores) for peer in self.chosen(among)
        }

    def peer_program(self, peer: Peer, launcher: Sequence[object], ops: Sequence[str], cores: int) -> Contender:
        command = [*launcher, self.program(peer)]
        return lambda sizes: run_for_json(
            [*command, *(word for op in ops for size in sizes for word in (op, size))],
            self.cores[:cores],
            peer.environment(),
        )["results"]

    def floor(self, buffers: str) -> Contender:
        program = compiled("floor.cpp", self.build / "bench" / "floor", "-march=native")
        return lambda sizes: run_for_json([program, buffers, *sizes], self.cores[:2])["results"]

    def race(self, contenders: dict[str, Contender], smallest: int = 0, default_sizes: Sequence[int] = SIZES) -> Record:
        sizes = [size for size in self.sizes or default_sizes if size >= smallest]
        return {"cells": race(contenders, sizes, self.rounds)}

    def python(self, script: str, *arguments: object, launcher: Sequence[object] = ()) -> Record:
        self.versions["torch"] = metadata.version("torch")
        return run_for_json([*launcher, sys.executable, ROOT / "bench" / script, *arguments], self.cores[:2])


def speed(setup: Setup) -> Record:
    ranks, cores = setup.ranks, min(setup.ranks, len(setup.cores))
    ours = setup.colligo(ops=setup.ops, ranks=ranks, cores=cores)
    return setup.race({COLLIGO: ours} | setup.rivals(list(PEERS), setup.ops, ranks, cores))


def shared(setup: Setup) -> Record:
    contenders = {COLLIGO: setup.colligo("--shared"), "floor": setup.floor("shared")}
    return setup.race(contenders | setup.rivals(list(MPIS)), smallest=16 << 10)


def floor(setup: Setup) -> Record:
    return setup.race({COLLIGO: setup.colligo(), "floor": setup.floor("ordinary")})


def bfloat16(setup: Setup) -> Record:
    return setup.race({dtype: setup.colligo("--dtype", dtype) for dtype in ("bfloat16", "float32")}, smallest=256 << 10)


def crowded(setup: Setup) -> Record:
    return setup.race({COLLIGO: setup.colligo(ranks=8)} | setup.rivals(["openmpi"], ranks=8))


def messages(setup: Setup) -> Record:
    contenders = {COLLIGO: setup.colligo(ops=MESSAGE_OPS)} | setup.rivals(list(MPIS), MESSAGE_OPS)
    return setup.race(contenders, default_sizes=MESSAGE_SIZES)


def asynchronous(setup: Setup) -> Record:
    ops = ["all_reduce_async"]
    return setup.race({COLLIGO: setup.colligo(ops=ops)} | setup.rivals(list(MPIS), ops), default_sizes=ASYNC_SIZES)


def halo(setup: Setup) -> Record:
    contenders = {COLLIGO: setup.colligo(ops=["halo"], ranks=8)} | setup.rivals(["openmpi"], ["halo"], ranks=8)
    return setup.race(contenders, default_sizes=MESSAGE_SIZES)


def mpi_program(setup: Setup) -> Record:
    """The program that was built for MPICH, under `colligo mpiexec`."""

    def cells(ops: Sequence[str], sizes: Sequence[int]) -> list[Record]:
        ours = setup.peer_program(MPIS["mpich"], [setup.command, "mpiexec", "-n", 2], ops, cores=2)
        return list(setup.race({COLLIGO: ours} | setup.rivals(list(MPIS), ops), default_sizes=sizes)["cells"])

    return {"cells": cells(setup.ops, SIZES) + cells(MESSAGE_OPS, MESSAGE_SIZES)}


def lammps(setup: Setup) -> Record:
    setup.versions["LAMMPS"] = lammps_bench.install()
    rows = []
    for ranks in (2, 8):
        placement = MPIS["mpich"].bound if ranks == 2 else MPIS["mpich"].crowded
        launchers = {COLLIGO: [setup.command, "mpiexec"], "MPICH": [*lammps_bench.MPICH, *placement.split()]}
        samples: dict[str, list[float]] = {name: [] for name in launchers}
        energies = []
        for _ in range(setup.rounds):
            for name, mpiexec in launchers.items():
                seconds, energy = lammps_bench.simulate(mpiexec, ranks, setup.cores[:2])
                samples[name].append(seconds * 1e6)
                energies.append(energy)
        if not math.isclose(min(energies), max(energies), rel_tol=1e-6):
            raise SystemExit(f"the runs of LAMMPS end with different energies: {energies}")
        rows.append(by_ranks(ranks, samples))
    return {"cells": rows}


def by_ranks(ranks: int, samples: dict[str, list[float]]) -> Record:
    return {"ranks": ranks, "us": {name: median(times) for name, times in samples.items()}, "samples_us": samples}


def python_calls(setup: Setup) -> Record:
    def contender(launcher: Sequence[object], library: str, environment: dict[str, str] | None = None) -> Contender:
        command = [*launcher, sys.executable, ROOT / "bench" / "python_calls.py", library]
        return lambda sizes: run_for_json([*command, *sizes], setup.cores[:2], environment)["results"]

    def mpi4py_on(mpi: Mpi) -> Contender:
        mpi.install()
        setup.versions |= {mpi.title: mpi.version(), "mpi4py": metadata.version("mpi4py")}
        return contender(mpi.launcher(2, 2), "mpi4py", mpi.environment() | {"MPI4PY_LIBMPI": str(mpi.home / "lib")})

    rivals = {mpi.title: mpi4py_on(mpi) for name, mpi in MPIS.items() if name in setup.peers}
    ours = contender([setup.command, "run", "-n", 2], "colligo")
    return setup.race({COLLIGO: ours} | rivals, default_sizes=PYTHON_SIZES)


def launch(setup: Setup) -> Record:
    cores = setup.cores[:2]
    rows = []
    for ranks in (2, 64):
        jobs: Record = {COLLIGO: ([setup.command, "run", "-n", ranks, setup.footprint, "start"], None)}
        for mpi in setup.chosen(list(MPIS)):
            jobs[mpi.title] = [*mpi.launcher(ranks, len(cores)), setup.program(mpi)], mpi.environment()
        samples: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(setup.rounds):
            for name, (command, environment) in jobs.items():
                start = time.perf_counter()
                run(command, cores, environment)
                samples[name].append((time.perf_counter() - start) * 1e6)
        rows.append(by_ranks(ranks, samples))
    return {"cells": rows}


def footprint(setup: Setup, ranks: int, what: str, amount: int) -> Record:
    return run_for_json([setup.command, "run", "-n", ranks, setup.footprint, what, amount], setup.cores)


def bytes_per_rank(setup: Setup, ranks: int, size: int) -> Record:
    return {"bytes_per_rank": footprint(setup, ranks, "memory", size)["bytes_per_rank"]}


def scaling(setup: Setup) -> Record:
    cells = race({COLLIGO: setup.colligo()}, LARGE_SIZES, setup.rounds)
    return {"cells": [cell | bytes_per_rank(setup, 2, cell["bytes"]) for cell in cells]}


def memory(setup: Setup) -> Record:
    cases = ((2, 4 << 20), (2, 64 << 20), (8, 8 << 20))
    return {"cells": [{"ranks": ranks, "bytes": size} | bytes_per_rank(setup, ranks, size) for ranks, size in cases]}


def wait(setup: Setup) -> Record:
    return {"seconds": WAIT_SECONDS, "core_share": footprint(setup, 2, "wait", WAIT_SECONDS)["core_share"]}


def torch(setup: Setup) -> Record:
    flags = ["--json", "--backends", "colligo", "gloo", "nothing", "--batches", 3 * setup.rounds]
    rows = setup.python("torch_bench.py", *flags, "--ops", *setup.ops, "--sizes", *(setup.sizes or SIZES))["results"]
    titles = {"colligo": COLLIGO, "gloo": "Gloo", "nothing": "torch alone"}
    return {"cells": [row | {"us": {titles[name]: us for name, us in row["us"].items()}} for row in rows]}


def line_rate(setup: Setup) -> Record:
    setup.versions["torch"] = metadata.version("torch")
    mpi_bench = next(map(setup.program, setup.chosen(["openmpi"])), None)
    method = wire.Method(setup.build / "bench", setup.ops, setup.rounds, mpi_bench)
    return {"cells": [cell for name in setup.networks for cell in method.measure(name, setup.sizes)]}


def deepspeed(setup: Setup) -> Record:
    setup.versions["DeepSpeed"] = metadata.version("deepspeed")
    flags = ["--batches", 5 * setup.rounds, "--sizes", *(setup.sizes or SIZES)]
    return {"cells": setup.python("deepspeed_bench.py", *flags, launcher=[setup.command, "run", "-n", 2])["results"]}


def model(workload: str) -> Callable[[Setup], Record]:
    def part(setup: Setup) -> Record:
        setup.versions["transformers"] = metadata.version("transformers")
        launcher = [setup.command, "run", "-n", 2]
        return setup.python("model_bench.py", workload, "--steps", 2 * setup.rounds + 1, launcher=launcher)

    return part


PARTS: dict[str, Callable[[Setup], Record]] = {
    **{part.__name__: part for part in (speed, shared, floor, bfloat16, crowded)},
    "messages": messages,
    "async": asynchronous,
    "halo": halo,
    "mpi": mpi_program,
    "lammps": lammps,
    "python": python_calls,
    **{part.__name__: part for part in (launch, scaling, memory, wait, torch, deepspeed)},
    "wire": line_rate,
    **{workload: model(workload) for workload in ("ddp", "fsdp2", "decode")},
}
