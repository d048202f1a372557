"""Runs a function in forked processes that form a job, as `colligo run` does for a program."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import pickle
import secrets
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from colligo import _ending, _exits
from colligo._errors import Aborted, Error, PeerLost
from colligo._store import Store, tcp_store

_T = TypeVar("_T")

_PR_SET_PDEATHSIG = 1
_GRACE = 2.0  # Seconds for the rank that others blame to report an error of its own.
_POLL = 0.1  # Seconds between liveness checks. EOF is not enough: a dead rank's child may keep its pipe open.


class RankTraceback(Exception):
    """The cause of a failure that is raised again in the launching process: its traceback, as text."""


@dataclass
class _Failure:
    time: float  # On the clock that all processes of a host share.
    error: BaseException

    @property
    def is_consequence(self) -> bool:
        return isinstance(self.error, PeerLost | Aborted)


class _Rank:
    """The parent's view of one process."""

    def __init__(self, rank: int, environment: dict[str, object], main: Callable[[], object]) -> None:
        context = multiprocessing.get_context("fork")
        self.rank = rank
        self.pipe, far_end = context.Pipe()
        arguments = (far_end, os.getpid(), {**environment, "RANK": rank, "LOCAL_RANK": rank}, main)
        self.process = context.Process(target=_serve, args=arguments, name=f"colligo-rank-{rank}")
        with far_end:
            self.process.start()

    def has_ended(self) -> bool:
        return self.pipe.poll() or not self.process.is_alive()

    def outcome(self) -> Any:
        """The function's result, or a _Failure."""
        try:
            report = self.pipe.recv() if self.pipe.poll() else None
        except (EOFError, OSError):
            report = None
        if report is None:
            self.process.join()
            code = self.process.exitcode or 0
            how = (
                f"was killed by signal {-code} ({signal.strsignal(-code)})"
                if code < 0
                else f"exited with status {code}"
            )
            return _Failure(0, Error(f"rank {self.rank} {how} before its function returned", [self.rank]))
        pickled, failed_at, text = report
        if failed_at is None:
            return pickle.loads(pickled)
        try:
            error = pickle.loads(pickled)
        except Exception:
            error = None
        if not isinstance(error, Exception):  # Re-raising a rank's SystemExit would end the caller silently.
            error = Error(f"rank {self.rank} failed: {text.splitlines()[-1]}", [self.rank])
        error.__cause__ = RankTraceback(f"on rank {self.rank}\n{text}")
        return _Failure(failed_at, error)

    def end(self, grace: float) -> None:
        self.process.join(grace)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run_ranks(size: int, main: Callable[[], _T]) -> list[_T]:
    token = secrets.token_hex(16)
    ranks: list[_Rank] = []
    grace = 0.0
    master = _reserve_port()
    try:
        environment = _job_environment(size, token, *master.getsockname())
        ranks.extend(_Rank(rank, environment, main) for rank in range(size))
        # Start the store after forking, so that its thread does not exist at any fork.
        store = tcp_store(serve=True, token=token)
        for rank in ranks:
            with contextlib.suppress(OSError):  # Its death is reported below.
                rank.pipe.send(store.address)
        results = _collect(ranks, store)
        grace = _GRACE
        return results
    finally:
        for rank in ranks:
            rank.end(grace)
        master.close()


def _reserve_port() -> socket.socket:
    """Binds a free port without listening. The kernel then gives it to nobody else, but torch's store can serve it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved


def _job_environment(size: int, token: str, master_address: str, master_port: int) -> dict[str, object]:
    """The variables that all ranks share. They override those of any launcher that started the calling process."""
    return {
        "COLLIGO_TOKEN": token,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_ADDR": master_address,
        "MASTER_PORT": master_port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }


def _collect(ranks: list[_Rank], store: Store) -> list[Any]:
    outcomes: dict[int, Any] = {}
    failures: list[_Failure] = []
    while running := [rank for rank in ranks if rank.rank not in outcomes]:
        multiprocessing.connection.wait([rank.pipe for rank in running], _POLL)
        for rank in filter(_Rank.has_ended, running):
            outcomes[rank.rank] = rank.outcome()
            if not isinstance(outcomes[rank.rank], _Failure):  # A failure ends the other ranks anyway.
                _exits.announce(store, rank.rank, "returned from its function")
        failures = [outcome for outcome in outcomes.values() if isinstance(outcome, _Failure)]
        if any(not failure.is_consequence or time.monotonic() > failure.time + _GRACE for failure in failures):
            break
    if failures:
        raise min(failures, key=lambda failure: (failure.is_consequence, failure.time)).error
    return [outcomes[rank.rank] for rank in ranks]


def _serve(pipe: Any, parent: int, environment: dict[str, object], main: Callable[[], object]) -> None:
    """The main function of a rank's process: runs `main`, and sends its result or error to the parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    report: tuple[bytes, float | None, str]
    crash = None
    try:
        os.environ.update({name: str(value) for name, value in environment.items()}, COLLIGO_STORE=pipe.recv())
        os.environ.pop("TORCHELASTIC_ERROR_FILE", None)  # Set by an outer torchrun, and meant for one process.
        result = main()
        _ending.close_now(None)
        # Use plain pickle. With the pipe's pickler, torch would share tensors with this process, which is about to
        # exit.
        report = pickle.dumps(result), None, ""
    except BaseException as error:
        crash, failed_at = error, time.monotonic()
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        report = pickled, failed_at, traceback.format_exc().rstrip()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    pipe.send(report)
    _ending.close_now(crash)
