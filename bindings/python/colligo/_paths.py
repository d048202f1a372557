"""The paths of the package's native parts. Symlinks are not resolved, because a build tree uses them for its layout."""

from pathlib import Path

from colligo import _core

_PACKAGE = Path(_core.__file__).parent  # In an editable install, this file is elsewhere.

COMMAND = _PACKAGE / "bin" / "colligo"
LIBRARY_DIR = _PACKAGE / "lib"
INCLUDE_DIR = _PACKAGE / "include"
ADAPTER_SOURCE_DIR = _PACKAGE / "torch" / "src"
PREBUILT_ADAPTER_DIR = _PACKAGE / "torch" / "prebuilt"
