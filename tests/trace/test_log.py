"""`COLLIGO_LOG`."""

import re
import sys

import pytest
from observed import act, run

SCRIPT = "sum:3 sub:1:0 sum:3"


def logged(level):
    """Rank 1's lines, without their prefix."""
    job = act(SCRIPT, SCRIPT, COLLIGO_LOG=level)
    assert job.returncode == 0, job.stderr
    return re.findall(r"^colligo: rank 1: (.*)", job.stderr, re.M)


@pytest.mark.parametrize("level", ["", "warn"])
def test_a_sound_job_says_nothing_by_default(level):
    assert act(SCRIPT, SCRIPT, COLLIGO_LOG=level).stderr == ""


@pytest.mark.parametrize("level", ["info", "INFO"])
def test_info_tells_what_init_chose(level):
    launcher, place, group = logged(level)
    assert launcher == "job of 2, launcher colligo run, rendezvous through the launcher's store"
    assert re.fullmatch(r'version \S+, host ".+", pid \d+, local rank 1 of 2', place)
    assert group.startswith('group "world" has 2 ranks, 2 of them here in shared memory')


def test_debug_also_tells_of_each_group():
    assert [line.split()[2] for line in logged("debug") if line.startswith('group "1,0"')] == ["has", "shuts"]


def test_an_unknown_level_is_refused():
    job = act(SCRIPT, SCRIPT, COLLIGO_LOG="loud")
    assert job.returncode == 1
    assert 'COLLIGO_LOG must be warn, info or debug, not "loud"' in job.stderr


BLOCKED = """
import colligo, os, signal, socket, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
kind, state = sys.argv[1:]
if kind == "socket":
    reader, writer = (end.detach() for end in socket.socketpair())
else:
    reader, writer = os.pipe()
if state == "closed":
    os.close(reader)
else:
    os.set_blocking(writer, False)
    try:
        while True:
            os.write(writer, b"." * 4096)
    except BlockingIOError:
        os.set_blocking(writer, state == "full")
os.dup2(writer, 2)
group = colligo.init(timeout=0.5, name="a\\x1b[2J", device_type="cpu")
try:
    group.recv(bytearray(1), 0)
except colligo.Error:
    print("ended")
if state != "closed":
    print(next(line for line in os.fdopen(reader) if "colligo" in line).strip(".\\n"))
"""


@pytest.mark.parametrize("kind", ["pipe", "socket"])
@pytest.mark.parametrize("state", ["full", "full and non-blocking", "closed"])
def test_a_stream_that_takes_nothing_holds_up_no_call_and_loses_no_line(kind, state):
    job = run(sys.executable, "-c", BLOCKED, kind, state, COLLIGO_LOG="info")
    line = "" if state == "closed" else "colligo: rank 0: job of 1, launcher none, rendezvous through nothing\n"
    assert (job.returncode, job.stdout) == (0, "ended\n" + line)


def test_a_forked_child_logs_too():
    script = "import colligo; colligo.init(device_type='cpu'); colligo.launcher(2, device_type='cpu')(int)()"
    job = run(sys.executable, "-c", script, COLLIGO_LOG="info")
    assert (job.returncode, job.stderr.count("job of 2")) == (0, 2)
