"""Arrays that are not contiguous in C order."""

import math

import numpy as np
import pytest
from api_support import DLPackOnly, on_ranks

import colligo

GAP = -7


def values(seed, shape, dtype="f8"):
    return np.random.default_rng(seed).integers(0, 40, shape).astype(dtype)


def laid_out(data, layout):
    """A view that equals `data`, and the array around it, which is otherwise `GAP`."""
    rows, columns = data.shape
    whole = np.full((2 * rows + 1, 3 * columns + 1), GAP, data.dtype)
    view = [
        whole.reshape(-1)[: data.size].reshape(data.shape),
        whole.reshape(-1)[: data.size].reshape(data.shape, order="F"),
        whole[1::2, 1::3],
        whole[1 : rows + 1, 2 : columns + 2],
        whole[rows:0:-1, columns:0:-1],
    ][layout % 5]
    view[...] = data
    return view


def assert_holds(view, expected):
    np.testing.assert_array_equal(view, expected)
    assert np.count_nonzero(view.base == GAP) == view.base.size - view.size


@pytest.mark.parametrize("suffix", ["", "_async"])
@pytest.mark.parametrize(("dtype", "shape"), [("f8", (2, 3)), ("i1", (3, 5)), ("i2", (4, 1)), ("c16", (90, 70))])
def test_every_collective_takes_any_layout_on_any_rank(suffix, dtype, shape):
    def rank_main(world):
        def call(name, *args, **options):
            if work := getattr(world, name + suffix)(*args, **options):
                work.wait()

        rank, stacked = world.rank, (3 * shape[0], shape[1])
        own = slice(rank * shape[0], (rank + 1) * shape[0])
        small = [values(peer, shape, dtype) for peer in range(3)]
        large = [values(10 + peer, stacked, dtype) for peer in range(3)]
        for layout in range(rank, rank + 5):
            call("broadcast", data := laid_out(small[rank], layout), 1)
            assert_holds(data, small[1])
            call("all_reduce", data := laid_out(small[rank], layout))
            assert_holds(data, sum(small))
            call("scan", data := laid_out(small[rank], layout))
            assert_holds(data, sum(small[: rank + 1]))
            call("reduce", data := laid_out(small[rank], layout), 2, out=(out := laid_out(small[0], layout + 1)))
            assert_holds(data, small[rank])
            assert_holds(out, sum(small) if rank == 2 else small[0])
            call("all_gather", out := laid_out(large[0], layout + 2), data)
            assert_holds(out, np.concatenate(small))
            call("gather", blocks := [laid_out(small[0], layout + peer) for peer in range(3)], data, 1)
            for peer, block in enumerate(blocks):
                assert_holds(block, small[peer if rank == 1 else 0])
            call("scatter", data, many := laid_out(large[rank], layout + 1), 2)
            assert_holds(data, large[2][own])
            call("reduce_scatter", data, many)
            assert_holds(data, sum(large)[own])
            call("all_to_all", many, many)
            assert_holds(many, np.concatenate([theirs[own] for theirs in large]))
            call("all_reduce_coalesced", both := [laid_out(small[rank], layout), laid_out(large[rank], layout + 1)])
            assert_holds(both[0], sum(small))
            assert_holds(both[1], sum(large))

    on_ranks(3, rank_main)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, DLPackOnly])
