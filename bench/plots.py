"""Draws the results of compare.py as SVG. With no background and middle tones, they suit light and dark pages."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from parts import COLLIGO
from race import Record
from summary import MODELS, SHARED_BUCKETS, speedup
from text import size_text, time_text

INK = "#7d8590"
COLORS = ["#2f81f7", "#d9730d", "#2da44e", "#a371f7", "#e5534b", "#1b9aaa"]
MARKERS = "os^Dvx"
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "grid.color": INK,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.fonttype": "none",  # Text stays text, which keeps the files small.
    "svg.hashsalt": "colligo",  # The same results give the same file.
}


def by_op(cells: list[Record]) -> dict[str, list[Record]]:
    return {op: [cell for cell in cells if cell["op"] == op] for op in dict.fromkeys(cell["op"] for cell in cells)}


def headline(parts: Record) -> Figure:
    lines = by_op(parts["speed"]["cells"])
    sizes = [cell["bytes"] for cell in next(iter(lines.values()))]
    lines["all_reduce, allocated buffers"] = [
        cell for cell in parts.get("shared", {}).get("cells", []) if cell["bytes"] in sizes
    ]
    figure = Figure(figsize=(8.4, 3.8))
    axes = figure.subplots()
    highest, lowest = 1.0, 1.0
    for (label, cells), color, marker in zip(lines.items(), COLORS, MARKERS, strict=False):
        if points := {sizes.index(cell["bytes"]): ratio for cell in cells if (ratio := speedup(cell))}:
            axes.plot(list(points), list(points.values()), label=label, color=color, marker=marker, linewidth=2)
            highest, lowest = max(highest, *points.values()), min(lowest, *points.values())
    axes.axhline(1, color=INK, linestyle="--", label="the best MPI")
    axes.set_yscale("log")
    ticks = [tick for tick in (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16) if lowest / 1.3 < tick < highest * 1.3]
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xticks(range(len(sizes)), map(size_text, sizes))
    axes.grid(axis="y")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle("Colligo's speedup over the fastest of Open MPI, MPICH and Intel MPI at each size")
    return figure


def libraries(parts: Record) -> Figure:
    ops = by_op(parts["speed"]["cells"])
    figure = Figure(figsize=(10, 6))
    *panels, corner = figure.subplots(2, 3, sharey=True).flat
    for axes, (op, cells) in zip(panels, ops.items(), strict=False):
        for name, color, marker in zip(cells[0]["us"], COLORS, MARKERS, strict=False):
            ratios = [speedup(cell, [name]) for cell in cells]
            axes.plot(ratios, label=name, color=color, marker=marker, linewidth=2.5 if name == COLLIGO else 1.2)
        axes.set(title=op, yscale="log")
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set_xticks(range(len(cells)), [size_text(cell["bytes"]) for cell in cells], rotation=45)
        axes.grid(axis="y")
    corner.axis("off")
    corner.legend(*panels[0].get_legend_handles_labels(), loc="center")
    figure.suptitle("Time per call, relative to Colligo's (lower is faster)")
    return figure


def models(parts: Record) -> Figure:
    measured = {title: parts[name]["results"] for name, title in MODELS.items() if name in parts}
    colors = {COLLIGO: COLORS[0], SHARED_BUCKETS: COLORS[5], "Gloo": COLORS[1]}
    figure = Figure(figsize=(8.4, 0.5 + 1.4 * len(measured)))
    for axes, (title, rows) in zip(figure.subplots(len(measured), squeeze=False).flat, measured.items(), strict=True):
        times = {row["backend"]: row["communicating_s"] * 1000 for row in rows if row["backend"] in colors}
        bars = axes.barh(list(times), list(times.values()), color=[colors[name] for name in times])
        axes.bar_label(bars, [f"{time_text(ms)} ms" for ms in times.values()], padding=4)
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
        axes.margins(x=0.2)
    figure.suptitle("DistilGPT-2 on two ranks: time spent communicating in a step")
    return figure


def draw(parts: Record, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with matplotlib.rc_context(STYLE):
        for plot, sources in ((headline, ["speed"]), (libraries, ["speed"]), (models, list(MODELS))):
            if any(source in parts for source in sources):
                metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
                plot(parts).savefig(folder / f"{plot.__name__}.svg", transparent=True, metadata=metadata)
