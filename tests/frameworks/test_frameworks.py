"""Each framework gives one process's results to a script that never names Colligo, and Colligo carries the data."""

import collections
import os
import re
from pathlib import Path

import pytest
import regression
import torch

SCRIPTS = Path(__file__).parent / "scripts"
RANKS = range(2)
COLLIGO_RUN = ["-m", "colligo", "run", "-n", "2", "--replace", "gloo", "python"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
REPLACE = {"COLLIGO_REPLACE": "gloo"}


@pytest.fixture
def run(environment, isolated, tmp_path):
    """Runs a script in `tmp_path`, and returns how often each rank made each collective in Colligo."""

    def run(launcher, script, **variables):
        variables = {
            "PATH": f"{environment}/bin:{os.environ['PATH']}",
            "PYTHONDONTWRITEBYTECODE": "",  # The frameworks are installed without bytecode.
            "COLLIGO_TRACE": tmp_path / "trace",
            "GLOO_SOCKET_IFNAME": "absent",  # So that making a group of Gloo's fails.
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": 1,
            "HF_HUB_OFFLINE": 1,
            "HF_HOME": tmp_path / "huggingface",
            **variables,
        }
        isolated.start(["python", *launcher, SCRIPTS / script], env=variables, cwd=tmp_path).finish(timeout=600)
        calls = collections.defaultdict(collections.Counter)
        for trace in map(Path.read_text, (tmp_path / "trace").glob("*.trace")):
            rank = int(re.search(r"^process \S+ \S+ (\d+)", trace, re.M)[1])
            calls[rank].update(re.findall(r"^call \S+ \S+ \S+ \S+ ([a-z_]+)", trace, re.M))
        return calls

    return run


@pytest.fixture
def check_training(tmp_path):
    """Checks each rank's weights against one process's, and that each step made a `collective` in Colligo."""
    wanted = regression.train_alone()

    def check(calls, collective="all_reduce", name="weights"):
        for rank in RANKS:
            torch.testing.assert_close(torch.load(tmp_path / f"{name}{rank}.pt"), wanted)
            assert calls[rank][collective] >= regression.STEPS, calls

    return check


def test_accelerate(run, check_training):
    check_training(run(TORCHRUN, "with_accelerate.py", **REPLACE))


def test_trainer(run, check_training):
    check_training(run(COLLIGO_RUN, "with_trainer.py"))


def test_tensor_parallel_transformers(run, tmp_path):
    calls = run(COLLIGO_RUN, "with_tp_plan.py")
    for rank in RANKS:
        result = torch.load(tmp_path / f"logits{rank}.pt")
        torch.testing.assert_close(result["parallel"], result["alone"])
        assert calls[rank]["all_reduce"] >= 4, calls  # After the attention and the MLP, in each of two layers.


def test_lightning(run, check_training):
    check_training(run([], "with_lightning.py", **REPLACE))


def test_deepspeed_zero(run, check_training, environment):
    calls = run(COLLIGO_RUN, "with_deepspeed.py", DS_ACCELERATOR="cpu", TORCH_EXTENSIONS_DIR=environment / "extensions")
    for stage, collective in {1: "all_reduce", 2: "all_gather", 3: "reduce_scatter"}.items():
        check_training(calls, collective, f"stage{stage}-weights")


def test_ray_train(run, check_training):
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
    # Ray's sockets need a short path.
    check_training(run([], "with_ray.py", RAY_TMPDIR="/dev/shm", **on_loopback, **REPLACE))


def test_torchft_outlives_a_replica(run, check_training):
    calls = run([], "with_torchft.py", **REPLACE)
    check_training(calls)
    assert 2 in calls  # The replica that died had joined a group.
