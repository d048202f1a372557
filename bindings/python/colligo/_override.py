"""The backend that `override_backend` has in force in this process, for both the Python API and the torch backend.

It is not per thread, because a framework makes calls on threads of its own (torch's backward pass on a GPU).
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

Listener = Callable[[str | None], None]

_lock = threading.RLock()
_open_blocks: dict[object, str] = {}  # Oldest first. Blocks on different threads need not end in reverse order.
_listeners: list[Listener] = []


def current() -> str | None:
    """The name in force, or None outside every block."""
    with _lock:
        return next(reversed(_open_blocks.values()), None)


def subscribe(listener: Listener) -> None:
    """Calls `listener(current())` now, and whenever a block begins or ends."""
    with _lock:
        _listeners.append(listener)
        listener(current())


@contextlib.contextmanager
def in_force(name: str) -> Iterator[None]:
    """Overrides the backend for a `with` block. The caller has already validated `name`."""
    block = object()
    try:
        with _lock:
            _open_blocks[block] = name
            _announce()
        yield
    finally:
        with _lock:
            del _open_blocks[block]
            _announce()


def _announce() -> None:
    for listener in _listeners:
        listener(current())
