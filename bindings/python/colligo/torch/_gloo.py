"""Replaces the class `ProcessGroupGloo`, which torchft, vLLM and torch's RPC construct without naming a backend."""

import functools
import warnings
from datetime import timedelta
from typing import Any

import torch

from colligo.torch._name import NAME

c10d: Any = torch.distributed.distributed_c10d


def replace() -> None:
    """Puts a class that makes Colligo's backends wherever torch offers `ProcessGroupGloo`."""
    gloo = c10d.ProcessGroupGloo

    class Constructor(type(gloo)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is ProcessGroupGloo:
                return _construct(*args, **kwargs)
            # Colligo's backend would lack the subclass's methods.
            warnings.warn(f"colligo: {cls.__name__} subclasses ProcessGroupGloo, so it stays on Gloo", stacklevel=2)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is ProcessGroupGloo and isinstance(instance, torch._C._distributed_c10d.Backend):
                return instance.name() in (NAME, "gloo")
            return bool(super().__instancecheck__(instance))

    class ProcessGroupGloo(gloo, metaclass=Constructor):  # type: ignore[misc, valid-type]
        """Constructs a Colligo backend. It inherits Gloo's options and devices, which callers still make."""

    modules: list[Any] = [torch._C._distributed_c10d, c10d, torch.distributed]
    for module in modules:
        module.ProcessGroupGloo = ProcessGroupGloo
    _register_gloo_as_custom(c10d.ProcessGroup)


def _construct(
    store: Any, rank: int, size: int, timeout: Any = None, enable_reconfigure: bool = False, *, options: Any = None
) -> Any:
    """Takes the arguments of either of Gloo's constructors, whose fourth is a timeout or Gloo's options."""
    from colligo.torch import _backend

    limit = timeout if options is None else options
    if isinstance(limit, torch._C._distributed_c10d.Backend.Options):
        enable_reconfigure = getattr(limit, "enable_reconfigure", False)  # Older versions lack it.
        limit = limit._timeout
    elif isinstance(limit, float):  # Torch's bindings take a float as seconds.
        limit = timedelta(seconds=limit)
    limit = c10d.default_pg_timeout if limit is None else limit
    return _backend.create_standalone(store, rank, size, limit, deferred=enable_reconfigure)


def _register_gloo_as_custom(group_class: Any) -> None:
    """Turns the type GLOO into CUSTOM in the two methods with which callers build a group around a backend.

    DDP casts the backend of a group of type GLOO to Gloo's C++ class without a check, and reads through the pointer.
    """
    kinds = group_class.BackendType

    def corrected(argument: Any) -> Any:
        return kinds.CUSTOM if isinstance(argument, kinds) and argument == kinds.GLOO else argument

    def wrapped(original: Any) -> Any:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return original(*map(corrected, args), **{name: corrected(value) for name, value in kwargs.items()})

        return method

    for name in ("_register_backend", "_set_default_backend"):
        setattr(group_class, name, wrapped(getattr(group_class, name)))
