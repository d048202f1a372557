"""Carries the compiled torch adapter to a machine that has no compiler.

adapter.py pack FOLDER COMMIT    copies the adapter into the folder, and records what it was built for
adapter.py install FOLDER        copies it from there to where Colligo looks for it
"""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from colligo.torch import _build, _cache


def pack(folder: Path, commit: str) -> None:
    shutil.copy(str(_build.load().__file__), folder / "adapter.so")
    manifest = {
        "version": 1,
        "commit": commit,
        "python": sysconfig.get_python_version(),
        "torch": torch.__version__,
        "torch_git_version": torch.version.git_version,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def install(folder: Path) -> None:
    """Installs the adapter for any build of the same torch commit. Colligo's cache key also covers library sizes."""
    manifest = json.loads((folder / "manifest.json").read_text())
    if torch.version.git_version != manifest["torch_git_version"]:
        sys.exit(
            f"The adapter was packed for torch {manifest['torch']} (git {manifest['torch_git_version']}), but this is "
            f"{torch.__version__} (git {torch.version.git_version}). Install that torch, or pack for this one."
        )
    _cache.obtain(_build.cache_entry(), lambda product: shutil.copy(folder / "adapter.so", product))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["pack", folder, commit]:
            pack(Path(folder), commit)
        case ["install", folder]:
            install(Path(folder))
        case _:
            sys.exit(__doc__)
