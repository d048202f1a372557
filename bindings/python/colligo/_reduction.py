"""Reductions that need more than a name."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from colligo import _arguments, _core, _fingerprint, _formats
from colligo._errors import InvalidArgument


class Reduction(_core.Reduction):
    """An `op` that carries a factor or a function. Make one with `premul_sum` or `custom`."""

    __module__ = "colligo"

    @classmethod
    def premul_sum(cls, factor: float) -> "Reduction":
        """Multiplies this rank's input by `factor`, then sums. Each rank may give its own factor."""
        if not hasattr(factor, "__float__"):
            raise TypeError(f"factor must be a real number, not {type(factor).__name__}")
        return cls(float(factor))

    @classmethod
    def custom(cls, combine: Callable[[Any, Any], Any], dtype: Any, name: str | None = None) -> "Reduction":
        """The caller's own operation, which is applied along the same tree as a sum and so need not commute.

        `combine(left, right)` gets two NumPy arrays of equally many elements, `left` from the lower ranks, and returns
        the combined elements. It may run on any thread. If it raises, the call fails, and the group with it.

        `dtype` is the NumPy dtype of one element, of at most 256 bytes: `("f8", (2, 2))` for matrices, say.
        Ranks compare `dtype`, and the function's name and code, but not the values that it refers to. If `name` is
        given, they compare that instead of the function.
        """
        import numpy

        _arguments.function("combine", combine)
        element = _arguments.plain_dtype(dtype)

        def on_bytes(left: bytes, right: bytes) -> bytes:
            operands = numpy.frombuffer(left, element), numpy.frombuffer(right, element)
            result = numpy.asarray(combine(*operands))
            if result.shape != operands[0].shape:
                raise InvalidArgument(f"combine returned the shape {result.shape} for operands of {operands[0].shape}")
            return result.astype(element.base, casting="same_kind", copy=False).tobytes()

        base = element.base
        type_name = base.name if base.names is None else _formats.type_name(numpy.empty(0, base).data.format)
        name = _fingerprint.label(combine) if name is None else _arguments.text("name", name)
        if len(element.shape) > 1:  # The element's size does not tell 2x3 from 3x2.
            name += f" of {element.shape}"
        return cls(on_bytes, element.itemsize, type_name, name)


Op: TypeAlias = Literal["sum", "product", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"] | Reduction
