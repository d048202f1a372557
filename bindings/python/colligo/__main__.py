"""The `colligo` command: the native program, plus what needs Python."""

import os
import signal
import subprocess
import sys

from colligo import _paths

_EXTRA_HELP = """\
From the Python package:
  build-torch                 Compile the PyTorch adapter now, instead of on first use
"""


def main() -> None:
    """Runs the command line, and does not return."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["build-torch"]:
        from colligo.torch import build_main

        sys.argv = ["colligo build-torch", *arguments[1:]]
        sys.exit(build_main())
    if arguments == ["doctor"]:
        from colligo.torch._doctor import examine

        found, remedy = examine()
        arguments += ["--torch", found] + (["--torch-remedy", remedy] if remedy else [])
    if arguments in (["-h"], ["--help"]):
        status = subprocess.call(["colligo", *arguments], executable=_paths.COMMAND)
        print(_EXTRA_HELP, end="")
        sys.exit(status)
    # Python ignores these at start-up, and an ignored signal stays ignored across exec, in every rank too.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(_paths.COMMAND, ["colligo", *arguments])


if __name__ == "__main__":
    main()
