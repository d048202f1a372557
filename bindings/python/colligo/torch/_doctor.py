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

        from colligo.torch import _build
    except Exception as error:  # A broken install can raise anything.
        return f"cannot be imported: {error}", "install torch again, or correct what the error names"

    if problem := _build.unsuitable():
        return problem, "pip install --upgrade torch"
    path = _build.cached_path()
    if os.path.exists(path):
        try:
            _build.load()
        except RuntimeError as error:
            return str(error), "then run `colligo build-torch`"
        return f"{torch.__version__}, and its adapter loads from {path.parent}", ""

    missing = f"{torch.__version__}, whose adapter is not compiled yet"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or shutil.which(compiler[0]) is None:
        return f"{missing}, and there is no compiler {shlex.join(compiler)}", "install g++ 12 or newer, or set CXX"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"{missing}, and there is no Python.h", "install python3-dev"
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{missing}, and {nearest} cannot keep it", "set XDG_CACHE_HOME to a folder that you can write"
    return f"{missing}: the first job will take a minute for that, unless you run `colligo build-torch`", ""
