"""Asynchronous calls."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from colligo import _arguments, _core
from colligo._arguments import Seconds
from colligo._errors import WrongType


class _SourceAndSize(NamedTuple):
    source: int
    nbytes: int


class Received(_SourceAndSize):
    """What a recv got, or a probe found. The message may be shorter than the array.

    It is the pair `(source, nbytes)`. The `tag` is only an attribute.
    """

    __module__ = "colligo"

    tag: int = 0

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r}: a Received is immutable")

    def __repr__(self) -> str:
        return f"Received(source={self.source}, nbytes={self.nbytes}, tag={self.tag})"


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
        return self._core.received()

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


def wait_all(works: Iterable[Work]) -> None:
    """Waits until all are complete, even if some fail, and then raises the error of the first that has one."""
    _core.wait_all(_cores_of(works := list(works)))


def wait_any(works: Iterable[Work]) -> int:
    """Waits until one is complete, and returns the index of the first that is. Its `wait()` raises its error, if any.

    The calls may be of any kinds and groups.
    """
    return _core.wait_any(_cores_of(works := list(works)))


def _cores_of(works: list[Work]) -> list[_core.Work]:
    """The caller holds `works` while it waits, because they keep their groups alive."""
    for work in works:
        if not isinstance(work, Work):
            raise WrongType(f"each of works must be a colligo.Work, not {type(work).__name__}")
    return [work._core for work in works]


def error_of(core: _core.Work | _core.Group) -> BaseException | None:
    try:
        core.check()
    except Exception as error:
        return error
    return None
