"""The parts of the comparison that need no MPI."""

import json
import runpy
import subprocess
import sys

import pytest


def test_each_cell_is_held_against_its_own_fastest_peer(root):
    report = runpy.run_path(str(root / "bench" / "report.py"))
    cells = [
        {"op": "all_reduce", "bytes": 32, "us": {"Colligo": 1.0, "A": 8.0, "B": 9.0}},
        {"op": "reduce_scatter", "bytes": 4 << 20, "us": {"Colligo": 4000.0, "A": 9000.0, "B": 2000.0}},
        {"op": "broadcast", "bytes": 1024, "us": {"Colligo": 2.0, "A": 3.0, "B": 5.0}},
    ]
    means = report["geometric_means"](cells)
    assert means == [
        {"ops": ["all_reduce", "reduce_scatter"], "cells": 2, "speedup": pytest.approx(2)},
        {"ops": ["broadcast"], "cells": 1, "speedup": pytest.approx(1.5)},
    ]
    text = "\n".join(report["race_tables"]({"ranks": 2, "cores": 2, "cells": cells, "means": means}))
    assert "| reduce_scatter | 4 MiB | 4,000 | 9,000 | 2,000 | B | 0.50x |" in text


def test_a_rank_needs_at_most_8_mib_at_any_message_size(root, tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, root / "bench" / "compare.py", "--parts", "memory", "--json", output]
    text = subprocess.check_output(command, text=True, timeout=300)
    results = json.loads(output.read_text())
    assert results["version"] == 1
    assert max(row["bytes"] for row in results["memory"]) >= 64 << 20
    assert all(0 < row["bytes_per_rank"] <= 8 << 20 for row in results["memory"])
    assert "| 2 | 64 MiB |" in text
