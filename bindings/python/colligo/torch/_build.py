"""Loads the adapter for the installed torch, which has no stable ABI. If the wheel has none for it, compiles one."""

import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from colligo import _paths
from colligo.torch import _cache

_MODULE = "colligo_torch_adapter"
_FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread"]
_TORCH_LIBRARIES = ["torch_cpu", "c10"]


@functools.cache
def load() -> ModuleType:
    """The adapter, compiled now if need be. Raises RuntimeError if it cannot be."""
    if problem := unsuitable():
        raise RuntimeError(problem)
    return load_prebuilt() or load_compiled(_cache.obtain(cache_entry(), _compile))


def load_prebuilt() -> ModuleType | None:
    """The wheel's adapter for this torch, if it has one.

    It must be for the very commit, because even a patch release may change torch's classes. Someone's own build of that
    commit, with another C++ library or pybind11, refuses to load it.
    """
    release = f"{torch.__version__.partition('+')[0]}-{torch.version.git_version[:12]}"
    try:
        return _import(_paths.PREBUILT_ADAPTER_DIR / release / f"{_MODULE}.so")
    except ImportError:
        return None


def load_compiled(path: Path) -> ModuleType:
    try:
        return _import(path)
    except ImportError as error:
        raise RuntimeError(f"cannot load the adapter: {error}; remove {path.parent} to compile it again") from error


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def unsuitable() -> str | None:
    """Why no adapter can serve this torch, if none can."""
    if torch.__version__ < "2.10.0.dev0":
        return f"colligo needs torch 2.10 or newer, but this is {torch.__version__}"
    return None if torch.distributed.is_available() else "colligo needs a build of torch that has torch.distributed"


def cache_entry() -> Path:
    """Where in a cache the adapter for this torch, this Python and this Colligo is kept."""
    # Hash the libraries' sizes, which tell apart builds of torch with one version number without reading the files.
    libraries = sorted((Path(torch.__file__).parent / "lib").glob("lib*.so"))
    digest = hashlib.sha256(
        repr(
            (
                torch.version.git_version,
                [(library.name, library.stat().st_size) for library in libraries if library.exists()],
                sysconfig.get_config_var("EXT_SUFFIX"),
                sorted(library.name for library in _paths.LIBRARY_DIR.glob("libcolligo.so*")),
                _FLAGS,
            )
        ).encode()
    )
    for source in sorted([*_paths.ADAPTER_SOURCE_DIR.glob("*.?pp"), *_paths.INCLUDE_DIR.glob("colligo/*.hpp")]):
        digest.update(source.read_bytes())
    return Path(f"torch-{torch.__version__}-{digest.hexdigest()[:16]}", f"{_MODULE}.so")


def _compile(product: Path) -> None:
    from torch.utils import cpp_extension  # Slow to import.

    print(
        f"colligo: compiling the adapter for torch {torch.__version__}. This happens once and takes about a minute.",
        file=sys.stderr,
        flush=True,
    )
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise RuntimeError(f"compiling the adapter needs Python.h in {python_headers}; install python3-dev")
    compiled = product.with_suffix(".o")
    # Compiling apart from linking lets ccache do its work.
    _run(
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{_paths.INCLUDE_DIR}",
        *(f"-isystem{folder}" for folder in [*cpp_extension.include_paths(), python_headers]),
        *("-c", _paths.ADAPTER_SOURCE_DIR / "python.cpp", "-o", compiled),
    )
    # Set no rpath. The libraries are loaded before the adapter is, and it must use those same copies.
    _run(
        *("-shared", "-pthread", compiled, "-o", product),
        *(f"-L{folder}" for folder in [_paths.LIBRARY_DIR, *cpp_extension.library_paths()]),
        *(f"-l{library}" for library in ["colligo", *_TORCH_LIBRARIES, "dl"]),
    )


def _run(*arguments: str | Path) -> None:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *map(str, arguments)]
    advice = "It needs g++ 12 or newer, or another C++20 compiler, which CXX can name"
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(f"cannot compile the adapter: {error}. {advice}.") from error
    if result.returncode != 0:
        raise RuntimeError(f"cannot compile the adapter. {advice}.\n{shlex.join(command)}\n{result.stderr[:4000]}")
