"""Writes what torch knows of this machine to the JSON file that the argument names.

It is a process of its own, since a broken driver can hang or crash whoever asks it.
"""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch


def device_kind() -> str:
    if torch.cuda.is_available():
        return "hip" if torch.version.hip else "cuda"
    return "xpu" if torch.xpu.is_available() else ""


def vendor_folders() -> list[str]:
    """The folders from which torch has loaded NCCL and its like."""
    maps = Path("/proc/self/maps").read_text()
    return sorted(set(re.findall(r" (/.*)/lib(?:nccl|rccl|amdhip64|sycl|ccl)\.so", maps)))


def versions() -> dict[str, str | None]:
    found = {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "HIP": torch.version.hip,
        "SYCL": torch.version.xpu,
    }
    if torch.distributed.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    return found


def driver_version(kind: str) -> str:
    if kind == "xpu":
        return str(torch.xpu.get_device_properties(0).driver_version)
    if kind == "hip":
        file = Path("/sys/module/amdgpu/version")  # The driver that comes with the kernel has no version of its own.
        return file.read_text().strip() if file.exists() else ""
    if kind == "cuda" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    return ""


def main() -> None:
    kind = device_kind()
    devices = torch.xpu if kind == "xpu" else torch.cuda
    facts = {
        "kind": kind,
        "gpus": [devices.get_device_name(index) for index in range(devices.device_count())] if kind else [],
        "driver": driver_version(kind),
        "versions": {name: version for name, version in versions().items() if version},
        "vendor_folders": vendor_folders(),
        "has_cupy": importlib.util.find_spec("cupy") is not None,
    }
    Path(sys.argv[1]).write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
