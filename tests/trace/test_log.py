"""`COLLIGO_LOG`."""

import re

import pytest
from observed import act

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
