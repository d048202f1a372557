"""The `launcher` decorator."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from colligo import _arguments, _world
from colligo._arguments import Seconds

_P = ParamSpec("_P")
_T = TypeVar("_T")


def launcher(
    n: int, *, backend: str = "auto", device_type: str = "xpu", timeout: Seconds | None = None
) -> Callable[[Callable[_P, _T]], Callable[_P, list[_T]]]:
    """Makes a function run on `n` ranks and return their results, in rank order.

    Each call forks `n` processes, in which `init_process_group` has been called with the options given here. Results
    must be picklable; the function and its arguments need not be. The first failure is raised, with its traceback as
    its cause, and ends the other ranks. No rank outlives the call. The ranks get torchrun's variables, so the function
    may call `torch.distributed.init_process_group`.
    """
    size = _arguments.integer("n", n, 1)

    def decorate(function: Callable[_P, _T]) -> Callable[_P, list[_T]]:
        _arguments.function("what launcher decorates", function)

        @functools.wraps(function)
        def launch(*args: _P.args, **kwargs: _P.kwargs) -> list[_T]:
            from colligo._ranks import run_ranks  # A top-level import would double the time of `import colligo`.

            def rank_main() -> _T:
                _world._world._reset()
                # If torch is imported later, its autoloading does this.
                if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
                    from colligo.torch import _store_wait

                    _store_wait.watch(c10d)
                _world.init_process_group(backend=backend, device_type=device_type, timeout=timeout)
                return function(*args, **kwargs)

            return run_ranks(size, rank_main)

        return launch

    return decorate
