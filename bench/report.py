"""Turns the results of compare.py into Markdown."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

Record = dict[str, Any]

COLLIGO = "Colligo"
FAMILIES = (("all_reduce", "reduce_scatter"), ("all_gather", "all_to_all", "broadcast"))


def speedup(cell: Record) -> float:
    """The fastest peer's time over Colligo's."""
    times: dict[str, float] = cell["us"]
    return min(us for library, us in times.items() if library != COLLIGO) / times[COLLIGO]


def geometric_means(cells: Sequence[Record]) -> list[Record]:
    means = []
    for family in FAMILIES:
        members = [cell for cell in cells if cell["op"] in family]
        if members:
            ops = list(dict.fromkeys(cell["op"] for cell in members))
            means.append({"ops": ops, "cells": len(members), "speedup": geometric_mean(map(speedup, members))})
    return means


def size_text(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size > 0 and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def time_text(us: float) -> str:
    return f"{us:,.{2 if us < 10 else 1 if us < 100 else 0}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def race_tables(race: Record) -> list[str]:
    cells = race["cells"]
    libraries = list(cells[0]["us"])

    def row(cell: Record) -> list[str]:
        times = cell["us"]
        best = min(libraries[1:], key=times.get)
        figures = [time_text(times[library]) for library in libraries]
        return [cell["op"], size_text(cell["bytes"]), *figures, best, f"{speedup(cell):.2f}x"]

    means = [[", ".join(mean["ops"]), str(mean["cells"]), f"{mean['speedup']:.2f}x"] for mean in race["means"]]
    return [
        f"### {race['ranks']} ranks on {race['cores']} cores",
        table(["µs per call", "size", *libraries, "best MPI", "speedup"], map(row, cells)),
        table(["geometric mean over", "cells", "speedup"], means),
    ]


def markdown(results: Record) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{library} {version}" for library, version in results["libraries"].items())
    blocks = [f"{machine['processor']}, {machine['cores']} cores, Linux {machine['kernel']}. {versions}."]
    for part in ("speed", "crowded"):
        if part in results:
            blocks += [*race_tables(results[part]), f"Each time is the median over {results['rounds']} round(s)."]
    if "wait" in results:
        wait = results["wait"]
        blocks += ["### Waiting", f"A rank that waits {wait['seconds']} s uses {wait['core_share']:.3%} of a core."]
    if "memory" in results:
        rows = [
            [str(row["ranks"]), size_text(row["bytes"]), f"{row['bytes_per_rank'] / (1 << 20):.2f} MiB"]
            for row in results["memory"]
        ]
        blocks += ["### Memory", table(["ranks", "message size", "library's memory per rank"], rows)]
    return "\n\n".join(blocks)
