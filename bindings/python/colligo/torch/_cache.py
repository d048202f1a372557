"""A file that is expensive to make, and that many processes may want at the same moment."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def ensure(target: Path, make: Callable[[Path], None]) -> None:
    """Has `make` write the file in a scratch folder, unless `target` exists. Its folder is for this file alone.

    One process makes it while the others wait. If that one is killed, the next takes over. If it raises
    RuntimeError, those who waited for it raise the same instead of each trying in turn.
    """
    if target.exists():
        return
    folder = target.parent
    folder.mkdir(parents=True, exist_ok=True)
    failure = folder / "failure"
    earlier_failure = _identity(failure)
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it however its holder ends.
        if target.exists():
            return
        if _identity(failure) not in (None, earlier_failure):
            raise RuntimeError(failure.read_text())
        for abandoned in folder.glob("scratch-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder) as scratch:
            product = Path(scratch, target.name)
            try:
                make(product)
            except RuntimeError as error:
                report = Path(scratch, failure.name)
                report.write_text(str(error))
                report.replace(failure)
                raise
            with open(product, "rb") as file:
                os.fsync(file.fileno())
            product.replace(target)
        failure.unlink(missing_ok=True)


def _identity(file: Path) -> tuple[int, int] | None:
    """Returns the inode and mtime, which show whether a file was replaced without comparing two hosts' clocks."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
