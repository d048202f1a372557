"""Asynchronous calls, callbacks, threads, and who keeps what alive."""

import datetime
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from api_support import PATIENCE, DLPackOnly, on_ranks, open_descriptors
from waiting import eventually

import colligo


def held_back(world, start):
    """Calls `start()`; on rank 0 its call cannot complete before the second result is called."""
    if world.rank == 0:
        return start(), lambda: world.send(b"", 1, tag=99)
    world.recv(bytearray(), 0, tag=99)
    return start(), lambda: None


def test_a_wait_that_runs_out_fails_nothing():
    def rank_main(world):
        data = np.array([world.rank + 1])
        work, release = held_back(world, lambda: world.all_reduce_async(data))
        if world.rank == 0:
            assert (work.wait(0), work.wait(datetime.timedelta(milliseconds=30))) == (False, False)
            assert (work.test(), work.error) == (False, None)
        release()
        assert (work.wait(float("inf")), work.test(), work.error) == (True, True, None)
        return data[0]

    assert on_ranks(2, rank_main) == [3, 3]


def test_ten_thousand_calls_can_be_queued():
    def rank_main(world):
        data = np.arange(10_000).reshape(-1, 1) * (world.rank + 1)
        for work in [world.all_reduce_async(row) for row in data]:
            work.wait()
        np.testing.assert_array_equal(data.ravel(), np.arange(10_000) * 3)

    on_ranks(2, rank_main)


@pytest.mark.parametrize("lend", [lambda data: data, DLPackOnly], ids=["buffer", "dlpack"])
def test_a_dropped_send_keeps_its_array_until_delivery_and_no_longer(lend):
    def rank_main(world):
        if world.rank == 1:
            world.barrier()
            data = np.zeros(1 << 20, int)
            world.recv(data, 0)
            return np.array_equal(data, np.arange(1 << 20))
        data = np.arange(1 << 20)
        watcher = weakref.ref(data)
        world.send_async(lend(data), 1)
        del data
        kept = watcher() is not None
        world.barrier()
        eventually(lambda: watcher() is None)
        return kept

    assert on_ranks(2, rank_main) == [True, True]


def test_a_bytearray_cannot_move_during_a_call_but_can_right_after():
    def rank_main(world):
        data = bytearray([1])
        work, release = held_back(world, lambda: world.all_reduce_async(data))
        with pytest.raises(BufferError):
            data.append(0)
        release()
        work.wait()
        for _ in range(200):
            data.append(1)
            world.broadcast(data)
            data.append(1)
            world.broadcast_async(data).wait()
        return len(data), data[0]

    assert on_ranks(2, rank_main) == [(401, 2)] * 2


def test_callbacks_run_in_order_and_may_make_calls():
    def rank_main(world):
        data, seen = np.array([world.rank + 1]), []

        def double():
            seen.append(data[0])
            world.all_reduce_async(data).then(lambda: seen.append(data[0])).wait()

        work, release = held_back(world, lambda: world.all_reduce_async(data))
        last = work.then(double).then(lambda: seen.append("last"))
        release()
        last.wait()
        return seen

    assert on_ranks(2, rank_main) == [[3, 6, "last"]] * 2


def test_a_callbacks_exception_is_raised_as_itself_and_spares_the_group():
    def rank_main(world):
        error = KeyError("mine")

        def fail():
            raise error

        work, release = held_back(world, world.barrier_async)
        last = work.then(fail).then(lambda: pytest.fail("ran after a failure"))
        release()
        for _ in range(2):
            with pytest.raises(KeyError) as caught:
                last.wait()
            assert caught.value is error
            assert caught.traceback[-1].name == "fail"
        assert (last.error, work.error, world.error) == (error, None, None)
        world.barrier()

    on_ranks(2, rank_main)


def test_when_done_sees_a_failure_and_then_does_not():
    def rank_main(world):
        seen = []
        work = world.all_reduce_async(np.zeros(world.rank + 1))
        with pytest.raises(colligo.Mismatch):
            work.then(lambda: seen.append("then")).wait()
        work.when_done(lambda done: seen.append(type(done.error))).wait()
        return seen

    assert on_ranks(2, rank_main) == [[colligo.Mismatch]] * 2


def test_waits_release_the_gil_and_groups_work_from_several_threads():
    def rank_main(world):
        groups = [world.subgroup([0, 1]) for _ in range(3)]

        def total(index):
            data = np.arange(2000) * (index + world.rank)
            for _ in range(20):
                groups[index].all_reduce(data, "max")
            return data[1]

        # The ranks start in opposite orders, so each one's first call waits for the other's last thread.
        with ThreadPoolExecutor(3) as pool:
            return sorted(pool.map(total, [2, 1, 0] if world.rank else [0, 1, 2]))

    assert on_ranks(2, rank_main) == [[1, 2, 3]] * 2


def test_a_group_that_is_dropped_finishes_calls_that_need_python():
    def rank_main(world):
        data = np.array([world.rank + 2])
        world.subgroup([0, 1]).all_reduce_async(data, colligo.Reduction.custom(np.multiply, int))
        return data[0]

    assert on_ranks(2, rank_main) == [6, 6]


def test_a_callback_may_drop_the_last_reference_to_its_group():
    def rank_main(world):
        groups, done = [world.subgroup([0, 1])], threading.Event()
        work, release = held_back(world, groups[0].barrier_async)
        work.then(lambda: (groups.clear(), done.set()))
        del work
        release()
        return done.wait(PATIENCE)

    assert on_ranks(2, rank_main) == [True, True]


def test_groups_that_are_dropped_leak_nothing():
    def rank_main(world):
        def cycle():
            group = world.subgroup([1, 0])
            group.all_reduce_async(np.zeros(3)).when_done(lambda work: None).wait()
            return weakref.ref(group)

        first = cycle()
        eventually(lambda: first() is None)
        before = open_descriptors()
        watchers = [cycle() for _ in range(50)]
        eventually(lambda: not any(watcher() for watcher in watchers) and open_descriptors() <= before)

    on_ranks(2, rank_main)
