"""Under Colligo's launchers, says which ranks torch's store waits for, and ends that wait if one of them has exited.

`init_process_group` connects every rank to rank 0's store before it calls any backend, and would wait there in silence.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import colligo
from colligo import _exits

_POLL_SECONDS = 1
_WARNING_SECONDS = 8
_attempts = itertools.count()


@functools.cache
def watch(c10d: Any) -> None:
    """Wraps the function through which `init_process_group` gets its store, once."""
    original = c10d.rendezvous

    @functools.wraps(original)
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        stores = original(url, rank, world_size, **options)
        if url.startswith(("env://", "tcp://")) and _is_launchers_job(rank, world_size):
            yield _watched(lambda: next(stores), c10d.DistStoreError)
        yield from stores

    c10d.rendezvous = rendezvous


def _is_launchers_job(rank: int, size: int) -> bool:
    """Whether this init is of the ranks that the launcher started. As in the library, replacements are left to it."""
    variable = os.environ.get
    return (
        "COLLIGO_STORE" in os.environ
        and "TORCHELASTIC_ERROR_FILE" not in os.environ  # Only a torchrun inside `colligo run` sets this.
        and variable("TORCHELASTIC_RESTART_COUNT") == "0"
        and (rank == -1 or str(rank) == variable("RANK"))
        and (size == -1 or str(size) == variable("WORLD_SIZE"))
    )


def _watched(connect: Callable[[], Any], error_type: type[Exception]) -> Any:
    """Runs `connect`, which cannot be interrupted, on another thread. This one asks the launcher meanwhile."""
    try:
        launcher = _Launcher(next(_attempts))
    except (colligo.Error, KeyError, ValueError):  # Torch can do without the launcher.
        return connect()
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(launcher.connect_together(connect))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="colligo-init", daemon=True).start()
    for waited in itertools.count(_POLL_SECONDS, _POLL_SECONDS):
        done = concurrent.futures.wait([result], _POLL_SECONDS).done
        if done and result.exception() is None:
            break
        with contextlib.suppress(colligo.Error):
            if exits := launcher.exits():  # This is also the cause if rank 0 has just given up, and closed its store.
                raise error_type(f"colligo: init: {exits} without joining this group")
            if waited == _WARNING_SECONDS:
                launcher.warn()
        if done:
            break
    return result.result()


class _Launcher:
    """The launcher's store, in which each rank records that it has reached this `attempt` to connect."""

    def __init__(self, attempt: int) -> None:
        host, _, port = os.environ["COLLIGO_STORE"].rpartition(":")
        self._store = colligo.tcp_store(host.strip("[]"), int(port), timeout=_WARNING_SECONDS)
        self._rank = int(os.environ["RANK"])
        self._size = int(os.environ["WORLD_SIZE"])
        self._prefix = f"colligo/torch/{attempt}/"
        self._store.set(f"{self._prefix}{self._rank}", "", _WARNING_SECONDS)

    def connect_together(self, connect: Callable[[], Any]) -> Any:
        """Calls `connect`, and then waits until it has returned on rank 0, where torch waits for all ranks.

        Otherwise this rank would go on to wait for rank 0 in the backend, and blame it too.
        """
        over = self._prefix + "over"
        try:
            result = connect()
        finally:
            with contextlib.suppress(colligo.Error):
                if self._rank == 0:
                    self._store.set(over, "", _WARNING_SECONDS)
        with contextlib.suppress(colligo.Error):
            while self._store.wait(self._prefix + "0", 0) and not self._store.wait(over, _POLL_SECONDS):
                result[0].check([over])  # Raises if torch's store has gone, with rank 0.
        return result

    def exits(self) -> str:
        """Describes the first missing rank that has exited; empty if none has."""
        if _exits.any_announced(self._store):
            for rank in self._missing():
                if how := _exits.announced(self._store, rank):
                    return f"rank {rank} {how}"
        return ""

    def warn(self) -> None:
        """Says which ranks are missing, unless another rank has."""
        if self._store.add(self._prefix + "warned", 1, _WARNING_SECONDS) == 1 and (missing := list(self._missing())):
            shown = ", ".join(map(str, missing[:16])) + (", ..." if len(missing) > 16 else "")
            text = (
                f"colligo: init: warning: still waiting after {_WARNING_SECONDS} s for "
                f"{'rank' if len(missing) == 1 else 'ranks'} {shown} of {self._size} to call init_process_group\n"
            )
            # Write from a thread of its own, because standard error may be full.
            threading.Thread(target=_write_to_stderr, args=(text,), name="colligo-log", daemon=True).start()

    def _missing(self) -> Iterator[int]:
        return (rank for rank in range(self._size) if not self._store.wait(f"{self._prefix}{rank}", 0))


def _write_to_stderr(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, text.encode())
