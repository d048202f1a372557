"""Closes the adapter's groups when the process ends."""

import atexit
import functools
import sys
import traceback

from colligo import _ending


def close_groups_with_process() -> None:
    close_at_exit()
    _ending.close_with_process(_close_groups)


@functools.cache
def close_at_exit() -> None:
    """Registers the exit handler, once. Handlers run in reverse, so the script's later ones can still use groups."""
    atexit.register(lambda: _close_groups(_ending.uncaught()))


def _close_groups(crash: BaseException | None) -> None:
    """Stops the adapter's threads before the interpreter ends, because they run callbacks and release tensors."""
    backend = sys.modules.get("colligo.torch._backend")
    if backend is None or not backend.adapter.cache_info().currsize:
        return
    # A rank that has crashed does not wait for calls that its peers may never make.
    reason = "" if crash is None else "uncaught " + traceback.format_exception_only(crash)[-1].strip()
    backend.adapter().close_all(reason.encode(errors="replace"))
