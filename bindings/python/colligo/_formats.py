"""Names for the element types that the buffer protocol describes and the library lacks: records, text, long double."""

import ctypes
import re
import struct
from collections.abc import Iterator
from typing import Any

# One step of PEP 3118's syntax: a byte order, the shape of a subarray, a field's name, or a count and a type.
_TOKEN = re.compile(
    r"(?P<order>[@=<>!^])|(?P<shape>\([^)]*\))|:(?P<name>[^:]*):|(?P<count>\d*)(?P<code>T\{|Z[fdg]|\S)",
)
_NUMBERS = {**dict.fromkeys("bhilqn", "int"), **dict.fromkeys("BHILQN", "uint"), **dict.fromkeys("efd", "float")}
_LONG_DOUBLE = ctypes.sizeof(ctypes.c_longdouble)
# The name, size and alignment of the other types. Text is named as in NumPy, with its width.
_OTHERS = {
    "?": ("bool", 1, 1),
    "g": ("longdouble", _LONG_DOUBLE, _LONG_DOUBLE),
    "Zf": ("complex64", 8, 4),
    "Zd": ("complex128", 16, 8),
    "Zg": ("clongdouble", 2 * _LONG_DOUBLE, _LONG_DOUBLE),
    "c": ("S", 1, 1),
    "s": ("S", 1, 1),
    "u": ("U", 4, 4),
    "w": ("U", 4, 4),
    "x": ("V", 1, 1),
}


def type_name(format: str) -> str:
    """Such as "U3" or "{loss: float32, step: big-endian int32}". Empty for raw bytes.

    One type has many formats, which depend on the exporter and even on the array's alignment, but only one name.
    """
    name = ", ".join(_Parser(format).fields()[0])
    return "" if re.fullmatch(r"(padding\d+)?", name) else name


def hides_fields(array: Any) -> bool:
    """Whether a NumPy array is a view of some of a record's fields, whose padding therefore holds the others."""

    def covered(dtype: Any) -> int:
        return sum(dtype[name].itemsize for name in dtype.names)

    whole: Any = getattr(array.base, "dtype", None)
    if array.dtype.names is None or getattr(whole, "names", None) is None or whole.itemsize != array.dtype.itemsize:
        return False
    return covered(array.dtype) < covered(whole)


class _Parser:
    def __init__(self, format: str) -> None:
        self._tokens: Iterator[re.Match[str]] = _TOKEN.finditer(format)
        self._order = "@"

    def fields(self) -> tuple[list[str], int, int]:
        """Reads up to the end of a record. Returns its fields, its size and its alignment."""
        fields: list[str] = []
        shape = ""
        offset, widest = 0, 1
        for token in self._tokens:
            if token["order"]:
                self._order = token["order"]
            elif token["shape"]:
                shape = token["shape"].replace(" ", "")
            elif token["name"] is not None:
                fields[-1] = f"{token['name']}: {fields[-1]}"
            elif token["code"] == "}":
                break
            else:
                count = int(token["count"] or 1)
                name, size, alignment = self._type(token["code"])
                gap = _take_padding(fields)
                if name == "V":
                    fields.append(f"padding{gap + count}")
                else:
                    # Leave out the padding that only aligns a field, since some exporters do.
                    fields += [f"padding{gap}"] if gap not in (0, -(offset - gap) % alignment) else []
                    # NumPy marks a packed field with "=". It must not pass for one whose padding was left out.
                    unaligned = self._order == "=" and offset % alignment != 0
                    fields.append(("unaligned " if unaligned else "") + _spell(name, count, shape))
                for length in re.findall(r"\d+", shape):
                    count *= int(length)
                offset, widest, shape = offset + count * size, max(widest, alignment), ""
        if len(fields) > 1:
            _take_padding(fields)  # Ranks compare the sizes of elements anyway.
        return fields, offset, widest

    def _type(self, code: str) -> tuple[str, int, int]:
        if code == "T{":
            fields, size, alignment = self.fields()
            return "{" + ", ".join(fields) + "}", size, alignment
        if code in _NUMBERS:
            size = alignment = struct.calcsize(code if self._order in "@^" or code in "nN" else "=" + code)
            name = f"{_NUMBERS[code]}{8 * size}"
        else:
            name, size, alignment = _OTHERS.get(code, (code, 1, 1))
        return (f"big-endian {name}" if self._order in ">!" and alignment > 1 else name), size, alignment


def _take_padding(fields: list[str]) -> int:
    """Removes the padding at the end of `fields`, and returns its length."""
    if fields and re.fullmatch(r"padding\d+", fields[-1]):
        return int(fields.pop().removeprefix("padding"))
    return 0


def _spell(name: str, count: int, shape: str) -> str:
    if name.endswith(("S", "U")):
        return f"{name}{count}{shape}"
    return name + shape + (f"({count})" if count != 1 else "")
