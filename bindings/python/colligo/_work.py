"""Asynchronous calls."""

from collections.abc import Callable
from typing import NamedTuple

from colligo import _arguments, _core
from colligo._arguments import Seconds


class Received(NamedTuple):
    """What a recv got. The message may be shorter than the array."""

    source: int
    nbytes: int


class Work:
    """An asynchronous call. Any thread may use it.

    Dropping it cancels nothing, and the call keeps its arrays alive. Leave them alone until it is complete.
    """

    __module__ = "colligo"
    __slots__ = ("__weakref__", "_core", "_group")

    def __init__(self, core: _core.Work, group: object) -> None:
        self._core = core
        self._group = group  # Keeps the group alive, since a dropped group shuts down.

    def wait(self, timeout: Seconds | None = None) -> bool:
        """Waits until the call is complete and returns True, or raises its error.

        Returns False once `timeout` has passed. That fails nothing: the call goes on.
        """
        return self._core.wait(timeout)

    def test(self) -> bool:
        """Whether the call is complete. Never blocks, and does not raise the call's error."""
        return self._core.test()

    @property
    def error(self) -> BaseException | None:
        """The call's error; None while it runs and after it has succeeded."""
        return error_of(self._core)

    def received(self) -> Received:
        """Waits, then tells what a recv got."""
        return Received(*self._core.received())

    def then(self, callback: Callable[[], object]) -> "Work":
        """Runs `callback()` once the call has succeeded.

        The result completes after that, with the call's error or the callback's. If the call is already complete, the
        callback runs at once; otherwise a group's callbacks run in order on a thread of their own. A callback may make
        calls, and wait for them.
        """
        _arguments.function("callback", callback)
        return Work(self._core.then(callback, False), self._group)

    def when_done(self, callback: Callable[["Work"], object]) -> "Work":
        """As `then`, but runs `callback(self)` after a failure too. The result has only the callback's error."""
        _arguments.function("callback", callback)
        return Work(self._core.then(lambda: callback(self), True), self._group)


def error_of(core: _core.Work | _core.Group) -> BaseException | None:
    try:
        core.check()
    except Exception as error:
        return error
    return None
