"""Closes groups in a forked `multiprocessing.Process`, which ends without running `atexit`'s handlers."""

import os
import sys
import threading
from collections.abc import Callable

Closer = Callable[[BaseException | None], None]  # Gets the exception that ends the process, if one does.

_closers: list[Closer] = []
os.register_at_fork(after_in_child=_closers.clear)


def uncaught() -> BaseException | None:
    """For a handler of `atexit`: the exception that ends the program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def close_with_process(closer: Closer) -> None:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None or closer in _closers:
        return
    if not _closers and multiprocessing.get_start_method(allow_none=True) != "spawn":
        from multiprocessing.util import Finalize

        Finalize(None, _finalize, exitpriority=0)
    _closers.append(closer)


def close_now(crash: BaseException | None) -> None:
    while _closers:
        _closers.pop()(crash)


def _finalize() -> None:
    crash = sys.exc_info()[1]  # Finalizers run while the target's exception unwinds.
    if isinstance(crash, SystemExit):
        crash = None
    if crash is None and _closers:
        # Join the other threads first, as they may still make calls. multiprocessing does so only after finalizers.
        threading._shutdown()  # type: ignore[attr-defined]
    close_now(crash)
