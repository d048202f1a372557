"""Every collective against NumPy in one process."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from api_support import DLPackOnly, OldDLPack, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st

import colligo

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]
OPS = {
    "sum": (np.add, DTYPES),
    "product": (np.multiply, DTYPES),
    "min": (np.minimum, INTEGERS + FLOATS),
    "max": (np.maximum, INTEGERS + FLOATS),
    "avg": (np.add, INTEGERS + FLOATS),
    "bit_and": (np.bitwise_and, ["bool", *INTEGERS]),
    "bit_or": (np.bitwise_or, ["bool", *INTEGERS]),
    "bit_xor": (np.bitwise_xor, ["bool", *INTEGERS]),
}
DOORS = {"numpy": lambda array: array, "memoryview": memoryview, "dlpack": DLPackOnly, "old dlpack": OldDLPack}
KINDS = ["broadcast", "reduce", "all_reduce", "gather", "all_gather", "scatter", "reduce_scatter", "all_to_all"]


def tree(combine, parts):
    """The contract's order: split at the largest power of two below the count."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    return combine(tree(combine, parts[:half]), tree(combine, parts[half:]))


@dataclass
class Case:
    kind: str
    op: str
    dtype: str
    layout: str  # How a block for each rank is given: "equal", "counts" or "list".
    door: str
    count: int
    root: int
    asynchronous: bool
    in_place: bool

    def length(self, sender, receiver):
        uneven = {"gather": sender, "all_gather": sender, "scatter": receiver, "reduce_scatter": receiver}
        uneven["all_to_all"] = sender + 2 * receiver
        return self.count + (0 if self.layout == "equal" else uneven.get(self.kind, 0) % 3)

    def block(self, sender, receiver=0):
        random = np.random.default_rng([sender, receiver, self.count])
        count, dtype = self.length(sender, receiver), np.dtype(self.dtype)
        if dtype.kind == "b":
            return random.random(count) < 0.5
        if dtype.kind == "c":  # Whole numbers, because NumPy may fuse a complex product's operations.
            return (random.integers(-9, 9, count) + 1j * random.integers(-9, 9, count)).astype(dtype)
        if dtype.kind == "f":
            return random.standard_normal(count).astype(dtype)
        return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()

    def reduced(self, size, receiver=0):
        wide = "float32" if self.dtype == "float16" else self.dtype
        total = tree(OPS[self.op][0], [self.block(sender, receiver).astype(wide) for sender in range(size)])
        if self.op == "avg" and self.dtype in INTEGERS:
            return (total - np.fmod(total, size)) // size
        return (total / total.dtype.type(size) if self.op == "avg" else total).astype(self.dtype)

    def blocks(self, parts):
        """The argument, its counts, and the arrays behind it."""
        if self.layout == "list":
            return [DOORS[self.door](part) for part in parts], None, parts
        flat = np.concatenate(parts)
        return DOORS[self.door](flat), [len(part) for part in parts] if self.layout == "counts" else None, [flat]


@st.composite
def cases(draw, kind):
    op = draw(st.sampled_from(list(OPS)))
    return Case(
        kind=kind,
        op=op,
        dtype=draw(st.sampled_from(OPS[op][1])),
        layout=draw(st.sampled_from(["equal", "counts", "list"])),
        door=draw(st.sampled_from(list(DOORS))),
        count=draw(st.sampled_from([0, 1, 7, 300, 5000, 70_001])),
        root=draw(st.integers(0, 4)),
        asynchronous=draw(st.booleans()),
        in_place=draw(st.booleans()),
    )


