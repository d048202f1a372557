"""A file that is expensive to make, and that many processes on many hosts may want at the same moment."""

import fcntl
import hashlib
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path


def folders() -> list[Path]:
    """The user's cache, and a temporary one for when that is read-only, as it is on many compute nodes."""
    temporary = _temporary_folder()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    has_no_home = cache == "~/.cache"
    return [temporary] if has_no_home else [Path(cache, "colligo").absolute(), temporary]


def obtain(entry: Path, make: Callable[[Path], object]) -> Path:
    """Returns the path of `entry` in the first of the folders that has it or can take it. `make` is as for `ensure`."""
    refusals = []
    for folder in folders():
        try:
            folder.mkdir(mode=0o700 if folder == _temporary_folder() else 0o777, parents=True, exist_ok=True)
            if not is_trusted(folder):
                raise PermissionError("it is not a folder that only this user can write")
            ensure(folder / entry, make)
            return folder / entry
        except OSError as error:
            refusals.append(f"in {folder} ({error.strerror or error})")
    raise RuntimeError(f"cannot keep {entry.name} {' or '.join(refusals)}; set XDG_CACHE_HOME to a writable folder")


def is_trusted(folder: Path) -> bool:
    """False for a temporary folder in which another user could have put code."""
    if folder != _temporary_folder() or not os.path.lexists(folder):
        return True
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def ensure(target: Path, make: Callable[[Path], object]) -> None:
    """Has `make` write the file in a scratch folder, unless `target` exists. Its folder is for this file alone.

    One process makes it while the others wait. If that one is killed, the next takes over. If it raises
    RuntimeError, those who waited for it raise the same instead of each trying in turn.

    On some shared file systems a lock holds only within its host. Then one process on each host makes the file, and the
    first to finish provides it.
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
        prefix = f"scratch-{_host()}-"
        for abandoned in folder.glob(f"{prefix}*"):  # Another host's may be in use.
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as scratch:
            product = Path(scratch, target.name)
            try:
                make(product)
            except RuntimeError as error:
                report = Path(scratch, failure.name)
                report.write_text(str(error))
                report.replace(failure)
                raise
            _publish(product, target)
        failure.unlink(missing_ok=True)


def _publish(product: Path, target: Path) -> None:
    """Never replaces a `target` that another host has made, because NFS would take it from those who have it mapped."""
    with open(product, "rb") as file:
        os.fsync(file.fileno())
    try:
        os.link(product, target)
    except OSError:
        if not target.exists():  # This file system has no hard links.
            product.replace(target)


def _temporary_folder() -> Path:
    return Path(os.environ.get("TMPDIR") or "/tmp", f"colligo-{os.geteuid()}").absolute()


def _host() -> str:
    """Differs between hosts, also if they have the same name."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(os.fsencode(socket.gethostname() + boot)).hexdigest()[:12]


def _identity(file: Path) -> tuple[int, int] | None:
    """Returns the inode and mtime, which show whether a file was replaced without comparing two hosts' clocks."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
