"""Where the package keeps its native parts. A build tree has the same layout in links, so nothing is resolved."""

from pathlib import Path

from colligo import _core

_PACKAGE = Path(_core.__file__).parent  # In an editable install, this file is elsewhere.

COMMAND = _PACKAGE / "bin" / "colligo"
LIBRARY_DIR = _PACKAGE / "lib"
INCLUDE_DIR = _PACKAGE / "include"
ADAPTER_SOURCE_DIR = _PACKAGE / "torch" / "src"
