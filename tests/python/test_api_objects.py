"""The calls that move Python objects."""

import concurrent.futures
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from api_support import on_ranks

import colligo


def sample(seed):
    """Seeds differ in the number of large arrays, and in whether the pickle fits in a message's head."""
    random = np.random.default_rng(seed)
    arrays = [random.random((100 + seed, 90)).T for _ in range(seed % 3)]
    return {"seed": seed, "text": "é" * (seed % 2) * 5000, "arrays": [*arrays, random.random(3)]}


def test_objects_arrive_by_every_call():
    def rank_main(world):
        rank = world.rank
        everyone = [sample(seed) for seed in range(3)]
        np.testing.assert_equal(world.all_gather_object(sample(rank)), everyone)
        for root in range(3):
            got = world.broadcast_object(sample(rank), root)
            np.testing.assert_equal(got, sample(root))
            assert got["arrays"][0].flags.writeable
            np.testing.assert_equal(world.gather_object(sample(rank), root), everyone if rank == root else None)
            np.testing.assert_equal(world.scatter_object(everyone if rank == root else None, root), sample(rank))
        assert world.all_gather_object(None) == [None] * 3
        for seed in range(6):
            if rank == 0:
                world.send_object(sample(seed), 2, tag=seed)
            elif rank == 2:
                np.testing.assert_equal(world.recv_object(tag=None), sample(seed))

    on_ranks(3, rank_main)


def test_a_large_array_is_not_copied_through_the_pickle():
    def rank_main(world):
        data = np.arange(1_000_000.0)
        peaks = []
        for move in (
            world.broadcast_object,
            lambda obj: world.recv_object() if world.rank else world.send_object(obj, 1),
        ):
            tracemalloc.start()
            move({"data": data})
            peaks.append(round(tracemalloc.get_traced_memory()[1] / data.nbytes))
            tracemalloc.stop()
        return peaks

    assert on_ranks(2, rank_main) == [[0, 0], [1, 1]]


def test_threads_do_not_take_each_others_parts():
    def rank_main(world):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            if world.rank == 0:
                return list(pool.map(lambda seed: world.send_object(sample(seed), 1), range(24)))
            got = sorted(pool.map(lambda _: world.recv_object(), range(24)), key=lambda obj: obj["seed"])
        return np.testing.assert_equal(got, [sample(seed) for seed in range(24)])

    on_ranks(2, rank_main)


def test_an_object_that_cannot_be_pickled_is_an_error_on_every_rank_that_takes_part():
    def rank_main(world):
        obj = threading.Lock() if world.rank == 1 else world.rank
        for call in [
            lambda: world.broadcast_object(obj, 1),
            lambda: world.all_gather_object(obj),
            lambda: world.gather_object(obj),
            lambda: world.scatter_object([0, obj], 1),
            lambda: world.scatter_object([0], 1),
            lambda: world.send_object(obj, 0) if world.rank else world.recv_object(),
        ]:
            with pytest.raises(colligo.InvalidArgument) as caught:
                call()
            assert caught.value.culprits == [1]
            assert (caught.value.__cause__ is not None) == (world.rank == 1)
            assert world.all_gather_object(world.rank) == [0, 1]

    on_ranks(2, rank_main)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_failure_to_unpickle_is_local():
    def rank_main(world):
        if world.rank == 0:
            world.broadcast_object([Unloadable(), sample(2)])
        else:
            with pytest.raises(ValueError, match="no number"):
                world.broadcast_object()
        return world.all_gather_object(world.rank)

    assert on_ranks(2, rank_main) == [[0, 1]] * 2


@pytest.mark.parametrize(
    "odd_call",
    [
        lambda world: world.broadcast_object(0, 1),
        lambda world: world.broadcast_object(0, "root"),
        lambda world: world.gather_object(0),
        lambda world: world.all_reduce(np.zeros(2, int)),
    ],
)
def test_an_object_collective_matches_only_its_like(odd_call):
    def rank_main(world):
        with pytest.raises(colligo.Mismatch) as caught:
            odd_call(world) if world.rank == 1 else world.broadcast_object(0)
        return caught.value.culprits

    assert on_ranks(3, rank_main) == [[1]] * 3


def test_a_plain_message_is_never_unpickled():
    def rank_main(world):
        world.send(pickle.dumps(list(range(50))), 0)
        with pytest.raises(colligo.InvalidArgument, match="not from send_object"):
            world.recv_object()

    on_ranks(1, rank_main)
