"""What each part runs on each kind of device.

Paths are relative to the pack: the folder that `./dev pack` builds, which has the layout of a checkout.
"""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path

import speed_targets
from machine import Machine
from processes import Case

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", ""]  # The empty -m admits long tests.


@dataclasses.dataclass(frozen=True)
class Suite:
    """A command that lists tests, and how to make a case of each from its output."""

    listing: Case
    parse: Callable[[str], list[Case]]


@dataclasses.dataclass
class Plan:
    cases: list[Case] = dataclasses.field(default_factory=list)
    suites: list[Suite] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # What is left out, and why.


@dataclasses.dataclass(frozen=True)
class Pack:
    folder: Path
    machine: Machine
    has_adapter: bool

    def variables(self) -> dict[str, str]:
        """The environment of a program that does not import torch, and should still use torch's NCCL."""
        vendors = [] if self.machine.simulated else self.machine.vendor_folders
        folders = [str(self.folder / "build/lib"), *vendors, os.environ.get("LD_LIBRARY_PATH", "")]
        return {"TEST_DEVICE": self.machine.kind, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}

    def missing_plugin(self) -> str | None:
        if self.machine.kind == "xpu" and not (self.folder / "build/lib/colligo/xpu.so").exists():
            return "not packed: the xpu plugin is only built where CMake finds SYCL"
        return None

    def torch_obstacle(self) -> str | None:
        if self.machine.kind == "xpu":
            return "does not apply: it is written for torch.cuda"
        return None if self.has_adapter else "not run: the torch adapter was not installed"


def gtest_suite(program: str, variables: dict[str, str]) -> Suite:
    def parse(listing: str) -> list[Case]:
        cases, suite = [], ""
        for line in listing.splitlines():
            word = line.partition("#")[0].strip()
            if not line.startswith("  "):
                suite = word
            elif suite.endswith("."):
                command = [program, f"--gtest_filter={suite}{word}"]
                cases.append(Case(suite + word, command, variables, r"^\[  SKIPPED \]"))
        return cases

    return Suite(Case(f"list {program}", [program, "--gtest_list_tests"], variables), parse)


def pytest_suite(file: str, variables: dict[str, str]) -> Suite:
    def parse(listing: str) -> list[Case]:
        names = [line for line in listing.splitlines() if line.startswith(f"{file}::")]
        return [Case(name, [*PYTEST, name], variables, r"^1 skipped\b") for name in names]

    return Suite(Case(f"list {file}", [*PYTEST, "--collect-only", file], variables), parse)


def device_bench(pack: Pack, *arguments: str) -> Case:
    return Case(" ".join(["device_bench", *arguments]), ["build/tests/device_bench", *arguments], pack.variables())


def torch_bench(comparison: speed_targets.Comparison) -> Case:
    name = f"torch_bench.py -n {comparison.ranks} {comparison.route} {comparison.peer}"
    return Case(name, [sys.executable, "bench/torch_bench.py", *comparison.arguments], comparison=comparison)


def bench(pack: Pack) -> Plan:
    if obstacle := pack.missing_plugin():
        return Plan(notes=[obstacle])
    machine = pack.machine
    if machine.simulated:
        native = [device_bench(pack, ranks, "65536") for ranks in ("1", "2")]
        comparisons = [dataclasses.replace(speed_targets.staged(2), device="cpu", sizes=(speed_targets.MIB,))]
    else:
        counts = sorted({1, 2, max(1, len(machine.gpus))})
        native = [device_bench(pack, str(ranks)) for ranks in counts]
        # Include a single rank. Ranks that share a GPU are time-sliced, which hides the cost of a call.
        comparisons = [speed_targets.staged(2), *(speed_targets.vendor(ranks, machine.kind) for ranks in counts)]
    if obstacle := pack.torch_obstacle():
        return Plan(native, notes=[f"torch_bench.py {obstacle}"])
    return Plan([*map(torch_bench, comparisons), *native])


def arrays(pack: Pack) -> Plan:
    if pack.machine.simulated:
        return Plan(suites=[pytest_suite("tests/device/simulated_arrays_suite.py", {})])
    if pack.machine.kind != "cuda":
        return Plan(notes=["does not apply: it needs an NVIDIA GPU"])
    if not pack.machine.has_cupy:
        return Plan(notes=["does not apply: CuPy is not installed"])
    return Plan(suites=[pytest_suite("tests/device/cuda_suite.py", pack.variables())])


def core(pack: Pack) -> Plan:
    if obstacle := pack.missing_plugin():
        return Plan(notes=[obstacle])
    return Plan(suites=[gtest_suite("build/tests/device_test", pack.variables())])


def torch(pack: Pack) -> Plan:
    if not pack.machine.simulated and pack.machine.kind != "cuda":
        return Plan(notes=["does not apply: it needs an NVIDIA GPU"])
    if obstacle := pack.torch_obstacle():
        return Plan(notes=[obstacle])
    files = sorted(str(file.relative_to(pack.folder)) for file in pack.folder.glob("tests/torch/test_cuda*.py"))
    if not pack.machine.simulated:
        return Plan(suites=[pytest_suite(file, pack.variables()) for file in files])
    no_compiler = {"PATH": os.devnull, "CXX": ""}
    return Plan(
        [
            Case("the adapter works without a compiler", [sys.executable, "tests/offline/cpu_ranks.py"], no_compiler),
            Case("the GPU tests find their modules", [*PYTEST, "--collect-only", *files]),
        ]
    )


@dataclasses.dataclass(frozen=True)
class Part:
    plan: Callable[[Pack], Plan]
    description: str
    weight: int  # Its share of the time that is left when it starts.
    case_seconds: int
    measures: bool = False  # Its cases run one at a time, and their output goes in the report.


# They run in this order.
PARTS = {
    "bench": Part(bench, "device_bench and torch_bench.py", 5, 60, measures=True),
    "arrays": Part(arrays, "CuPy and torch arrays through the Python package", 2, 60),
    "core": Part(core, "device_test, the C++ suite, by both routes", 4, 45),
    "torch": Part(torch, "tests/torch/test_cuda*.py", 4, 90),
}
