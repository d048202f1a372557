"""The key-value stores for the rendezvous."""

import abc
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from colligo import _arguments, _core
from colligo._arguments import Seconds

_T = TypeVar("_T")

_DEFAULT_TIMEOUT = 1800.0


class Store(abc.ABC):
    """A key-value store. Derive from it to run the rendezvous through a service of your own.

    Methods may be called from several threads at once, and raise TimeoutError (such as `colligo.Timeout`) rather than
    exceed `timeout`. The library passes a subclass keys as str, values as bytes and timeouts as seconds, by position.
    """

    __module__ = "colligo"

    @abc.abstractmethod
    def set(self, key: str, value: bytes | str, timeout: Seconds = _DEFAULT_TIMEOUT) -> None:
        """Sets the key. A str is stored as UTF-8."""

    @abc.abstractmethod
    def get(self, key: str, timeout: Seconds = _DEFAULT_TIMEOUT) -> bytes:
        """The key's value, waiting for it to be set."""

    @abc.abstractmethod
    def add(self, key: str, amount: int, timeout: Seconds = _DEFAULT_TIMEOUT) -> int:
        """Atomically adds to a counter, which starts at 0 and reads as decimal text, and returns the new value."""

    @abc.abstractmethod
    def wait(self, key: str, timeout: Seconds = _DEFAULT_TIMEOUT) -> bool:
        """Waits for the key to be set. Returns False, instead of raising, if it is not set in time."""

    @property
    def address(self) -> str:
        """The address at which other processes reach this store, such as "127.0.0.1:41234"; empty if it has none."""
        return ""


class NativeStore(Store):
    """One of the library's own stores."""

    def __init__(self, core: _core.Store) -> None:
        self._core = core

    def set(self, key: str, value: bytes | str, timeout: Seconds = _DEFAULT_TIMEOUT) -> None:
        _interruptibly(lambda: self._core.set(key, value, timeout))

    def get(self, key: str, timeout: Seconds = _DEFAULT_TIMEOUT) -> bytes:
        return _interruptibly(lambda: self._core.get(key, timeout))

    def add(self, key: str, amount: int, timeout: Seconds = _DEFAULT_TIMEOUT) -> int:
        return _interruptibly(lambda: self._core.add(key, amount, timeout))

    def wait(self, key: str, timeout: Seconds = _DEFAULT_TIMEOUT) -> bool:
        return _interruptibly(lambda: self._core.wait(key, timeout))

    @property
    def address(self) -> str:
        return self._core.address


def tcp_store(
    address: str = "127.0.0.1",
    port: int = 0,
    *,
    serve: bool = False,
    token: str | None = None,
    timeout: Seconds = _DEFAULT_TIMEOUT,
) -> Store:
    """Serves a store for as long as the result lives, or connects to one, waiting up to `timeout` for it to appear.

    A server given port 0 takes a free one, which `Store.address` tells. Clients must prove `token`, which is by
    default `COLLIGO_TOKEN`.
    """
    address = _arguments.text("address", address)
    port = _arguments.integer("port", port, 0, 65535)
    secret = "" if token is None else _arguments.text("token", token)
    return NativeStore(_interruptibly(lambda: _core.tcp_store(address, port, bool(serve), secret, timeout)))


def file_store(path: str | os.PathLike[str]) -> Store:
    """A store in one file, which all ranks open by path. The file is the caller's to remove."""
    return NativeStore(_core.file_store(os.fsencode(path)))


def to_core(store: Store | None) -> object:
    """What the extension takes for `store`."""
    if store is not None and not isinstance(store, Store):
        raise TypeError(f"store must be a colligo.Store, not {type(store).__name__}")
    return store._core if isinstance(store, NativeStore) else store


def _interruptibly(operation: Callable[[], _T]) -> _T:
    """Runs `operation`, on a helper thread if this is the main one, because a store's waits do not handle Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return operation()
    results: list[_T] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            results.append(operation())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, name="colligo-store", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Since Python 3.12, no thread starts during exit.
        return operation()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]
