"""The library's errors. The extension raises them by name."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The base of everything that Colligo raises."""

    __module__ = "colligo"

    culprits: list[int]
    """The ranks at fault, ascending, numbered as in the group that failed. Empty if no rank is."""

    def __init__(self, message: str = "", culprits: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.culprits = list(culprits)


class InvalidArgument(Error, ValueError):
    """An argument, option or setting is wrong. The group remains usable."""

    __module__ = "colligo"


class WrongType(InvalidArgument, TypeError):
    """The InvalidArgument for an argument of the wrong type."""


class Mismatch(Error):
    """Ranks made different calls, or disagree at init about their ranks, the job's size or the version."""

    __module__ = "colligo"


class PeerLost(Error):
    """A rank that the call needs has died or has left the group."""

    __module__ = "colligo"


class Unresponsive(PeerLost):
    """A rank that the call needs is frozen, or its host is cut off. Unlike one that has died, it may yet wake."""

    __module__ = "colligo"


class Timeout(Error, TimeoutError):
    """Some ranks did not arrive, or a key was not set, before the deadline."""

    __module__ = "colligo"


class Aborted(Error):
    """A rank aborted the group, was interrupted, shut the group down before the call, or was left out by `shrink`."""

    __module__ = "colligo"
