"""The types of arguments, and checks for those that the extension does not check itself."""

import datetime
import operator
from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from colligo._errors import InvalidArgument

Seconds: TypeAlias = float | datetime.timedelta


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


Array: TypeAlias = SupportsBuffer | SupportsDLPack
Blocks: TypeAlias = Array | Sequence[Array]


def integer(name: str, value: SupportsIndex, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    number = operator.index(value)
    if number < least:
        raise InvalidArgument(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise InvalidArgument(f"{name} must be at most {most}, not {number}")
    return number


def optional_integer(name: str, value: SupportsIndex | None, least: int, most: int = 2**31 - 1) -> int | None:
    return None if value is None else integer(name, value, least, most)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    if not value:
        raise InvalidArgument(f"{name} must not be empty")
    return value


def plain_dtype(dtype: Any) -> Any:
    import numpy

    element = numpy.dtype(dtype)
    if element.hasobject or not element.isnative:
        raise InvalidArgument(f"dtype must be plain data in this machine's byte order, not {element}")
    return element


def function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
