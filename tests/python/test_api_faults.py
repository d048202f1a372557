"""Errors, signals, forks, and the end of the interpreter."""

import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import pytest
from api_support import PATIENCE, on_ranks, outcomes, run_script

import colligo

ERRORS = [colligo.Error, colligo.InvalidArgument, colligo.Mismatch, colligo.PeerLost, colligo.Timeout, colligo.Aborted]
ERRORS += [colligo.Unresponsive]


@pytest.mark.parametrize("kind", ERRORS)
def test_errors_survive_pickling(kind):
    copy = pickle.loads(pickle.dumps(kind("what happened", [1, 3])))
    assert (type(copy), str(copy), copy.culprits) == (kind, "what happened", [1, 3])
    assert isinstance(copy, colligo.Error)


def test_a_mismatch_names_the_rank_and_fails_the_group():
    def rank_main(world):
        with pytest.raises(colligo.Mismatch, match=r"float32\[5\]") as first:
            world.all_reduce(np.zeros(5 if world.rank == 2 else 4, "f4"))
        with pytest.raises(colligo.Mismatch):
            world.barrier()
        return first.value.culprits, world.error.culprits

    assert on_ranks(3, rank_main) == [([2], [2])] * 3


def test_a_killed_rank_is_named_on_every_survivor(tmp_path):
    def rank_main(rank):
        world = colligo.init(rank=rank, size=3, store=colligo.file_store(tmp_path / "store"))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.all_reduce(np.zeros(4))

    first, killed, last = outcomes(3, rank_main)
    assert killed == -signal.SIGKILL
    assert [(type(error), error.culprits) for error in (first, last)] == [(colligo.PeerLost, [1])] * 2


def test_a_timeout_names_the_late_rank():
    def rank_main(world):
        if world.rank == 0:
            with pytest.raises(TimeoutError) as caught:
                world.barrier(timeout=0.05)
            assert (type(caught.value), caught.value.culprits) == (colligo.Timeout, [1])
            given_up.set()
        assert given_up.wait(PATIENCE)  # In a call, rank 1 would be part of a cycle.

    given_up = multiprocessing.get_context("fork").Event()
    on_ranks(2, rank_main)


def test_abort_reaches_every_rank_with_its_reason():
    def rank_main(world):
        if world.rank == 1:
            world.abort("out of patience: 100% {é}")
        with pytest.raises(colligo.Aborted, match=r"out of patience: 100% \{é\}") as caught:
            world.barrier()
        return caught.value.culprits

    assert on_ranks(2, rank_main) == [[1], [1]]


def signal_soon(number=signal.SIGINT):
    threading.Timer(0.05, os.kill, (os.getpid(), number)).start()


def wait_behind_another_call(group):
    group.barrier_async()
    group.all_reduce(np.zeros(4))


@pytest.mark.parametrize(
    "wait",
    [
        lambda group: group.all_reduce(np.zeros(4)),
        lambda group: group.barrier_async().wait(),
        lambda group: group.barrier_async().then(print).wait(),
        wait_behind_another_call,
        lambda group: (group.barrier_async(), group.shutdown()),
        lambda group: group.recv(bytearray(1)),
        lambda group: group.recv_async(bytearray(1)).received(),
        lambda group: group.send(bytes(1 << 22), 1),
        lambda group: group.subgroup([0, 1]),
        lambda group: group.split(0),
        lambda group: group.store.get("never"),
        lambda group: group.store.wait("never"),
        lambda group: colligo.init(),
    ],
)
def test_ctrl_c_ends_a_wait(wait):
    def rank_main(world):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = world.subgroup([0, 1])
        if world.rank == 0:
            with pytest.raises(KeyboardInterrupt) as caught:
                signal_soon()
                wait(group)
            assert caught.value.__context__ is None
            group.abort()
        world.barrier(timeout=PATIENCE / 2)  # Before the wait would have ended by itself.

    on_ranks(2, rank_main)


def test_a_handler_that_returns_runs_during_a_wait_and_leaves_it_going():
    def rank_main(world):
        if world.rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: world.send(b"", 1))
            signal_soon(signal.SIGUSR1)
        else:
            world.recv(bytearray(), 0)
        data = np.array([world.rank + 1])
        world.all_reduce(data)
        return data[0]

    assert on_ranks(2, rank_main) == [3, 3]


PRELUDE = """
        import array, os, sys, threading, time
        import colligo
        from colligo import WORLD
        colligo.init_process_group(device_type="cpu", timeout=50)
"""


def test_calls_in_flight_at_exit_finish_with_their_callbacks():
    result = run_script(
        2,
        PRELUDE
        + """
        data = array.array("q", [WORLD.rank + 1] * 100_000)
        for _ in range(9):
            WORLD.all_reduce_async(data)
        WORLD.all_reduce_async(data).then(lambda: print(data[-1]))
        if WORLD.rank == 0:
            WORLD.recv_async(bytearray(1), tag=1)
            WORLD.send_async(bytes([7]) * (1 << 22), 1)
        else:
            message = bytearray(1 << 22)
            time.sleep(0.1)
            WORLD.recv(message, 0)
            print(message[-1])
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.split()) == ["1536", "1536", "7"]


def test_exit_is_clean_while_daemon_threads_use_the_library():
    result = run_script(
        2,
        PRELUDE
        + """
        def forever(call):
            while True:
                try:
                    call()
                except colligo.Error:
                    pass

        group = colligo.new_group([0, 1])
        data = bytearray(1000)
        for call in (
            lambda: WORLD.all_reduce(data),
            lambda: group.barrier_async().when_done(lambda work: time.sleep(0.001)).wait(),
            lambda: WORLD.recv(bytearray(1)),
            lambda: WORLD.store.wait("never", 0.001),
        ):
            threading.Thread(target=forever, args=(call,), daemon=True).start()
        time.sleep(0.05)
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_a_program_that_fails_does_not_wait_for_its_queued_calls():
    result = run_script(
        2,
        PRELUDE
        + """
        if WORLD.rank == 0:
            WORLD.barrier_async()
            raise KeyError("the bug")
        try:
            WORLD.recv(bytearray(1), 0, timeout=25)
        except colligo.PeerLost as error:
            print(error.culprits)
        """,
    )
    assert (result.returncode, result.stdout) == (1, "[0]\n")
    assert "KeyError: 'the bug'" in result.stderr


def test_a_forked_child_neither_uses_nor_harms_the_group():
    result = run_script(
        2,
        PRELUDE
        + """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        data, spare = array.array("i", [WORLD.rank + 1]), colligo.new_group([0, 1])
        work = WORLD.all_reduce_async(data).then(lambda: time.sleep(0.05))
        if (child := os.fork()) == 0:
            del spare
            try:
                WORLD.barrier()
            except colligo.Error as error:
                sys.exit(40 + colligo.get_rank() if "fork" in str(error) else 1)
            sys.exit(2)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        work.wait()
        spare.all_reduce(data)
        print(status, data[0])
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == ["40 6", "41 6"]
