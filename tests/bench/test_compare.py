"""The parts of the comparison that need no peer, no model and no matplotlib."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import pytest

Importer = Callable[[str], ModuleType]
Compare = Callable[..., subprocess.CompletedProcess[str]]


@pytest.fixture
def module(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "bench")
    return importlib.import_module


@pytest.fixture
def compare(root, tmp_path):
    def run(*flags):
        command = [sys.executable, root / "bench" / "compare.py", "--json", tmp_path / "results.json", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run


def cell(op, size, times):
    return {"op": op, "bytes": size, "us": times, "samples_us": {name: [us] * bool(us) for name, us in times.items()}}


def test_each_cell_is_held_against_its_own_fastest_mpi(module):
    cells = [
        cell("all_reduce", 32, {"Colligo": 1.0, "Open MPI": 8.0, "MPICH": 9.0, "UCC": 0.5}),
        cell("reduce_scatter", 4 << 20, {"Colligo": 4000.0, "Open MPI": 9000.0, "MPICH": 2000.0, "UCC": None}),
        cell("broadcast", 1024, {"Colligo": 2.0, "Open MPI": 2.4, "MPICH": 5.0, "UCC": 1.0}),
    ]
    parts = {"speed": {"cells": cells}}
    assert module("report").summary(parts).splitlines()[2:] == [
        "| all_reduce, reduce_scatter: speedup over the best MPI | 2.00x |",
        "| all_gather, all_to_all, broadcast: speedup over the best MPI | 1.20x |",
        "| the worst of those 3 cells (reduce_scatter, 4 MiB) | 0.50x |",
    ]
    assert "| reduce_scatter | 4 MiB | 4,000 | 9,000 | 2,000 | failed | 0.50x |" in module("report").speed(
        parts["speed"]
    )


def test_messages_are_summed_up_by_their_mean_and_their_worst_cell(module: Importer) -> None:
    messages = [
        cell("ping_pong", 32, {"Colligo": 1.0, "Open MPI": 4.0, "MPICH": 9.0}),
        cell("exchange", 1024, {"Colligo": 4.0, "Open MPI": 3.0, "MPICH": 2.0}),
        cell("stream", 32, {"Colligo": 1.0, "Open MPI": None, "MPICH": 4.0}),
    ]
    parts = {
        "messages": {"cells": messages},
        "async": {"cells": [cell("all_reduce_async", 32, {"Colligo": 2.0, "Intel MPI": 1.0})]},
        "halo": {"cells": [cell("halo", 32, {"Colligo": 1.0, "Open MPI": 3.0})]},
    }
    assert module("report").summary(parts).splitlines()[2:] == [
        "| ping_pong, exchange, stream: speedup over the best MPI | 2.00x |",
        "| the worst of those 3 cells (exchange, 1 KiB) | 0.50x |",
        "| asynchronous all_reduce, awaited at once: over the best MPI | 0.50x |",
        "| halo exchange with 8 ranks on 2 cores: over Open MPI | 3.00x |",
    ]
    table = module("report").messages(parts["messages"])
    assert "| exchange | 0.50x | 0.75x | 0.50x |" in table
    assert "| ping_pong, exchange, stream | 2.00x |" in table


def test_each_part_has_its_own_sizes_unless_some_are_chosen(
    module: Importer, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    parts = module("parts")
    monkeypatch.setattr(parts, "race", lambda contenders, sizes, rounds: sizes)

    def sizes(part: str, chosen: Sequence[int] = ()) -> list[int]:
        return parts.PARTS[part](parts.Setup(tmp_path, sizes=chosen, peers=()))["cells"]

    assert sizes("messages") == sizes("halo") == [32, 1 << 10, 16 << 10, 256 << 10, 4 << 20]
    assert sizes("speed") == [*sizes("messages"), 64 << 20]
    assert sizes("async") == [32, 1 << 10]
    assert sizes("messages", [64 << 20]) == [64 << 20]


def test_the_message_parts_run(compare: Compare, tmp_path: Path) -> None:
    # UCC takes no part in them, so choosing it leaves Colligo alone and installs nothing.
    done = compare("--parts", "messages,async,halo", "--peers", "ucc", "--sizes", "32", "--rounds", "1", "--no-plots")
    assert done.returncode == 0, done.stderr
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert {name: [row["op"] for row in part["cells"]] for name, part in parts.items()} == {
        "messages": ["ping_pong", "exchange", "stream"],
        "async": ["all_reduce_async"],
        "halo": ["halo"],
    }
    assert "| ping_pong | 32 B |" in done.stdout


def test_the_python_part_runs(compare: Compare) -> None:
    done = compare("--parts", "python", "--peers", "ucc", "--sizes", "32", "--rounds", "1", "--no-plots")
    assert done.returncode == 0, done.stderr
    assert "| ping_pong | 32 B |" in done.stdout and "| all_reduce | 32 B |" in done.stdout


def test_each_of_deepspeeds_calls_is_held_against_its_like(module: Importer) -> None:
    times = {"Colligo": 10.0, "Colligo's own API": 4.0, "DeepSpeed": 15.0, "DeepSpeed's operator": 3.0}
    part = {"cells": [cell("bfloat16", 32, times)]}
    assert module("report").deepspeed(part).endswith("| 1.50x | 0.75x |")
    assert module("report").summary({"deepspeed": part}).splitlines()[2:] == [
        "| bfloat16 all_reduce, through torch.distributed: over DeepSpeed | 1.50x |",
        "| bfloat16 all_reduce, called directly: over DeepSpeed's operator | 0.75x |",
    ]


def test_a_stored_report_of_version_1_is_read(module: Importer, root: Path) -> None:
    race = module("race")
    stored = race.run_for_json(["cat", root / "tests" / "bench" / "colligo_bench_v1.json"], os.sched_getaffinity(0))
    assert stored["version"] == 1
    sized = [row for row in stored["results"] if row["op"] != "barrier"]
    cells = race.race({"Colligo": lambda sizes: sized}, [32, 1024], rounds=1)
    assert [(each["op"], each["bytes"], each["us"]["Colligo"]) for each in cells] == [
        ("all_reduce", 32, 0.2614),
        ("all_reduce", 1024, 0.3809),
        ("broadcast", 32, 0.2453),
        ("broadcast", 1024, 0.3877),
    ]


def test_the_summary_has_the_geometric_mean_of_each_part_that_ran(module):
    parts = {
        "floor": {"cells": [cell("all_reduce", 32, {"Colligo": us, "floor": 2.0}) for us in (2.0, 8.0)]},
        "bfloat16": {"cells": [cell("all_reduce", 1 << 20, {"bfloat16": 11.0, "float32": 10.0})]},
    }
    measured = [each.ratio for each in module("summary").figures(parts) if each.ratio]
    assert measured == pytest.approx([2, 1.1])


def test_contenders_take_turns_and_are_judged_by_their_best_variants_median(module):
    order = []

    def contender(name, **variants):
        times = {variant: iter(each) for variant, each in variants.items()}

        def run(sizes):
            order.append(name)
            return [{"op": "op", "bytes": sizes[0], "variant": key, "us": next(each)} for key, each in times.items()]

        return run

    contenders = {"a": contender("a", lucky=[1, 9, 8], steady=[6, 4, 5]), "b": contender("b", only=[2, None, 2])}
    (result,) = module("race").race(contenders, [32], rounds=1)
    assert order == ["a", "b"] * 3
    assert result["us"] == {"a": 5, "b": None}


def test_the_manual_has_a_place_for_every_block(module, root):
    report = module("report")
    assert report.TABLES.keys() == module("parts").PARTS.keys()
    page = (root / "docs" / "performance.md").read_text()
    names = ["machine", "summary", *report.TABLES, *report.PLOTS]
    once = report.filled(page, {name: f"(old {name})" for name in names})
    twice = report.filled(once, {name: f"(new {name})" for name in names})
    assert all(twice.count(f"(new {name})") == 1 for name in names)
    assert twice == once.replace("(old ", "(new ")


def test_parts_are_merged_and_an_incomplete_run_is_not_published(compare, root, tmp_path):
    page = (root / "docs" / "performance.md").read_text()
    assert compare("--parts", "bfloat16", "--sizes", "256K", "--rounds", "1", "--no-plots").returncode == 0
    done = compare("--parts", "memory", "--publish")
    assert done.returncode != 0
    lacking = done.stderr.partition("not published")[2]
    assert "bfloat16" in lacking and "speed" in lacking and "memory" not in lacking
    assert json.loads((tmp_path / "results.json").read_text())["parts"].keys() == {"bfloat16", "memory"}
    assert (root / "docs" / "performance.md").read_text() == page


def test_a_rank_needs_at_most_8_mib_at_any_message_size(compare, tmp_path):
    done = compare("--parts", "memory", "--no-plots")
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["version"] == 2
    cells = results["parts"]["memory"]["cells"]
    assert max(row["bytes"] for row in cells) >= 64 << 20
    assert all(0 < row["bytes_per_rank"] <= 8 << 20 for row in cells)
    assert "| 2 | 64 MiB |" in done.stdout


def test_a_share_of_the_line_rate_is_the_least_time_over_the_time_taken(module: Importer) -> None:
    cluster = module("wire").Cluster(hosts=4, mbit_per_second=80, size=0, ranks_on_each=2)
    # A link carries 10 bytes in a microsecond. Three quarters of each of two ranks' 1,000 bytes must leave their host.
    least = cluster.least_microseconds("all_to_all", 1000)
    row = {"network": cluster.title, "op": "all_to_all", "bytes": 1000, "least_us": least}
    cells = [row | {"us": {"Colligo": 200, "Open MPI": None}}, row | {"us": {"Colligo": 300}}]
    assert module("report").wire({"cells": cells}).splitlines()[2:] == [
        "| 4 hosts of 2 ranks, 80 Mbit/s | 1000 B | all_to_all | 0.75 | failed |",
        "| 4 hosts of 2 ranks, 80 Mbit/s | 1000 B | all_to_all | 0.50 | - |",
    ]
