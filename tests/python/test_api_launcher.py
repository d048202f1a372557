"""The `launcher` decorator, the command and the example."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from api_support import PATIENCE, is_running, outcomes
from waiting import eventually

import colligo
from colligo import _paths


def test_each_call_returns_the_ranks_results_in_order():
    @colligo.launcher(3, backend="shm")
    def scaled(count, *, by):
        """Its documentation."""
        data = np.arange(count) * by * (colligo.get_rank() + 1)
        colligo.WORLD.all_reduce(data)
        return colligo.get_rank(), colligo.get_backend(), data

    for count in (2, 500_000):  # The second is more than a pipe holds.
        for expected_rank, (rank, backend, data) in enumerate(scaled(count, by=2)):
            assert (rank, backend) == (expected_rank, "shm")
            np.testing.assert_array_equal(data, np.arange(count) * 12)
    assert (scaled.__name__, scaled.__doc__, colligo.is_distributed()) == ("scaled", "Its documentation.", False)


def test_a_rank_may_launch_a_job_of_its_own():
    inner = colligo.launcher(3)(colligo.get_rank)
    outer = colligo.launcher(2)(lambda: (inner(), colligo.group_barrier(), colligo.get_world_size()))
    assert outer() == [([0, 1, 2], None, 2)] * 2


@pytest.mark.parametrize("others", [colligo.group_barrier, lambda: time.sleep(10 * PATIENCE)])
def test_the_first_failure_is_raised_with_its_traceback_and_ends_the_others(others):
    @colligo.launcher(3)
    def goes_wrong():
        if colligo.get_rank() != 1:
            return others()
        colligo.WORLD.abort()  # So the others may well report first.
        raise KeyError("the bug")

    with pytest.raises(KeyError, match="the bug") as caught:
        goes_wrong()
    assert "on rank 1" in str(caught.value.__cause__)
    assert "in goes_wrong" in str(caught.value.__cause__)
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("colligo-rank")]


def raise_unpicklable():
    raise ValueError(threading.Lock())


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9"),
        (lambda: os._exit(3), "status 3"),
        (lambda: sys.exit(4), "SystemExit: 4"),
        (raise_unpicklable, "ValueError: <unlocked"),
    ],
)
def test_a_rank_that_ends_without_a_usable_exception_is_named(end, words):
    with pytest.raises(colligo.Error, match=f"rank 1 .*{words}") as caught:
        colligo.launcher(2)(lambda: end() if colligo.get_rank() == 1 else colligo.group_barrier())()
    assert caught.value.culprits == [1]


def test_a_result_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="pickle"):
        colligo.launcher(1)(threading.Lock)()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_rank_outlives_the_caller(number, tmp_path):
    @colligo.launcher(2)
    def stay():
        (tmp_path / str(os.getpid())).touch()
        colligo.group_barrier()
        if colligo.get_rank() == 0:
            os.kill(os.getppid(), number)
        time.sleep(10 * PATIENCE)

    [end] = outcomes(1, lambda _: (signal.signal(signal.SIGINT, signal.default_int_handler), stay()))
    assert end == -number or isinstance(end, KeyboardInterrupt)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(("error", "n"), [(ValueError, 0), (TypeError, "2"), (TypeError, print)])
def test_the_number_of_ranks_is_checked(error, n):
    with pytest.raises(error, match="n must be"):
        colligo.launcher(n)


def colligo_command(*args):
    command = [sys.executable, "-m", "colligo", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_the_command_becomes_the_native_program_with_default_signals():
    script = "readlink /proc/$PPID/exe; grep SigIgn /proc/self/status; exit 7"
    result = colligo_command("run", "-n", 1, "sh", "-c", script)
    program, ignored_by_rank = result.stdout.splitlines()
    assert (result.returncode, Path(program)) == (7, _paths.COMMAND.resolve())
    assert int(ignored_by_rank.split()[-1], 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1) == 0


def test_the_commands_help_lists_every_subcommand():
    result = colligo_command("--help")
    assert result.returncode == 0
    assert {"run", "bench", "build-torch"} <= set(result.stdout.split())


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_example_agrees_with_one_process(ranks):
    result = colligo_command(
        "run", "-n", ranks, sys.executable, Path(__file__).parents[2] / "examples/python/kmeans.py"
    )
    assert result.returncode == 0, result.stderr
    assert f"{ranks} rank(s) agree with one process" in result.stdout


@pytest.mark.parametrize(("ranks", "grid"), [(1, "1 x 1"), (6, "2 x 3")])
def test_the_halo_exchange_agrees_with_one_process(ranks, grid):
    example = Path(__file__).parents[2] / "examples/python/halo_exchange.py"
    result = colligo_command("run", "-n", ranks, sys.executable, example)
    assert result.returncode == 0, result.stderr
    assert f"{grid} tiles agree with one process" in result.stdout


@pytest.mark.parametrize("ending", ["return", "exit", "thread", "raise"])
def test_a_forked_process_finishes_its_calls_unless_it_fails(tmp_path, ending):
    data = np.arange(3_000_000)  # More than a mailbox holds.
    kept = []

    def join(rank):
        kept.append(colligo.init(rank=rank, size=2, store=colligo.file_store(tmp_path / "store"), timeout=PATIENCE))
        return kept[0]

    def send_late(world):
        time.sleep(0.1)
        world.send_async(data, 1)

    def sender():
        world = join(0)
        if ending == "thread":
            return threading.Thread(target=send_late, args=[world]).start()
        world.send_async(data, 1)
        if ending != "return":
            raise SystemExit if ending == "exit" else ValueError

    def rank_main(_):
        process = multiprocessing.get_context("fork").Process(target=sender)
        process.start()
        world = join(1)
        process.join(PATIENCE if ending == "raise" else 0.5)
        world.recv(received := np.empty_like(data), 0)
        return np.array_equal(received, data)

    (outcome,) = outcomes(1, rank_main)
    assert isinstance(outcome, colligo.PeerLost) if ending == "raise" else outcome is True
