"""Waiting for what another process or thread does."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(look: Callable[[], T], good: Callable[[T], object] = bool, *, explain: Callable[[], object] = str) -> T:
    """The first result of `look()` that is `good`. `explain()` adds to the message if none comes."""
    deadline = time.monotonic() + 240  # The machine may be very busy.
    pause = 0.001
    while not good(result := look()):
        assert time.monotonic() < deadline, f"it never happened; the last result was {result!r}\n{explain()}"
        time.sleep(pause)
        pause = min(1.2 * pause, 0.05)
    return result
