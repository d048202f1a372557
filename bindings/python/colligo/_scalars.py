"""Reductions of one Python number or NumPy scalar, which return their result."""

import array
import ctypes
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from colligo import _core
from colligo._arguments import Array, Seconds
from colligo._reduction import Op

if TYPE_CHECKING:
    import numpy

NumpyScalar = TypeVar("NumpyScalar", bound="numpy.generic")

_INT64_MAX = 2**63 - 1
_KEEP_BOOL = ("min", "max", "bit_and", "bit_or", "bit_xor")


def all_reduce(core: _core.Group, value: Any, op: Op, timeout: Seconds | None) -> Any:
    return _reduce(core, value, op, lambda data: core.all_reduce(data, op, None, timeout))


def scan(core: _core.Group, value: Any, op: Op, exclusive: bool, timeout: Seconds | None) -> Any:
    return _reduce(core, value, op, lambda data: core.scan(data, op, None, exclusive, timeout))


def _reduce(core: _core.Group, value: Any, op: Op, in_place: Callable[[Array], object]) -> Any:
    """Puts `value` in an array of one element, has `in_place` reduce that, and returns the element."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic):
        element = numpy.array([value])
        in_place(element)
        return element[0]
    if isinstance(value, float) or (isinstance(value, int) and op == "avg"):
        real = array.array("d", (value,))
        in_place(real)
        return real[0]
    if isinstance(value, complex):
        from numpy import complex128  # The standard library has no array of complex numbers.

        return complex(_reduce(core, complex128(value), op, in_place))
    if isinstance(value, bool) and op in _KEEP_BOOL:
        flag = (ctypes.c_bool * 1)(value)
        in_place(flag)
        return flag[0]
    if abs(value) > (limit := _largest_int(op, core.size)):
        core.refuse(f"an int beyond {limit} could overflow int64 in this call; pass a float, or an array to wrap")
    whole = array.array("q", (value,))
    in_place(whole)
    return whole[0]


def _largest_int(op: Op, ranks: int) -> int:
    """The largest magnitude that each rank may give. A Python int never wraps, so the result must fit in int64."""
    if op == "sum":
        return _INT64_MAX // ranks
    if op == "product" and ranks > 1:
        root = math.ceil(2 ** (63 / ranks))
        return root if root**ranks <= _INT64_MAX else root - 1
    return _INT64_MAX
