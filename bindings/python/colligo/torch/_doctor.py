"""What `colligo doctor` says of the adapter. It compiles nothing."""

import importlib.util
import os
import shlex
import shutil
import sysconfig
from pathlib import Path


def examine() -> tuple[str, str]:
    """What was found, and the remedy if something is wrong."""
    if importlib.util.find_spec("torch") is None:
        return "not installed, and only the backend for torch.distributed needs it", ""
    try:
        import torch

        from colligo.torch import _build, _cache
    except Exception as error:  # A broken install can raise anything.
        return f"cannot be imported: {error}", "install torch again, or correct what the error names"

    if problem := _build.unsuitable():
        return problem, "pip install --upgrade torch"
    if _build.load_prebuilt():
        return f"{torch.__version__}, and its adapter came with the package", ""
    paths = [folder / _build.cache_entry() for folder in _cache.folders() if _cache.is_trusted(folder)]
    path = next((path for path in paths if os.path.exists(path) or _can_create(path)), None)
    if path and os.path.exists(path):
        try:
            _build.load_compiled(path)
        except RuntimeError as error:
            return str(error), "then run `colligo build-torch`"
        return f"{torch.__version__}, and its adapter loads from {path.parent}", ""

    missing = f"{torch.__version__}, whose adapter is not compiled yet"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or shutil.which(compiler[0]) is None:
        return f"{missing}, and there is no compiler {shlex.join(compiler)}", "install g++ 12 or newer, or set CXX"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"{missing}, and there is no Python.h", "install python3-dev"
    if path is None:
        folders = " or ".join(map(str, _cache.folders()))
        return f"{missing}, and cannot be kept in {folders}", "set XDG_CACHE_HOME to a folder that you can write"
    return f"{missing}: the first job will take a minute for that, unless you run `colligo build-torch`", ""


def _can_create(path: Path) -> bool:
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    return nearest.is_dir() and os.access(nearest, os.W_OK)
