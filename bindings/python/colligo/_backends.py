"""The routes that collectives can take."""

from contextlib import AbstractContextManager

from colligo import _arguments, _core, _override

_override.subscribe(_core.override_backend)


def available_backends() -> list[str]:
    """The backends that this process can load: "auto", "shm", and those of "nccl", "rccl" and "ccl" that it finds."""
    return _core.available_backends()


def override_backend(name: str) -> AbstractContextManager[None]:
    """A `with` block that routes this process's collectives, PyTorch's included, through the backend `name`.

    All ranks must make a call under the same backend. Blocks nest, and the previous backend returns when one ends,
    by an exception too. Raises InvalidArgument, listing the available backends, if `name` is not among them.
    """
    _core.check_backend(_arguments.text("name", name))
    return _override.in_force(name)
