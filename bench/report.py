"""Turns the results of compare.py into Markdown: a block for the machine, the summary and each part."""

import re
from collections.abc import Callable, Mapping, Sequence

from parts import COLLIGO, FAMILIES, MESSAGE_OPS
from race import Record
from summary import DEEPSPEED_PAIRS, MPI_TITLES, NO_EXCHANGE, figures, mean_ratio, mean_speedup, speedup
from text import size_text, table, time_text

Column = Callable[[Record], float | None]

PLOTS = {
    "libraries plot": "![Each library's time relative to Colligo's, by collective and size](plots/libraries.svg)",
    "models plot": "![Time spent communicating in a step, for each backend](plots/models.svg)",
}


def ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}x"


def times(cells: Sequence[Record], ratios: Mapping[str, Column]) -> str:
    names = list(cells[0]["us"]) if cells else []
    rows = [
        [
            cell["op"],
            size_text(cell["bytes"]),
            *(time_text(cell["us"][name]) for name in names),
            *(ratio_text(column(cell)) for column in ratios.values()),
        ]
        for cell in cells
    ]
    return table(["µs per call", "size", *names, *ratios], rows)


def best_turns(cell: Record) -> float | None:
    """The speedup if each library is judged by its fastest turn."""
    return speedup({"us": {name: min(samples, default=None) for name, samples in cell["samples_us"].items()}})


def means(part: Record, families: Sequence[Sequence[str]]) -> str:
    """The mean speedup of each family of ops over each peer."""
    cells = part["cells"]
    rivals = {"the best MPI": MPI_TITLES} | {name: [name] for name in cells[0]["us"] if name != COLLIGO}
    rows = [
        [", ".join(family), *(ratio_text(mean_speedup(members, over)) for over in rivals.values())]
        for family in families
        if (members := [cell for cell in cells if cell["op"] in family])
    ]
    return table(["mean speedup over", *rivals], rows)


def with_means(part: Record, families: Sequence[Sequence[str]]) -> str:
    return "\n\n".join([against_mpi(part), means(part, families)])


def mpi_program(part: Record) -> str:
    return means(part, [*FAMILIES, MESSAGE_OPS])


def speed(part: Record) -> str:
    return with_means(part, FAMILIES)


def messages(part: Record) -> str:
    return with_means(part, [*([op] for op in MESSAGE_OPS), MESSAGE_OPS])


def against_mpi(part: Record) -> str:
    return times(part["cells"], {"speedup": speedup, "in best turns": best_turns})


def relative(name: str, other: str) -> Callable[[Record], str]:
    return lambda part: times(part["cells"], {"relative time": lambda cell: cell["us"][name] / cell["us"][other]})


def torch(part: Record) -> str:
    return times(part["cells"], {"speedup": lambda cell: speedup(cell, ["Gloo"])})


def deepspeed(part: Record) -> str:
    def column(ours: str, theirs: str) -> Column:
        return lambda cell: mean_ratio([cell], theirs, ours)

    return times(part["cells"], {f"speedup {way}": column(*pair) for way, pair in DEEPSPEED_PAIRS.items()})


def jobs(part: Record) -> str:
    rows = [
        [f"{cell['ranks']} ranks", *(time_text(us / 1000) for us in cell["us"].values()), ratio_text(speedup(cell))]
        for cell in part["cells"]
    ]
    return table(["ms per job", *part["cells"][0]["us"], "speedup"], rows)


def memory_text(cell: Record) -> str:
    return f"{cell['bytes_per_rank'] / (1 << 20):.2f} MiB"


def scaling(part: Record) -> str:
    rows = [
        [size_text(cell["bytes"]), time_text(cell["us"][COLLIGO] / (cell["bytes"] >> 20)), memory_text(cell)]
        for cell in part["cells"]
    ]
    return table(["size", "all_reduce, µs per MiB", "library's memory per rank"], rows)


def memory(part: Record) -> str:
    rows = [[str(cell["ranks"]), size_text(cell["bytes"]), memory_text(cell)] for cell in part["cells"]]
    return table(["ranks", "message size", "library's memory per rank"], rows)


def wait(part: Record) -> str:
    return f"A rank that waits {part['seconds']} s uses {part['core_share']:.3%} of a core."


def wire(part: Record) -> str:
    names = list(part["cells"][0]["us"])

    def share(cell: Record, name: str) -> str:
        if name not in cell["us"]:
            return "-"
        return "failed" if cell["us"][name] is None else f"{cell['least_us'] / cell['us'][name]:.2f}"

    rows = [
        [cell["network"], size_text(cell["bytes"]), cell["op"], *(share(cell, name) for name in names)]
        for cell in part["cells"]
    ]
    return table(["share of the line rate", "size", "call", *names], rows)


def model(part: Record) -> str:
    alone = next(result["step_s"] for result in part["results"] if result["backend"] == NO_EXCHANGE)

    def row(result: Record) -> list[str]:
        step, communicating = result["step_s"], result["communicating_s"]
        spread = " to ".join(time_text(pick(result["steps_s"]) * 1000) for pick in (min, max))
        return [
            result["backend"],
            f"{time_text(step * 1000)} ({spread})",
            time_text(part["tokens_per_step"] / step),
            f"{(step - alone) * 1000:+,.0f}",
            *(
                ["-", "-"]
                if communicating is None
                else [time_text(communicating * 1000), f"{communicating / step:.1%}"]
            ),
            time_text(result["other_threads_s"] * 1000),
        ]

    header = ["backend", "ms per step", "tokens/s", "ms added", "ms communicating", "share", "other threads' ms"]
    return table(header, map(row, part["results"]))


TABLES: dict[str, Callable[[Record], str]] = {
    "speed": speed,
    "shared": against_mpi,
    "floor": relative(COLLIGO, "floor"),
    "bfloat16": relative("bfloat16", "float32"),
    "crowded": against_mpi,
    "messages": messages,
    "async": against_mpi,
    "halo": against_mpi,
    "mpi": mpi_program,
    "lammps": jobs,
    "launch": jobs,
    "python": against_mpi,
    "scaling": scaling,
    "memory": memory,
    "wait": wait,
    "torch": torch,
    "wire": wire,
    "deepspeed": deepspeed,
    "ddp": model,
    "fsdp2": model,
    "decode": model,
}


def summary(parts: Record) -> str:
    return table(["case", "ratio"], [[case, ratio_text(ratio)] for case, ratio in figures(parts) if ratio is not None])


def blocks(results: Record) -> dict[str, str]:
    machine, parts = results["machine"], results["parts"]
    versions = ", ".join(f"{library} {version}" for library, version in results["libraries"].items())
    return {
        "machine": f"{machine['processor']}, {machine['cores']} cores, Linux {machine['kernel']}.\n{versions}.",
        **{name: write(parts[name]) for name, write in TABLES.items() if name in parts},
        "summary": summary(parts),
    }


def filled(page: str, named_blocks: Mapping[str, str]) -> str:
    """Puts each block between the page's `<!-- bench NAME -->` and the next `<!-- end -->`."""
    for name, block in named_blocks.items():
        place = re.search(rf"<!-- bench {name} -->(.*?)<!-- end -->", page, re.DOTALL)
        if place is None:
            raise SystemExit(f"the page has no place for the block {name!r}")
        page = f"{page[: place.start(1)]}\n\n{block}\n\n{page[place.end(1) :]}"
    return page
