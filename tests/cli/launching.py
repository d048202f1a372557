"""Ranks as one-liners, and ways to watch their job."""

import signal
import sys
from pathlib import Path

import pytest

PATIENCE = 120


def sh(script):
    return ["sh", "-c", script]


# Goes before a rank's command. The launcher's Unix socket is not named after this spelling of its address.
THROUGH_THE_PORT = [*sh('COLLIGO_STORE=localhost:${COLLIGO_STORE##*:} exec "$@"'), "sh"]


def python(script):
    return [sys.executable, "-S", "-c", "import os, signal, sys, time\nrank = int(os.environ['RANK'])\n" + script]


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def default_signals():
    """A shell makes its background jobs, which these tests may be, ignore some."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


one_host = pytest.mark.parametrize("start", [[]], ids=["here"], indirect=True)


def finish(job, feed=None):
    output, errors = job.communicate(feed, timeout=PATIENCE)
    return job.returncode, (output or b"").decode(), (errors or b"").decode()


def numbers(job, lines):
    return [int(word) for _ in range(lines) for word in job.stdout.readline().split()]
