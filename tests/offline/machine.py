"""What is known of the machine, for choosing the tests and for the report."""

import collections
import dataclasses
import os
import platform
import re
from pathlib import Path


@dataclasses.dataclass
class Machine:
    """The fields are those that probe.py writes."""

    kind: str = ""  # A value of TEST_DEVICE, or empty without a GPU.
    gpus: list[str] = dataclasses.field(default_factory=list)
    driver: str = ""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    vendor_folders: list[str] = dataclasses.field(default_factory=list)
    has_cupy: bool = False

    @property
    def simulated(self) -> bool:
        return self.kind.startswith("simulated")

    def describe(self) -> dict[str, str]:
        gpus = ", ".join(f"{count} x {name}" for name, count in collections.Counter(self.gpus).items())
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())  # Arm has none.
        return {
            "TEST_DEVICE": self.kind or "none",
            "GPUs": gpus or "none",
            "driver": self.driver or "unknown",
            "CPU": f"{model[1] if model else platform.machine()}, {cores()} cores",
            "system": platform.platform(),
            "Python": platform.python_version(),
            **self.versions,
            "CuPy": "installed" if self.has_cupy else "not installed",
        }


def cores() -> int:
    return len(os.sched_getaffinity(0))
