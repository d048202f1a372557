"""Holds the results against the project's targets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from parts import COLLIGO, FAMILIES, MESSAGE_OPS
from peers import MPIS
from race import Record
from text import size_text

MPI_TITLES = [mpi.title for mpi in MPIS.values()]
SHARED_BUCKETS = "Colligo, shared buckets"
NO_EXCHANGE = "no exchange"
MODELS = {"ddp": "DDP step", "fsdp2": "FSDP2 step", "decode": "tensor-parallel decoding"}


def speedup(cell: Record, over: Iterable[str] = MPI_TITLES) -> float | None:
    """The time of the fastest among `over` that ran the cell, divided by Colligo's."""
    times = [cell["us"][name] for name in over if cell["us"].get(name)]
    return min(times) / cell["us"][COLLIGO] if times else None


def mean_speedup(cells: Iterable[Record], over: Iterable[str] = MPI_TITLES) -> float | None:
    ratios = [ratio for cell in cells if (ratio := speedup(cell, over))]
    return geometric_mean(ratios) if ratios else None


def mean_ratio(cells: Iterable[Record], name: str, other: str) -> float | None:
    ratios = [cell["us"][name] / cell["us"][other] for cell in cells]
    return geometric_mean(ratios) if ratios else None


@dataclass(frozen=True)
class Outcome:
    case: str
    target: float
    measured: float | None  # None if its cells were not run.
    is_speedup: bool = True  # Otherwise it is a relative cost, and the target is an upper bound.

    @property
    def met(self) -> bool:
        if self.measured is None:
            return False
        return self.measured >= self.target if self.is_speedup else self.measured <= self.target


def worst_cell(cells: Iterable[Record], target: float) -> Iterator[Outcome]:
    """The lowest speedup over the best MPI, if any MPI ran."""
    if ratios := [(ratio, cell["op"], cell["bytes"]) for cell in cells if (ratio := speedup(cell))]:
        worst, op, size = min(ratios)
        yield Outcome(f"the worst of those {len(ratios)} cells ({op}, {size_text(size)})", target, worst)


def outcomes(parts: Record) -> Iterator[Outcome]:
    def cells(part: str) -> list[Record]:
        return list(parts.get(part, {}).get("cells", []))

    for family, target in zip(FAMILIES, (1.7, 1.25), strict=True):
        members = [cell for cell in cells("speed") if cell["op"] in family]
        yield Outcome(f"{', '.join(family)}: speedup over the best MPI", target, mean_speedup(members))
    yield from worst_cell(cells("speed"), 0.95)
    yield Outcome(f"{', '.join(MESSAGE_OPS)}: speedup over the best MPI", 1.2, mean_speedup(cells("messages")))
    yield from worst_cell(cells("messages"), 0.85)
    yield Outcome("asynchronous all_reduce, awaited at once: over the best MPI", 1, mean_speedup(cells("async")))
    yield Outcome("halo exchange with 8 ranks on 2 cores: over Open MPI", 2, mean_speedup(cells("halo")))
    yield Outcome("all_reduce on allocated buffers, from 16 KiB: over the best MPI", 3, mean_speedup(cells("shared")))
    yield Outcome("all_reduce with 8 ranks on 2 cores: over Open MPI", 1.5, mean_speedup(cells("crowded")))
    for cell, target in zip(cells("launch"), (10, 5), strict=False):
        yield Outcome(f"start, barrier and exit of {cell['ranks']} ranks: over the best MPI", target, speedup(cell))
    small = [cell for cell in cells("torch") if cell["bytes"] <= 256 << 10]
    large = [cell for cell in cells("torch") if cell["bytes"] >= 4 << 20]
    yield Outcome("through torch, up to 256 KiB: over Gloo", 30, mean_speedup(small, ["Gloo"]))
    yield Outcome("through torch, from 4 MiB: over Gloo", 4, mean_speedup(large, ["Gloo"]))

    yield Outcome("all_reduce: time relative to the floor", 1.2, mean_ratio(cells("floor"), COLLIGO, "floor"), False)
    halves = mean_ratio(cells("bfloat16"), "bfloat16", "float32")
    yield Outcome("bfloat16 all_reduce, from 256 KiB: time relative to float32", 1.3, halves, False)
    if scaling := cells("scaling"):
        first, last = scaling[0], scaling[-1]
        sizes = f"{size_text(last['bytes'])} relative to {size_text(first['bytes'])}"
        growth = last["us"][COLLIGO] / last["bytes"] / (first["us"][COLLIGO] / first["bytes"])
        yield Outcome(f"time per byte: {sizes}", 1.1, growth, False)
        yield Outcome(f"the library's memory: {sizes}", 1.1, last["bytes_per_rank"] / first["bytes_per_rank"], False)
    for part, title in MODELS.items():
        seconds = {row["backend"]: row["communicating_s"] for row in parts.get(part, {}).get("results", [])}
        for name, suffix in ((COLLIGO, ""), (SHARED_BUCKETS, " with shared buckets")):
            if name in seconds:
                case = f"DistilGPT-2, {title}{suffix}: communication relative to Gloo's"
                yield Outcome(case, 1 / 3, seconds[name] / seconds["Gloo"], False)
