"""Ranks that are started by hand, where only a port tells one job from another."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from launching import PATIENCE

SUM = """
import array, colligo, os
data = array.array("i", [3 + int(os.environ["RANK"])])
colligo.init(device_type="cpu").all_reduce(data)
assert data[0] == 7
"""
SPAWN = """
import colligo, multiprocessing, os
def rank(number):
    os.chdir("/")
    colligo.init(rank=number, size=2, device_type="cpu").barrier()
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=rank, args=(1,))
    child.start()
    rank(0)
    child.join()
"""


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.fixture
def by_hand(port, tmp_path, root):
    """Runs a rank for each command, and returns each one's status and errors."""

    def by_hand(*commands, **variables):
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "COLLIGO_TIMEOUT": str(PATIENCE)}
        job["LD_LIBRARY_PATH"] = str(root / "build/lib")  # For the copies of a program.
        ranks = [
            subprocess.Popen(
                command,
                env={**os.environ, **job, "COLLIGO_TOKEN": "", "RANK": str(rank), **variables},
                cwd=tmp_path,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank, command in enumerate(commands)
        ]
        errors = [rank.communicate()[1] for rank in ranks]
        return [(rank.returncode, text) for rank, text in zip(ranks, errors, strict=True)]

    return by_hand


@pytest.fixture
def script(tmp_path):
    def script(path, text=SUM):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
        return [sys.executable, path]

    return script


def assert_refused(results, *names):
    for status, errors in results:
        assert status == 1
        assert all(words in errors for words in ["ranks run different programs", "COLLIGO_TOKEN", *names]), errors


def assert_joined(results):
    assert [status for status, _ in results] == [0] * len(results), results


def test_scripts_with_other_names_or_contents_are_refused(by_hand, script):
    assert_refused(by_hand(script("train.py"), script("evaluate.py")), "rank 0: train.py", "rank 1: evaluate.py")
    assert_refused(by_hand(script("a/main.py"), script("b/main.py", SUM + "print()")))
    assert_refused(by_hand([sys.executable, "-c", SUM, "x"], [sys.executable, "-c", SUM + "print()", "x"]))


def test_executables_with_other_names_or_contents_are_refused(by_hand, init_again, tmp_path, port):
    renamed = shutil.copy(init_again, tmp_path / "renamed")
    assert_refused(by_hand([init_again], [renamed]), "rank 1: renamed")
    assert_refused(by_hand(*([program, "0", "127.0.0.1", port] for program in (init_again, renamed))))
    namesake = shutil.copy(init_again.with_name("desert"), tmp_path / "init_again")
    results = by_hand([init_again], [namesake, "leave"])
    assert "different programs" in results[0][1]


def test_one_program_joins_from_any_folder_with_any_arguments(by_hand, script, init_again, tmp_path):
    assert_joined(by_hand([*script("a/train.py"), "--rank=0"], [*script("b/train.py"), "other.py"]))
    assert_joined(by_hand(script("train.py"), [sys.executable, "-u", "-m", "train"]))
    assert_joined(by_hand(*([sys.executable, "-c", f"{SUM}rank = {rank}", "x" * rank] for rank in (0, 1))))
    assert_joined(by_hand([init_again, "1"], [shutil.copy(init_again, tmp_path), "2"]))


@pytest.mark.parametrize("start", [["job/__main__.py"], ["-m", "job"]])
def test_a_parent_joins_the_process_that_it_spawns(by_hand, script, start):
    head, main = SPAWN.split("if __name__")
    script("job/__init__.py", head)
    script("job/__main__.py", "from job import *\nif __name__" + main)
    assert_joined(by_hand([sys.executable, *start], PYTHONPATH=os.pathsep.join([".", *sys.path])))


@pytest.mark.parametrize("variable", ["COLLIGO_TOKEN", "TORCHELASTIC_RUN_ID"])
def test_a_token_or_a_launcher_joins_different_programs(by_hand, script, variable):
    assert_joined(by_hand(script("train.py"), script("evaluate.py"), **{variable: "shared"}))


@pytest.mark.parametrize(
    "text",
    [SUM, "import torch.distributed as d; d.init_process_group('colligo'); d.barrier()"],
    ids=["python", "torch"],
)
def test_launchers_that_share_only_a_port(by_hand, script, colligo_command, port, text):
    run = [colligo_command, "run", "--nnodes=2", "--nproc-per-node=1", f"--master=127.0.0.1:{port}"]
    jobs = [[*run, f"--node-rank={node}", *script(name, text)] for node, name in enumerate(["train.py", "other.py"])]
    assert "ranks run different programs" in "".join(errors for _, errors in by_hand(*jobs))
    assert_joined(by_hand(*jobs, COLLIGO_TOKEN="shared"))
