"""sendrecv, NO_RANK, wildcards, probes and waits for several calls."""

import pickle

import numpy as np
import pytest
from api_support import on_ranks

import colligo
from colligo import NO_RANK


@pytest.mark.parametrize("count", [1, 500_000])
def test_sendrecv_shifts_around_a_ring_and_along_a_line(count):
    def rank_main(world):
        rank, got = world.rank, np.zeros(count, int)
        received = world.sendrecv(got, (rank - 1) % 3, np.arange(count) + rank, (rank + 1) % 3, tag=5)
        assert (received, received.tag) == (((rank - 1) % 3, 8 * count), 5)
        np.testing.assert_array_equal(got, np.arange(count) + (rank - 1) % 3)

        source, destination = [1, 2, NO_RANK][rank], [NO_RANK, 0, 1][rank]
        received = world.sendrecv(got, source, np.arange(count) + 10 * rank, destination)
        assert received == (source, 0 if rank == 2 else 8 * count)
        np.testing.assert_array_equal(got, np.arange(count) + [10, 20, 1][rank])

    on_ranks(3, rank_main)


def test_every_message_call_with_no_rank_does_nothing():
    def rank_main(world):
        data = bytearray(b"kept")
        world.send(data, NO_RANK)
        world.send_object(data, NO_RANK)
        assert world.send_async(data, NO_RANK).test()
        assert world.try_probe(tag=None) is None
        assert world.recv_object(NO_RANK) is None
        return data, {
            world.recv(data, NO_RANK),
            world.recv_async(data, NO_RANK).received(),
            world.sendrecv(data, NO_RANK, b"", NO_RANK),
            world.probe(NO_RANK),
            world.try_probe(NO_RANK),
        }

    assert on_ranks(1, rank_main) == [(b"kept", {(NO_RANK, 0)})]


def test_a_probe_sizes_a_recv_of_any_tag():
    def rank_main(world):
        if world.rank == 1:
            for tag in (9, 0, -(2**40)):
                world.send(b"x" * (tag % 7 + 1), 0, tag=tag)
            return None
        seen = []
        for _ in range(3):
            source, nbytes = found = world.probe(tag=None)
            assert world.try_probe(1, tag=found.tag) == found
            received = world.recv_async(bytearray(nbytes), source, tag=None).received()
            assert received == found and pickle.loads(pickle.dumps(received)).tag == found.tag
            seen.append((source, nbytes, found.tag))
        return seen

    assert on_ranks(2, rank_main)[0] == [(1, tag % 7 + 1, tag) for tag in (9, 0, -(2**40))]


def test_wrong_arguments_are_refused():
    def rank_main(world):
        data = bytearray(2)
        for error, words, call in [
            (TypeError, "tag", lambda: world.send(data, 0, tag=None)),
            (TypeError, "tag", lambda: world.sendrecv(data, 0, b"ab", 0, tag=None)),
            (ValueError, "destination", lambda: world.sendrecv(data, 0, b"ab", -1)),
            (ValueError, "source", lambda: world.probe(-2)),
            (ValueError, "overlap", lambda: world.sendrecv(data, 0, data, 0)),
            (ValueError, "at least one", lambda: colligo.wait_any([])),
            (TypeError, "colligo.Work", lambda: colligo.wait_all([None])),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert world.error is None

    on_ranks(1, rank_main)


def test_wait_any_finds_the_complete_call_and_wait_all_outlasts_an_error():
    def rank_main(world):
        if world.rank == 1:
            world.send(b"second", 0, tag=2)
            world.barrier()
            world.send(b"too long", 0, tag=0)
            return world.send(b"first!", 0, tag=1)
        buffers = [bytearray(6) for _ in range(3)]
        works = [world.recv_async(data, 1, tag=tag) for tag, data in enumerate(buffers)]
        assert colligo.wait_any(works) == 2
        world.barrier()
        with pytest.raises(colligo.InvalidArgument):
            colligo.wait_all(iter(works))
        for data in buffers:
            data.extend(b".")  # The calls have released their arrays.
        return buffers[1:]

    assert on_ranks(2, rank_main)[0] == [b"first!.", b"second."]
