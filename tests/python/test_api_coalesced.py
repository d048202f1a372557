"""Lists of arrays as one collective."""

import numpy as np
import pytest
from api_support import DLPackOnly, on_ranks

import colligo


def arrays_of(rank):
    random = np.random.default_rng(rank)
    shapes = [(3, "f4"), (0, "f4"), (5, "f4"), (7, "i2"), (100_000, "f8"), ((2, 2), "f8")]
    return [random.integers(-99, 99, shape).astype(dtype) for shape, dtype in shapes]


@pytest.mark.parametrize(("op", "reference"), [("sum", np.sum), ("min", np.min)])
def test_each_array_is_reduced(op, reference):
    def rank_main(world):
        now, later = arrays_of(world.rank), arrays_of(world.rank)
        work = world.all_reduce_coalesced_async([DLPackOnly(array) for array in later], op)
        world.all_reduce_coalesced([], op)
        world.all_reduce_coalesced(tuple(now), op)
        work.wait()
        return now + later

    wanted = [reference(column, axis=0) for column in zip(*map(arrays_of, range(3)), strict=True)]
    for arrays in on_ranks(3, rank_main):
        assert all(np.array_equal(got, want) for got, want in zip(arrays, 2 * wanted, strict=True))


def test_a_list_takes_one_call_number_and_each_array_is_compared():
    def rank_main(world):
        world.all_reduce_coalesced(arrays_of(world.rank))
        with pytest.raises(colligo.Mismatch, match="call 2: ranks disagree") as caught:
            world.all_reduce_coalesced([np.ones(count) for count in ([5, 3] if world.rank == 2 else [3, 5])])
        return caught.value.culprits

    assert [list(culprits) for culprits in on_ranks(3, rank_main)] == [[2]] * 3


def test_bad_arguments_are_refused_by_name_and_the_group_lives_on():
    def rank_main(world):
        good = np.array([world.rank + 1.0])
        for reason, arguments in {
            "arrays must be a list or a tuple": [good],
            r"arrays\[1\] is read-only": [[good, b"text"]],
            "overlaps": [[good, good]],
            "unknown op": [[good], "total"],
            "bit_or is not defined for float64": [[np.ones(1, int), good], "bit_or"],
        }.items():
            with pytest.raises(colligo.InvalidArgument, match=reason):
                world.all_reduce_coalesced(*arguments)
        world.all_reduce_coalesced([good])
        return good.item()

    assert on_ranks(2, rank_main) == [3, 3]


def test_a_refusal_on_one_rank_is_a_mismatch_on_the_others():
    def rank_main(world):
        with pytest.raises(colligo.Mismatch):
            world.all_reduce_coalesced([np.ones(4), np.ones(4)[:: world.rank + 1]])

    on_ranks(2, rank_main)
