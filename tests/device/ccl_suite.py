"""The real oneCCL, on host memory, under each launcher. `tests/device/run ccl` installs it and runs this."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# What a site's modules set for its own mpiexec.
PRESET = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"}


def launch(command, preset=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CCL_", "FI_"))}
    job = subprocess.run(command, env=environment | (preset or {}), capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def test_under_colligo_run(root, colligo_command):
    program = [root / "build/tests/ccl_test", "--gtest_filter=OneCcl.*"]
    assert launch([colligo_command, "run", "-n", "3", *program]).count("[  PASSED  ] 4 tests") == 3


def test_on_forked_ranks(root):
    assert "[  PASSED  ] 2 tests" in launch([root / "build/tests/ccl_test", "--gtest_filter=Forked.*"])


@pytest.mark.parametrize("preset", [None, PRESET], ids=["unset", "preset"])
def test_under_torchrun(root, preset):
    program = [root / "build/tests/ccl_test", "--gtest_filter=OneCcl.*-*Random*"]
    assert launch([*TORCHRUN, "--nproc-per-node=2", "--no-python", *program], preset).count("[  PASSED  ] 3 tests") == 2


def test_a_torch_script_switches_to_it():
    output = launch([*TORCHRUN, "--nproc-per-node=2", Path(__file__).with_name("ccl_script.py")])
    assert output.count("switched and back") == 2


@pytest.mark.parametrize("way", ["blocking", "asynchronous", "torch"])
def test_an_array_outlives_a_call_that_failed_inside_it(colligo_command, way):
    script = Path(__file__).with_name("ccl_abandoned.py")
    assert "kept" in launch([colligo_command, "run", "-n", "2", sys.executable, script, way])


def test_it_learns_each_ranks_place_in_the_job_even_from_a_torch_subgroup(colligo_command):
    script = Path(__file__).with_name("ccl_subgroup.py")
    output = launch([colligo_command, "run", "-n", "3", sys.executable, script], {"CCL_LOG_LEVEL": "info"})
    assert set(re.findall(r"local_proc_idx: (\d+), local_proc_count: (\d+)", output)) == {(r, "3") for r in "012"}
