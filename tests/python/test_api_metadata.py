"""Shapes, types that travel as bytes, and the identity of custom reductions."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from api_support import DLPackOnly, on_ranks

import colligo
from colligo import Group, Reduction


def fresh(world: Group) -> Group:
    return world.subgroup(range(world.size))


def numbers(shape: tuple[int, ...], rank: int) -> np.ndarray:
    return np.arange(np.prod(shape), dtype=float).reshape(shape) + 100 * rank


def stacked(block: np.ndarray) -> np.ndarray:
    return np.stack([block] * 3)


CALLS: dict[str, Callable[[Group, np.ndarray], object]] = {
    "broadcast": lambda group, data: group.broadcast(data),
    "reduce": lambda group, data: group.reduce(data),
    "all_reduce": lambda group, data: group.all_reduce_async(DLPackOnly(data)).wait(),
    "coalesced": lambda group, data: group.all_reduce_coalesced([np.ones(2), data]),
    "gather": lambda group, data: group.gather([data.copy() for _ in range(3)], data),
    "all_gather": lambda group, data: group.all_gather(np.empty(3 * data.size), data),
    "scatter": lambda group, data: group.scatter(data, np.concatenate([data] * 3)),
    "reduce_scatter": lambda group, data: group.reduce_scatter(data.ravel(), stacked(data)),
    "all_to_all": lambda group, data: group.all_to_all(stacked(data), stacked(data), input_counts=[data.size] * 3),
}


def test_every_collective_compares_shapes() -> None:
    def rank_main(world: Group) -> None:
        for call in CALLS.values():
            call(world, numbers([(2, 5), (10,), (2, 1, 5)][world.rank], world.rank))
            with pytest.raises(colligo.Mismatch, match=r"(?s)(?=.*, 5\))(?=.*5, 2\))") as caught:
                call(fresh(world), numbers((5, 2) if world.rank == 1 else (2, 5), world.rank))
            assert caught.value.culprits == [1]

    on_ranks(3, rank_main)


def test_a_flat_array_reduces_with_a_matrix() -> None:
    def rank_main(world: Group) -> list[float]:
        data = numbers([(2, 3), (6,), (1, 6)][world.rank], world.rank)
        world.all_reduce(data)
        return list(data.flat)

    assert on_ranks(3, rank_main) == [[300 + 3 * i for i in range(6)]] * 3


def float8(code: int) -> DLPackOnly:
    return DLPackOnly(np.zeros(4, "u1"), code=code)


def different_types() -> list[tuple[Any, Any, str]]:
    """Pairs of arrays of equally many bytes, and a word by which errors name the second."""
    wide = [(f"field_{i}", "u1") for i in range(100)]
    records = [
        ([("x", "<f4")], [("x", ">f4")], "big-endian float32"),
        ([("loss", "f4"), ("step", "i4")], [("step", "i4"), ("loss", "f4")], "{step: int32, loss: float32}"),
        ([("x", "f4"), ("y", "f4")], [("y", "f4"), ("x", "f4")], "{y: float32, x: float32}"),
        ([("m", "f4", (2, 3))], [("m", "f4", (3, 2))], r"float32\(3,2\)"),
        ([("p", [("x", "i2")])], [("p", [("x", "u2")])], "{p: {x: uint16}}"),
        ([*wide, ("last", "u1")], [*wide, ("last", "i1")], "field_0"),
        (*({"names": ["x"], "formats": ["u1"], "offsets": [at], "itemsize": 4} for at in (0, 2)), "padding2"),
        ("U1", "S4", "S4"),
        ("S16", np.longdouble, "longdouble"),
    ]
    return [
        *((np.zeros(2, one), np.zeros(2, other), word) for one, other, word in records),
        (np.array(["abc", "def"]), np.zeros(3, "U2"), "U2"),
        (float8(10), float8(12), "float8_e5m2"),
    ]


def test_types_that_travel_as_bytes_are_compared() -> None:
    def rank_main(world: Group) -> None:
        for *arrays, word in different_types():
            with pytest.raises(colligo.Mismatch, match=word):
                fresh(world).broadcast(arrays[world.rank])

    on_ranks(2, rank_main)


def test_messages_compare_types_and_shapes() -> None:
    def rank_main(world: Group) -> None:
        others = [
            (np.ones(2), np.zeros(1, np.longdouble), "longdouble"),
            (np.array(["abcd"]), np.zeros(4, "f4"), "float32"),
            (np.ones((2, 3)), np.zeros((3, 2)), r"\(2, 3\), but the buffer has shape \(3, 2\)"),
        ]
        for sent, misfit, word in different_types() + others:
            if world.rank == 0:
                world.send(sent, 1)
                continue
            with pytest.raises(colligo.InvalidArgument, match=word):
                world.recv(misfit, 0)
            assert world.recv(sent, 0).source == 0

    on_ranks(2, rank_main)


def test_a_message_of_records_matches_a_bytearray() -> None:
    def rank_main(world: Group) -> bytes:
        data: Any = np.array([(1, 2)], [("x", "u1"), ("y", "u1")]) if world.rank == 0 else bytearray(2)
        if world.rank == 0:
            world.send(data, 1)
            world.recv(data, 1)
        else:
            world.recv(data, 0)
            world.send(data[::-1], 0)
        return bytes(data)

    assert on_ranks(2, rank_main) == [b"\2\1", b"\1\2"]


def test_one_record_type_matches_however_it_is_exported() -> None:
    class Record(ctypes.Structure):
        _fields_ = (("step", ctypes.c_int32), ("count", ctypes.c_long), ("flag", ctypes.c_bool))

    record = np.dtype([("step", "i4"), ("count", "i8"), ("flag", "?")], align=True)

    def rank_main(world: Group) -> bytes:
        unaligned = np.frombuffer(bytearray(1 + 2 * record.itemsize), record, offset=1)
        data: Any = [(Record * 2)((1, 2, True), (3, 4, False)), np.zeros(2, record), unaligned, np.zeros(2, "V24")]
        world.broadcast(data[world.rank])
        return bytes(data[world.rank])

    for result in on_ranks(4, rank_main):
        assert np.frombuffer(result, record).tolist() == [(1, 2, True), (3, 4, False)]


def test_counts_are_in_records() -> None:
    def rank_main(world: Group) -> list[str]:
        words = np.zeros(3, "U3")
        world.all_gather(words, np.array([["one"], ["two", "six"]][world.rank]), counts=[1, 2])
        return list(words)

    assert on_ranks(2, rank_main) == [["one", "two", "six"]] * 2


def compiled(source: str, path: str = "script.py", **names: object) -> Any:
    return eval(compile(source, path, "eval"), {"np": np, **names})


def decorated(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda left, right: function(left, right)


class Combiner:
    def __init__(self, function: Callable[..., Any], rank: int = 0) -> None:
        self.function, self.rank = function, rank

    def __call__(self, left: Any, right: Any) -> Any:
        return self.function(left, right)


def test_different_functions_are_not_one_reduction() -> None:
    pairs = [
        (lambda a, b: a + b, lambda a, b: a * b),
        (lambda a, b: a + 2 * b, lambda a, b: a + 3 * b),
        (lambda a, b: np.minimum(a, b), lambda a, b: np.maximum(a, b)),
        (decorated(np.add), decorated(np.multiply)),
        (functools.partial(operator.add), functools.partial(operator.mul)),
        (Combiner(np.add), Combiner(np.maximum)),
        (Combiner(np.add).__call__, Combiner(np.maximum).__call__),
        (np.vectorize(lambda a, b: a + b), np.vectorize(lambda a, b: a - b)),
        (np.frompyfunc(lambda a, b: a + b, 2, 1), np.frompyfunc(lambda a, b: a - b, 2, 1)),
        tuple(compiled("lambda a, b: op(a, b)", op=op) for op in (np.add, np.maximum)),
    ]

    def rank_main(world: Group) -> None:
        for pair in pairs:
            with pytest.raises(colligo.Mismatch, match="custom"):
                fresh(world).all_reduce(np.ones(2), Reduction.custom(pair[world.rank], float))

    on_ranks(2, rank_main)


def test_the_same_code_is_one_reduction_wherever_it_lies() -> None:
    def rank_main(world: Group) -> None:
        rank = world.rank

        def recursive(a: Any, b: Any, depth: int = rank) -> Any:
            return recursive(a, b, depth - 1) if depth else a + b + 0 * rank

        source = "\n" * rank + "lambda a, b: a + b if 'x' in {'x', 'y', 'z'} and unused >= 0 else a"
        reductions = [
            Reduction.custom(recursive, float),
            Reduction.custom(functools.partial(recursive, depth=2 * rank), float),
            Reduction.custom(Combiner(np.add, rank), float),
            Reduction.custom(compiled(source, f"/host{rank}/script.py", unused=rank), float),
            Reduction.custom([np.add, operator.add][rank], float, name="sum"),
        ]
        for reduction in reductions:
            data = numbers((3,), rank)
            world.all_reduce(data, reduction)
            assert data.tolist() == [100, 102, 104]

    on_ranks(2, rank_main)


def test_a_reduction_of_records_refuses_other_records() -> None:
    def rank_main(world: Group) -> None:
        reduction = Reduction.custom(lambda a, b: a, [("loss", "f4"), ("step", "i4")])
        with pytest.raises(colligo.InvalidArgument, match=r"is for \{loss: float32, step: int32\}, but"):
            world.all_reduce(np.zeros(2, [("step", "i4"), ("loss", "f4")]), reduction)

    on_ranks(2, rank_main)


def test_an_average_of_integers_is_divided_toward_zero() -> None:
    def rank_main(world: Group) -> list[list[int]]:
        arrays = [np.array([world.rank // 2 + 3, -3 - world.rank // 2 * 2], dtype) for dtype in ("i1", "i2", "i8")]
        world.all_reduce(arrays[0], "avg")
        world.all_reduce_coalesced(arrays[1:], "avg")
        return [array.tolist() for array in arrays]

    assert on_ranks(3, rank_main) == [[[3, -3]] * 3] * 3  # 10 / 3 and -11 / 3.
