"""Only Python's threads count as able to break a deadlock."""

import ctypes
import threading
import time

import numpy as np
import pytest
from api_support import on_ranks

import colligo


def receive(world):
    world.recv(np.zeros(1), 1 - world.rank)


def receive_beside_a_native_thread(world):
    libc = ctypes.CDLL(None)
    assert libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sleep, ctypes.c_void_p(1000)) == 0
    receive(world)


def receive_in_a_callback(world):
    callback = world.recv_async(np.zeros(1), world.rank, tag=1).then(lambda: receive(world))
    world.send(np.zeros(1), world.rank, tag=1)
    callback.wait()


def mix_a_collective_and_a_message(world):
    world.all_reduce_async(np.zeros(100_000)).wait() if world.rank else receive(world)


@pytest.mark.parametrize(
    "wait", [receive, receive_beside_a_native_thread, receive_in_a_callback, mix_a_collective_and_a_message]
)
def test_a_deadlock_is_an_error_without_waiting_for_the_timeout(wait):
    def rank_main(world):
        with pytest.raises(colligo.Timeout, match="deadlock of ranks 0-1") as caught:
            wait(world)
        return caught.value.culprits

    assert on_ranks(2, rank_main) == [[0, 1]] * 2


def test_another_python_thread_may_break_a_cycle():
    def rank_main(world):
        got = np.zeros(1)
        if world.rank == 1:
            threading.Timer(4, world.send, [np.array([5.0]), 0]).start()
        world.recv(got, 1 - world.rank)
        if world.rank == 0:
            world.send(got + 1, 1)
        return got[0]

    assert on_ranks(2, rank_main) == [5, 6]


def test_the_groups_timeout_runs_only_while_a_thread_waits():
    def rank_main(world):
        group = colligo.init(rank=world.rank, size=2, store=colligo.get_store(), timeout=2)
        stop = np.zeros(1)
        standing = group.recv_async(stop, 1 - group.rank)
        time.sleep(3)
        group.send(np.array([10.0 + group.rank]), 1 - group.rank)
        standing.wait()
        return stop[0]

    assert on_ranks(2, rank_main) == [11, 10]
