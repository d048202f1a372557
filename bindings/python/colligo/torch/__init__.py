"""The `torch.distributed` backend "colligo". Torch finds it through entry points, so scripts need not import this."""

# Importing torch imports this package, so only the modules that are loaded on demand import torch at their top.

import argparse
import sys


def build_main() -> int:
    """`colligo build-torch`: compiles the adapter unless it is cached, and prints its path."""
    argparse.ArgumentParser(
        prog="colligo build-torch",
        description="Compile the PyTorch adapter for the installed torch now, instead of on first use.",
        epilog="CXX chooses the compiler, and XDG_CACHE_HOME the cache.",
    ).parse_args()
    try:
        from colligo.torch import _build

        print(_build.load().__file__)
    except (ImportError, RuntimeError) as error:
        print(f"colligo build-torch: {error}", file=sys.stderr)
        return 1
    return 0