def check(world, case):
    rank, size, root, lend = world.rank, world.size, case.root % world.size, DOORS[case.door]
    ranks = range(size)

    def call(*args, **options):
        if case.asynchronous:
            assert getattr(world, f"{case.kind}_async")(*args, **options).wait() is True
        else:
            getattr(world, case.kind)(*args, **options)

    def same(arrays, expected):
        np.testing.assert_array_equal(np.concatenate(arrays), np.concatenate(expected), strict=True, err_msg=str(case))

    mine = case.block(rank)
    if case.kind == "broadcast":
        call(lend(mine), root)
        same([mine], [case.block(root)])
    elif case.kind in ("reduce", "all_reduce"):
        out = mine if case.in_place else np.zeros_like(mine)
        before = out.copy()
        where = {"root": root} if case.kind == "reduce" else {}
        call(lend(mine), op=case.op, out=None if case.in_place else lend(out), **where)
        same([out], [case.reduced(size) if case.kind == "all_reduce" or rank == root else before])
        assert case.in_place or np.array_equal(mine, case.block(rank))
    elif case.kind == "gather" and rank != root:
        call(None, lend(mine), root)
    elif case.kind in ("gather", "all_gather"):
        expected = [case.block(sender) for sender in ranks]
        output, counts, arrays = case.blocks([np.zeros_like(part) for part in expected])
        call(output, lend(mine), *([root] if case.kind == "gather" else []), counts=counts)
        same(arrays, expected)
    elif case.kind in ("scatter", "reduce_scatter"):
        input, counts, _ = case.blocks([case.block(rank, receiver) for receiver in ranks])
        output = np.zeros_like(case.block(rank, rank))
        if case.kind == "scatter":
            call(lend(output), input if rank == root else None, root, counts=counts)
        else:
            call(lend(output), input, case.op, counts=counts)
        same([output], [case.block(root, rank) if case.kind == "scatter" else case.reduced(size, rank)])
    else:
        expected = [case.block(sender, rank) for sender in ranks]
        input, input_counts, arrays = case.blocks([case.block(rank, receiver) for receiver in ranks])
        output, output_counts = input, None
        if not (case.in_place and case.layout == "equal"):
            output, output_counts, arrays = case.blocks([np.zeros_like(part) for part in expected])
        call(output, input, output_counts=output_counts, input_counts=input_counts)
        same(arrays, expected)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_results_have_the_bits_of_the_reference(kind, data):
    batch = data.draw(st.lists(cases(kind), min_size=8, max_size=8))
    on_ranks(data.draw(st.sampled_from([3, 2, 5, 1])), lambda world: [check(world, case) for case in batch])


def test_every_dtype_arrives_as_itself_through_every_door():
    def rank_main(world):
        for dtype, door in itertools.product(DTYPES, DOORS):
            op = "max" if dtype in INTEGERS else "sum"  # A sum would not tell signed from unsigned.
            check(world, Case("all_reduce", op, dtype, "equal", door, 33, 0, False, True))

    on_ranks(2, rank_main)


def test_premul_sum_takes_each_ranks_own_factor():
    def rank_main(world):
        data = np.arange(4.0) + world.rank
        world.all_reduce(data, colligo.Reduction.premul_sum(np.float32(world.rank + 0.5)))
        return data.tolist()

    expected = sum((np.arange(4.0) + rank) * (rank + 0.5) for rank in range(3))
    assert on_ranks(3, rank_main) == [expected.tolist()] * 3


@pytest.mark.parametrize("count", [3, 40_000])
def test_a_custom_reduction_keeps_the_order_of_ranks(count):
    def matrices(rank):
        return np.random.default_rng(rank).integers(-5, 5, (count, 2, 2))

    def rank_main(world):
        product = colligo.Reduction.custom(np.matmul, ("int64", (2, 2)))
        blocking, queued = matrices(world.rank), matrices(world.rank)
        world.all_reduce(blocking, product)
        world.all_reduce_async(queued, product).wait()
        return blocking, queued

    for result in itertools.chain(*on_ranks(3, rank_main)):
        np.testing.assert_array_equal(result, matrices(0) @ matrices(1) @ matrices(2))


def test_a_custom_reduction_on_records_finds_the_argmin():
    record = np.dtype([("value", "f8"), ("rank", "i4")], align=True)
    values = np.random.default_rng(1).random((3, 50))

    def rank_main(world):
        data = np.array([(value, world.rank) for value in values[world.rank]], record)
        world.all_reduce(data, colligo.Reduction.custom(lambda a, b: np.where(a["value"] <= b["value"], a, b), record))
        return data["rank"].tolist()

    assert on_ranks(3, rank_main) == [values.argmin(axis=0).tolist()] * 3


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (lambda left, right: 1 / 0, "division by zero"),
        (lambda left, right: left[:1], "shape"),
        (lambda left, right: left / 2, "Cannot cast"),
    ],
)
def test_a_custom_reduction_that_goes_wrong_fails_the_call(combine, message):
    def rank_main(world):
        with pytest.raises(Exception, match=message):
            world.all_reduce(np.arange(4), colligo.Reduction.custom(combine, int))

    on_ranks(2, rank_main)


def test_messages_keep_their_order_and_tell_their_source():
    def rank_main(world):
        if world.rank != 0:
            for length in (1, 2):
                world.send(np.arange(length) + 10 * world.rank, 0, tag=-(2**40))
            world.send_async(np.full(100_000, world.rank, "i2"), 0, tag=7).wait()
            return None
        long = np.zeros(100_001, "i2")
        assert world.recv_async(long, 2, tag=7).received() == (2, 200_000)
        assert world.recv(long[50_000:].repeat(2), tag=7) == colligo.Received(source=1, nbytes=200_000)
        assert long.sum() == 200_000
        got = {1: [], 2: []}
        for _ in range(4):
            data = np.zeros(2, int)
            source, nbytes = world.recv(data, tag=-(2**40))
            got[source].append(data[: nbytes // 8].tolist())
        return got

    assert on_ranks(3, rank_main)[0] == {1: [[10], [10, 11]], 2: [[20], [20, 21]]}
