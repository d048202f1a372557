"""scan, and reductions of scalars."""

import functools

import numpy as np
import pytest
from api_support import on_ranks

import colligo


def tree(terms, combine):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return combine(tree(terms[:half], combine), tree(terms[half:], combine))


@pytest.mark.parametrize("count", [0, 3, 20_003])
@pytest.mark.parametrize("ranks", [1, 5])
def test_a_scan_has_the_bits_of_the_fixed_tree(ranks, count):
    inputs = [np.random.default_rng(rank).normal(size=count).astype("f4") for rank in range(ranks)]

    def rank_main(world):
        rank, out = world.rank, np.full(count, 9, "f4")
        world.scan(inputs[rank], out=out, exclusive=True)
        np.testing.assert_array_equal(out, tree(inputs[:rank], np.add) if rank else np.zeros(count))
        world.scan(inputs[rank], colligo.Reduction.premul_sum(rank + 2), out=out)
        np.testing.assert_array_equal(out, tree([inputs[r] * (r + 2) for r in range(rank + 1)], np.add))
        data = inputs[rank].copy()
        works = [world.scan_async(data), world.all_reduce_async(data, "max", out=out)]
        colligo.wait_all(works)
        prefixes = [tree(inputs[: r + 1], np.add) for r in range(ranks)]
        np.testing.assert_array_equal(data, prefixes[rank])
        np.testing.assert_array_equal(out, np.max(prefixes, axis=0))

    on_ranks(ranks, rank_main)


@pytest.mark.parametrize("count", [1, 1001])
def test_a_custom_scan_keeps_rank_order_and_has_no_identity(count):
    inputs = [np.random.default_rng(rank).integers(-5, 5, (count, 3, 3)) for rank in range(4)]

    def rank_main(world):
        data = inputs[world.rank].copy()
        world.scan(data, colligo.Reduction.custom(np.matmul, (int, (3, 3))), exclusive=True)
        np.testing.assert_array_equal(data, functools.reduce(np.matmul, inputs[: max(world.rank, 1)]))

    on_ranks(4, rank_main)


def test_rank_0_of_an_exclusive_scan_gets_the_identity():
    def rank_main(world):
        for dtype in map(np.dtype, "?bhilBHILefdFD"):
            identities = {"sum": 0, "product": 1}
            if dtype.kind == "f":
                identities |= {"min": np.inf, "max": -np.inf}
            if dtype.kind in "iu":
                limits = np.iinfo(dtype)
                identities |= {"min": limits.max, "max": limits.min, "bit_and": ~dtype.type(0), "bit_xor": 0}
            if dtype.kind == "b":
                identities |= {"min": 1, "max": 0, "bit_and": 1, "bit_or": 0}
            for op, identity in identities.items():
                world.scan(data := np.array([0, 5]).astype(dtype), op, exclusive=True)
                assert data.tobytes() == np.full(2, identity, dtype).tobytes(), (dtype, op)

    on_ranks(1, rank_main)


@pytest.mark.parametrize("rows", [2, 5000])
@pytest.mark.parametrize(
    "odd_call",
    [
        lambda world, data: world.scan(data, exclusive=True),
        lambda world, data: world.scan(data, "max"),
        lambda world, data: world.scan(data[1:]),
        lambda world, data: world.scan(data.view(int)),
        lambda world, data: world.scan(data.T),
        lambda world, data: world.scan(data, "bit_or"),
        lambda world, data: world.all_reduce(data),
        lambda world, data: world.all_gather(np.zeros(3 * data.size), data),
    ],
)
def test_a_scan_matches_only_the_same_scan(odd_call, rows):
    def rank_main(world):
        data = np.ones((rows, 3))
        with pytest.raises(colligo.Mismatch) as caught:
            odd_call(world, data) if world.rank == 1 else world.scan(data)
        return caught.value.culprits

    assert on_ranks(3, rank_main) == [[1]] * 3


def test_a_scalar_is_returned_in_its_own_type():
    def rank_main(world):
        rank = world.rank
        for result, expected in [
            (world.all_reduce(2**60 + rank), 3 * 2**60 + 3),
            (world.all_reduce(rank + 2, "product"), 24),
            (world.all_reduce(rank * rank, "avg"), 5 / 3),
            (world.all_reduce(rank + 0.5, "max"), 2.5),
            (world.all_reduce(complex(rank, 1)), 3 + 3j),
            (world.all_reduce(rank > 0), 2),
            (world.all_reduce(rank > 0, "min"), False),
            (world.all_reduce(np.float32(rank)), np.float32(3)),
            (world.all_reduce(np.float64(rank)), np.float64(3)),
            (world.all_reduce(np.uint8(100 + rank)), np.uint8(47)),
            (world.all_reduce(np.int64(5) if rank else 5), np.int64(15) if rank else 15),
            (world.scan(rank + 4, exclusive=True), [0, 4, 9][rank]),
        ]:
            assert (result, type(result)) == (expected, type(expected))
        assert world.all_reduce(np.float32(rank), out=(out := np.zeros((), "f4"))) is None and out == 3

    on_ranks(3, rank_main)


def test_a_python_int_never_wraps():
    def rank_main(world):
        for value, op in [(2**62, "sum"), (-(2**32), "product"), (2**63, "max")]:
            with pytest.raises(colligo.InvalidArgument, match="overflow"):
                world.all_reduce(value, op)
        with pytest.raises(colligo.Mismatch):
            world.all_reduce(2**70 * world.rank)

    on_ranks(2, rank_main)
