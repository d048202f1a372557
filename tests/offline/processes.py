"""Runs commands a few at a time, each in a process group of its own and with a time limit."""

import contextlib
import dataclasses
import enum
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from speed_targets import Comparison

GRACE_SECONDS = 2  # Between SIGINT, on which pytest prints a traceback and ends its ranks, and SIGKILL.
OUTPUT_BYTES = 1 << 20


class Outcome(enum.Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    NOT_RUN = "not run for lack of time"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    skip_pattern: str | None = None  # A test that skips exits with 0, and only its output tells.
    comparison: Comparison | None = None  # The speed targets that its output is held against.


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    outcome: Outcome
    seconds: float = 0
    output: str = ""

    @property
    def bad(self) -> bool:
        return self.outcome not in (Outcome.PASSED, Outcome.SKIPPED)


class _Running:
    def __init__(self, case: Case, folder: Path, deadline: float) -> None:
        self.case = case
        self.start = time.monotonic()
        self.deadline = deadline
        self.interrupted = False
        # The output goes to a file, since a pipe stays open for as long as any descendant lives.
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            case.command,
            cwd=folder,
            env={**os.environ, **case.variables},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def poll(self) -> Result | None:
        """The result, once the command has ended or used up its time."""
        overdue = time.monotonic() - self.deadline
        status = self.process.poll()
        if status is None and overdue < GRACE_SECONDS:
            if overdue > 0 and not self.interrupted:
                self.interrupted = True
                self.signal_group(signal.SIGINT)
            return None
        # Nothing waits for the killed processes, since one that is stuck in a driver may never end.
        self.signal_group(signal.SIGKILL)
        output = self.read_output()
        if self.interrupted or status is None:
            outcome = Outcome.TIMED_OUT
        elif status != 0:
            outcome = Outcome.FAILED
            output += f"\n[exit status {status}]\n" if status > 0 else f"\n[{signal.strsignal(-status)}]\n"
        elif self.case.skip_pattern and re.search(self.case.skip_pattern, output, re.MULTILINE):
            outcome = Outcome.SKIPPED
        else:
            outcome = Outcome.PASSED
        return Result(self.case, outcome, time.monotonic() - self.start, output)

    def read_output(self) -> str:
        """The last OUTPUT_BYTES, so that a test which prints in a loop leaves the log small enough to send."""
        with self.log:
            excess = max(0, self.log.seek(0, os.SEEK_END) - OUTPUT_BYTES)
            self.log.seek(excess)
            text = self.log.read(OUTPUT_BYTES).decode(errors="replace")
        return f"[{excess} bytes left out]\n{text}" if excess else text


def run_cases(
    cases: Sequence[Case], folder: Path, jobs: int, seconds: float, deadline: float
) -> Generator[Result, None, None]:
    """Yields a result for every case, as it ends. Each case may take `seconds`, and all end by `deadline`."""
    waiting = list(cases)
    running: list[_Running] = []
    last_moment = deadline - GRACE_SECONDS
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                case, now = waiting.pop(0), time.monotonic()
                if now >= last_moment:
                    yield Result(case, Outcome.NOT_RUN)
                    continue
                try:
                    running.append(_Running(case, folder, min(now + seconds, last_moment)))
                except OSError as error:
                    yield Result(case, Outcome.FAILED, output=f"cannot start it: {error}\n")
            time.sleep(0.02)
            for each in running.copy():
                if result := each.poll():
                    running.remove(each)
                    yield result
    finally:
        for each in running:
            each.signal_group(signal.SIGKILL)