@pytest.mark.parametrize("shape", [(2, 3), (300, 200)])
def test_a_message_goes_from_any_layout_to_any_other(wrap, shape):
    def rank_main(world):
        other = 1 - world.rank
        for turn in range(25):
            mine, theirs = values([turn, world.rank], shape, "f4"), values([turn, other], shape, "f4")
            sent, got = laid_out(mine, turn), laid_out(mine, turn // 5)
            if turn % 2:
                world.sendrecv(wrap(got), other, wrap(sent), other)
            else:
                colligo.wait_all([world.recv_async(wrap(got), other), world.send_async(wrap(sent), other)])
            assert_holds(got, theirs)

    on_ranks(2, rank_main)


@pytest.mark.parametrize("layout", range(5))
def test_a_short_message_fills_only_the_first_elements(layout):
    def rank_main(world):
        before = values(1, (3, 4))
        for receive in (world.recv, lambda data: world.recv_async(data).received()):
            world.send(np.arange(100.0, 106), 0)
            data = laid_out(before, layout)
            assert receive(data) == (0, 48)
            assert_holds(data, np.concatenate([np.arange(100.0, 106), before.flat[6:]]).reshape(3, 4))

    on_ranks(1, rank_main)


def test_an_input_may_repeat_its_elements():
    def rank_main(world):
        world.all_reduce(np.broadcast_to(np.arange(3) + world.rank, (2, 3)), out=(out := np.zeros((2, 3), int)))
        return out.tolist()

    assert on_ranks(2, rank_main) == [[[1, 3, 5]] * 2] * 2


def test_ranks_compare_shapes_and_not_layouts():
    def rank_main(world):
        data = np.zeros((2, 3))
        with pytest.raises(colligo.Mismatch) as caught:
            world.all_reduce(data.T if world.rank == 1 else data)
        return caught.value.culprits

    assert on_ranks(3, rank_main) == [[1]] * 3


def test_queued_collectives_see_each_others_results():
    def rank_main(world):
        data = values(world.rank, (4, 4))
        if world.rank == 1:  # Arrives only when rank 0 has queued all of its calls.
            world.recv(bytearray(), 0)
        for view in (data, data[:, 1], data.T, data, data[::2]):
            world.all_reduce_async(view)
        if world.rank == 0:
            world.send(b"", 1)
        world.all_reduce(data[:, 2])
        return data

    expected = 4 * (values(0, (4, 4)) + values(1, (4, 4)))
    for view in (expected[:, 1], expected[::2], expected[:, 2]):
        view *= 2
    for result in on_ranks(2, rank_main):
        np.testing.assert_array_equal(result, expected)


def test_a_call_is_refused_exactly_if_it_shares_memory_with_a_recv_in_flight():
    def rank_main(world):
        random = np.random.default_rng(0)
        whole = np.zeros((6, 5, 4))

        def any_view():
            cuts = [slice(random.integers(n), None, random.choice([1, 1, 2, 3, -1, -2])) for n in whole.shape]
            return whole[tuple(cuts[: random.integers(1, 4)])].transpose(random.choice([[0, 1, 2], [2, 0, 1]]))

        refusals = 0
        for _ in range(400):
            pending, view = any_view(), any_view()
            work = world.recv_async(pending, 0)
            if np.shares_memory(pending, view):
                refusals += 1
                for call in (world.all_reduce, lambda data: world.send(data, 0, tag=1)):
                    with pytest.raises(colligo.InvalidArgument, match="in flight"):
                        call(view)
            else:
                world.all_reduce(view)
            world.send(np.zeros(math.prod(pending.shape)), 0)
            work.wait()
            world.all_reduce(view)
        return refusals

    assert 100 < on_ranks(1, rank_main)[0] < 350


def test_a_message_may_not_use_what_a_collective_in_flight_writes():
    def rank_main(world):
        data = np.ones((3, 3))
        if world.rank == 1:
            world.recv(np.zeros(3), 0)
        work = world.all_reduce_async(data[:2])
        if world.rank == 0:
            with pytest.raises(colligo.InvalidArgument, match="in flight"):
                world.send(data[:, 0], 1)
            world.send(data[2, ::-1], 1)
        work.wait()
        return data[:, 0].tolist()

    assert on_ranks(2, rank_main) == [[2, 2, 1]] * 2


@pytest.mark.parametrize("start", [colligo.Group.recv_async, colligo.Group.all_reduce_async])
def test_a_failed_call_raises_its_own_error_and_writes_nothing(start):
    def rank_main(world):
        if world.rank == 1:
            return world.abort("on purpose")
        data = laid_out(values(0, (3, 4)), 2)
        with pytest.raises(colligo.Aborted, match="on purpose"):
            start(world, data).wait()
        return assert_holds(data, values(0, (3, 4)))

    on_ranks(2, rank_main)
