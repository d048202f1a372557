"""Tells the library which script this process runs, so that `init` can tell two programs on one port apart."""

import contextlib
import functools
import os
import sys

from colligo import _core

_MAX_SOURCE_BYTES = 1 << 20  # A frozen program or a zip application can be far longer.


@functools.cache
def declare() -> None:
    _core.set_program(*_identify())


def _identify() -> tuple[bytes, bytes]:
    """The script's name and source. A process that `multiprocessing` has spawned gives those of its parent."""
    arguments = getattr(sys, "argv", None) or [""]
    # A spawned process does not run a package's __main__.py again, but has its path in `sys.argv`.
    path = getattr(sys.modules.get("__main__"), "__file__", None) or arguments[0]
    if path == "-c":
        # Leave out the digits, because ranks are often pasted into code that is given on the command line.
        code = sys.orig_argv[-min(len(arguments), len(sys.orig_argv))]
        return b"python -c", os.fsencode(code).translate(None, b"0123456789")
    source = b""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as script:
            source = script.read(_MAX_SOURCE_BYTES)
    return os.fsencode(os.path.basename(path) or "python"), source
