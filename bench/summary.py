"""Sums the results up in a ratio for each case."""

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from parts import COLLIGO, FAMILIES, MESSAGE_OPS, OPS
from peers import MPIS
from race import Record
from text import size_text

MPI_TITLES = [mpi.title for mpi in MPIS.values()]
SHARED_BUCKETS = "Colligo, shared buckets"
# Like is held against like: the functions that models call, and the thinnest call that each library has.
DEEPSPEED_PAIRS = {
    "through torch.distributed": (COLLIGO, "DeepSpeed"),
    "called directly": ("Colligo's own API", "DeepSpeed's operator"),
}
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


class Figure(NamedTuple):
    case: str
    ratio: float | None  # None if its cells were not run.


def worst_cell(cells: Iterable[Record]) -> Iterator[Figure]:
    """The lowest speedup over the best MPI, if any MPI ran."""
    if ratios := [(ratio, cell["op"], cell["bytes"]) for cell in cells if (ratio := speedup(cell))]:
        worst, op, size = min(ratios)
        yield Figure(f"the worst of those {len(ratios)} cells ({op}, {size_text(size)})", worst)


def figures(parts: Record) -> Iterator[Figure]:
    def cells(part: str) -> list[Record]:
        return list(parts.get(part, {}).get("cells", []))

    for family in FAMILIES:
        members = [cell for cell in cells("speed") if cell["op"] in family]
        yield Figure(f"{', '.join(family)}: speedup over the best MPI", mean_speedup(members))
    yield from worst_cell(cells("speed"))
    yield Figure(f"{', '.join(MESSAGE_OPS)}: speedup over the best MPI", mean_speedup(cells("messages")))
    yield from worst_cell(cells("messages"))
    yield Figure("asynchronous all_reduce, awaited at once: over the best MPI", mean_speedup(cells("async")))
    yield Figure("halo exchange with 8 ranks on 2 cores: over Open MPI", mean_speedup(cells("halo")))
    yield Figure("ping_pong and all_reduce from Python: over mpi4py on the best MPI", mean_speedup(cells("python")))
    yield from worst_cell(cells("python"))
    yield Figure("all_reduce on allocated buffers, from 16 KiB: over the best MPI", mean_speedup(cells("shared")))
    yield Figure("all_reduce with 8 ranks on 2 cores: over Open MPI", mean_speedup(cells("crowded")))
    for title, ops in (("collectives", OPS), ("messages", MESSAGE_OPS)):
        members = [cell for cell in cells("mpi") if cell["op"] in ops]
        yield Figure(f"an MPI program's {title}: over the best MPI", mean_speedup(members))
    for cell in cells("lammps"):
        yield Figure(f"LAMMPS with {cell['ranks']} ranks on 2 cores: over MPICH", speedup(cell))
    for cell in cells("launch"):
        yield Figure(f"start, barrier and exit of {cell['ranks']} ranks: over the best MPI", speedup(cell))
    small = [cell for cell in cells("torch") if cell["bytes"] <= 256 << 10]
    large = [cell for cell in cells("torch") if cell["bytes"] >= 4 << 20]
    yield Figure("through torch, up to 256 KiB: over Gloo", mean_speedup(small, ["Gloo"]))
    yield Figure("through torch, from 4 MiB: over Gloo", mean_speedup(large, ["Gloo"]))
    for way, (ours, theirs) in DEEPSPEED_PAIRS.items():
        for dtype in ("float32", "bfloat16"):
            members = [cell for cell in cells("deepspeed") if cell["op"] == dtype]
            yield Figure(f"{dtype} all_reduce, {way}: over {theirs}", mean_ratio(members, theirs, ours))

    yield Figure("all_reduce: time relative to the floor", mean_ratio(cells("floor"), COLLIGO, "floor"))
    halves = mean_ratio(cells("bfloat16"), "bfloat16", "float32")
    yield Figure("bfloat16 all_reduce, from 256 KiB: time relative to float32", halves)
    if scaling := cells("scaling"):
        first, last = scaling[0], scaling[-1]
        sizes = f"{size_text(last['bytes'])} relative to {size_text(first['bytes'])}"
        growth = last["us"][COLLIGO] / last["bytes"] / (first["us"][COLLIGO] / first["bytes"])
        yield Figure(f"time per byte: {sizes}", growth)
        yield Figure(f"the library's memory: {sizes}", last["bytes_per_rank"] / first["bytes_per_rank"])
    for part, title in MODELS.items():
        seconds = {row["backend"]: row["communicating_s"] for row in parts.get(part, {}).get("results", [])}
        for name, suffix in ((COLLIGO, ""), (SHARED_BUCKETS, " with shared buckets")):
            if name in seconds:
                case = f"DistilGPT-2, {title}{suffix}: communication relative to Gloo's"
                yield Figure(case, seconds[name] / seconds["Gloo"])
