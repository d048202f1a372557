"""Tells functions apart by their code, so that ranks can compare custom reductions."""

import functools
import gc
import hashlib
import types
from collections.abc import Iterator
from typing import Any


def label(function: Any) -> str:
    """The function's name and a hash of its code, such as "<lambda> #1f3a5c7e9b2d4f60".

    The hash also covers the functions that it wraps or refers to. It leaves out file names and line numbers, and all
    other values that the function refers to, which may rightly differ between ranks.
    """
    digest = hashlib.sha256(repr(list(_describe(function, set(), None))).encode())
    return f"{_name(function)} #{digest.hexdigest()[:16]}"


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _describe(function: Any, seen: set[int], home: object) -> Iterator[object]:
    """`home` is the globals of the first Python function. Other modules' globals are not searched."""
    yield _name(function)
    if id(function) in seen:
        return
    seen.add(id(function))
    parts: list[Any]
    if isinstance(function, types.FunctionType):
        home = function.__globals__ if home is None else home
        yield _code(function.__code__)
        cells = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
        parts = [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if function.__globals__ is home:
            parts += map(function.__globals__.get, _names(function.__code__))
    elif isinstance(function, functools.partial):
        yield from _describe(function.func, seen, home)
        yield sorted(function.keywords)
        parts = [*function.args, *(function.keywords[key] for key in sorted(function.keywords))]
    elif isinstance(function, types.MethodType):
        parts = [function.__func__, *getattr(function.__self__, "__dict__", {}).values()]
    elif isinstance(function, types.BuiltinFunctionType):
        parts = [function.__self__]  # As in `numpy.add.outer`.
    elif _is_ufunc(function):
        parts = gc.get_referents(function)  # The only way to the function of a `numpy.frompyfunc`.
    else:
        parts = [type(function).__call__, *getattr(function, "__dict__", {}).values()]
    for part in filter(_is_function, parts):
        yield from _describe(part, seen, home)


def _is_ufunc(value: object) -> bool:
    return type(value).__name__ == "ufunc"


def _is_function(value: object) -> bool:
    """Other callables are left out, because objects such as models and loggers may differ between ranks."""
    plain = isinstance(value, types.FunctionType | types.BuiltinFunctionType | functools.partial)
    return plain or _is_ufunc(value) or (callable(value) and "__wrapped__" in getattr(value, "__dict__", ()))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _code(value: object) -> object:
    """A code object or one of its constants, in a form whose `repr` is the same in every process."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_freevars, _code(value.co_consts)
    if isinstance(value, frozenset):
        return sorted(repr(_code(member)) for member in value)
    return tuple(map(_code, value)) if isinstance(value, tuple) else value
