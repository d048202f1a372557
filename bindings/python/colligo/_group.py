"""Groups of ranks, and the calls that they make."""

import atexit
import contextlib
import math
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

from colligo import _arguments, _core, _ending, _objects, _program, _scalars, _store
from colligo._arguments import Array, Blocks, Seconds
from colligo._core import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
)
from colligo._devices import Binding
from colligo._errors import Error
from colligo._reduction import Op
from colligo._scalars import NumpyScalar
from colligo._store import Store
from colligo._work import Received, Work, error_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Counts = Sequence[int] | None

_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


class Group:
    """Ranks that communicate. `init_process_group` and `init` make the first; it shuts down when it is dropped.

    All members make the same collectives in the same order. Any thread may call any method; a group's collectives
    run one at a time, in the order made. Each call takes a `timeout` in seconds instead of the group's, and most have
    an `_async` twin that returns a `Work`.

    An array is anything with the buffer protocol or DLPack. It is copied only if it is not contiguous in C order, and
    ranks compare its dtype and its shape. Where a call takes a block for each rank, give one array of equal blocks,
    one array with the `counts` of its blocks, or a list of arrays.
    """

    __module__ = "colligo"

    def __init__(self, core: _core.Group, binding: Binding, store: Store) -> None:
        self._core = core
        self._binding = binding
        self._store = store
        _open_groups.add(self)
        _ending.close_with_process(_close_groups)

    def __repr__(self) -> str:
        return f"<colligo.Group {self.name!r}: rank {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._core.size

    @property
    def members(self) -> list[int]:
        """Each member's rank in the whole job, in this group's order."""
        return self._core.members

    @property
    def key(self) -> str:
        """The members as text, such as "0,2,3"."""
        return ",".join(map(str, self.members))

    @property
    def local_rank(self) -> int:
        """This process's index among the job's ranks on its host."""
        return self._core.local_rank

    @property
    def is_single_machine(self) -> bool:
        """Whether all members are on one host."""
        return self._core.on_one_host

    @property
    def device(self) -> str:
        """The device that this rank is bound to: "cpu", or such as "cuda:1", "hip:0" or, for Intel's GPUs, "xpu:3"."""
        return self._binding.device(self.local_rank)

    @property
    def name(self) -> str:
        """The group's name in error messages."""
        return self._core.name

    @property
    def store(self) -> Store:
        """The store that init used for the rendezvous."""
        return self._store

    @property
    def error(self) -> BaseException | None:
        """The error that failed the group, or None."""
        return error_of(self._core)

    @property
    def completed_calls(self) -> list[int]:
        """After `shrink`: how many collectives each member had completed in the old group. Otherwise empty."""
        return self._core.completed_calls

    @property
    def newcomers(self) -> list[int]:
        """After `regrow`, or a replacement's init: the ranks that have just joined. Otherwise empty."""
        return self._core.newcomers

    def subgroup(self, ranks: Iterable[int]) -> "Group":
        """Creates the group of `ranks`, numbered in that order. Only the listed ranks call this."""
        numbers = [_arguments.integer("each rank", rank, 0) for rank in ranks]
        return Group(self._core.subgroup(numbers), self._binding, self._store)

    def split(self, colour: int | None, key: int = 0) -> "Group | None":
        """A collective that groups the ranks of equal `colour`, ordered by `key` and then by rank.

        A colour that is None or negative joins no group.
        """
        core = self._core.split(colour, key)
        return None if core is None else Group(core, self._binding, self._store)

    def shrink(self) -> "Group":
        """Returns a group of the surviving members, in the same order. On `WORLD`, the result becomes `WORLD`.

        All who want to go on call this, usually after an error, and all get the same group. This group fails, if it
        has not already. A member that is lost at the last moment fails the new group's first call.

        Raises:
            Unresponsive: This side of a partition lacks a majority.
            Aborted: The others have gone on without this rank.
        """
        return self._successor(self._core.shrink())

    def regrow(self, patience: Seconds = 0) -> "Group | None":
        """A collective that admits replacements for lost ranks. On `WORLD`, the result becomes `WORLD`.

        Waits up to `patience` until a replacement is waiting in init for each job rank that this group lacks. Then
        returns the whole job as a new group, which is also what their init gives. Otherwise returns None.
        """
        core = self._core.regrow(patience)
        return None if core is None else self._successor(core)

    def _successor(self, core: _core.Group) -> "Group":
        return Group(core, self._binding, self._store)

    def shutdown(self) -> None:
        """Finishes queued collectives and sends, cancels unmatched receives, and leaves. Other groups stay usable."""
        self._core.shutdown()

    def abort(self, reason: str = "") -> None:
        """Fails the group on every rank, and returns at once."""
        self._core.abort(str(reason))

    def allocate(self, shape: int | Sequence[int], dtype: "DTypeLike" = float) -> "NDArray[Any]":
        """A NumPy array of zeros that peers on this host use directly, which saves collectives a copy.

        It is not a collective: any ranks may pass such an array, or a part of one, to any group, and it may outlive
        this one. Allocate once and reuse the array, because the first touch of each page is slow.
        """
        import numpy

        lengths = shape if isinstance(shape, Sequence) else [shape]
        lengths = [_arguments.integer("each length of shape", length, 0, sys.maxsize) for length in lengths]
        element = _arguments.plain_dtype(dtype)
        size = _arguments.integer("the size in bytes", math.prod(lengths) * element.itemsize, 0, sys.maxsize)
        return numpy.ndarray(lengths, element, self._core.allocate(max(size, 1)))

    def barrier(self, *, timeout: Seconds | None = None) -> None:
        """Waits until every rank has arrived."""
        self._core.run(BARRIER, None, None, None, 0, timeout, None, None)

    def barrier_async(self, *, timeout: Seconds | None = None) -> Work:
        """Starts `barrier`."""
        return Work(self._core.start(BARRIER, None, None, None, 0, timeout, None, None), self)

    def broadcast(self, data: Array, root: int = 0, *, timeout: Seconds | None = None) -> None:
        """Copies the root's `data` into every other rank's."""
        self._core.run(BROADCAST, data, None, None, root, timeout, None, None)

    def broadcast_async(self, data: Array, root: int = 0, *, timeout: Seconds | None = None) -> Work:
        """Starts `broadcast`."""
        return Work(self._core.start(BROADCAST, data, None, None, root, timeout, None, None), self)

    def reduce(
        self, data: Array, root: int = 0, op: Op = "sum", *, out: Array | None = None, timeout: Seconds | None = None
    ) -> None:
        """Reduces all ranks' `data` into the root's `out`, or into its `data`. Nothing is written on other ranks."""
        self._core.run(REDUCE, out, data, op, root, timeout, None, None)

    def reduce_async(
        self, data: Array, root: int = 0, op: Op = "sum", *, out: Array | None = None, timeout: Seconds | None = None
    ) -> Work:
        """Starts `reduce`."""
        return Work(self._core.start(REDUCE, out, data, op, root, timeout, None, None), self)

    @overload
    def all_reduce(self, data: NumpyScalar, op: Op = "sum", *, timeout: Seconds | None = None) -> NumpyScalar: ...
    @overload
    def all_reduce(self, data: int, op: Op = "sum", *, timeout: Seconds | None = None) -> int: ...
    @overload
    def all_reduce(self, data: float, op: Op = "sum", *, timeout: Seconds | None = None) -> float: ...
    @overload
    def all_reduce(self, data: complex, op: Op = "sum", *, timeout: Seconds | None = None) -> complex: ...
    @overload
    def all_reduce(
        self, data: Array, op: Op = "sum", *, out: Array | None = None, timeout: Seconds | None = None
    ) -> None: ...
    def all_reduce(self, data: Any, op: Op = "sum", *, out: Array | None = None, timeout: Seconds | None = None) -> Any:
        """Reduces all ranks' `data` into each rank's `out`, or into its `data`. For a scalar, returns the result."""
        if self._core.all_reduce(data, op, out, timeout):
            return None
        return _scalars.all_reduce(self._core, data, op, timeout)

    def all_reduce_async(
        self, data: Array, op: Op = "sum", *, out: Array | None = None, timeout: Seconds | None = None
    ) -> Work:
        """Starts `all_reduce`."""
        return Work(self._core.start(ALL_REDUCE, out, data, op, 0, timeout, None, None), self)

    def all_reduce_coalesced(self, arrays: Sequence[Array], op: Op = "sum", *, timeout: Seconds | None = None) -> None:
        """Reduces each of a list of arrays in place, as one collective in which short ones travel together.

        The arrays are in host memory and do not overlap. They may differ in dtype and length.
        """
        self._core.all_reduce_coalesced(arrays, op, timeout)

    def all_reduce_coalesced_async(
        self, arrays: Sequence[Array], op: Op = "sum", *, timeout: Seconds | None = None
    ) -> Work:
        """Starts `all_reduce_coalesced`."""
        return Work(self._core.all_reduce_coalesced_async(arrays, op, timeout), self)

    @overload
    def scan(
        self, data: NumpyScalar, op: Op = "sum", *, exclusive: bool = False, timeout: Seconds | None = None
    ) -> NumpyScalar: ...
    @overload
    def scan(self, data: int, op: Op = "sum", *, exclusive: bool = False, timeout: Seconds | None = None) -> int: ...
    @overload
    def scan(
        self, data: float, op: Op = "sum", *, exclusive: bool = False, timeout: Seconds | None = None
    ) -> float: ...
    @overload
    def scan(
        self, data: complex, op: Op = "sum", *, exclusive: bool = False, timeout: Seconds | None = None
    ) -> complex: ...
    @overload
    def scan(
        self,
        data: Array,
        op: Op = "sum",
        *,
        out: Array | None = None,
        exclusive: bool = False,
        timeout: Seconds | None = None,
    ) -> None: ...
    def scan(
        self,
        data: Any,
        op: Op = "sum",
        *,
        out: Array | None = None,
        exclusive: bool = False,
        timeout: Seconds | None = None,
    ) -> Any:
        """Reduces the `data` of ranks 0 to r into rank r's `out`, or into its `data`. For a scalar, returns the result.

        If `exclusive`, each rank's own data is left out, and rank 0 gets the op's identity, such as 0 for a sum. "avg"
        and custom reductions have none, and write nothing on rank 0.
        """
        if self._core.scan(data, op, out, bool(exclusive), timeout):
            return None
        return _scalars.scan(self._core, data, op, bool(exclusive), timeout)

    def scan_async(
        self,
        data: Array,
        op: Op = "sum",
        *,
        out: Array | None = None,
        exclusive: bool = False,
        timeout: Seconds | None = None,
    ) -> Work:
        """Starts `scan`."""
        return Work(self._core.scan_async(data, op, out, bool(exclusive), timeout), self)

    def gather(
        self,
        output: Blocks | None,
        input: Array,
        root: int = 0,
        *,
        counts: Counts = None,
        timeout: Seconds | None = None,
    ) -> None:
        """Copies rank r's `input` into block r of the root's `output`. Other ranks may give None for that."""
        self._core.run(GATHER, output, input, None, root, timeout, counts, None)

    def gather_async(
        self,
        output: Blocks | None,
        input: Array,
        root: int = 0,
        *,
        counts: Counts = None,
        timeout: Seconds | None = None,
    ) -> Work:
        """Starts `gather`."""
        return Work(self._core.start(GATHER, output, input, None, root, timeout, counts, None), self)

    def all_gather(
        self, output: Blocks, input: Array, *, counts: Counts = None, timeout: Seconds | None = None
    ) -> None:
        """Copies rank r's `input` into block r of each rank's `output`. In place, `input` is that block."""
        self._core.run(ALL_GATHER, output, input, None, 0, timeout, counts, None)

    def all_gather_async(
        self, output: Blocks, input: Array, *, counts: Counts = None, timeout: Seconds | None = None
    ) -> Work:
        """Starts `all_gather`."""
        return Work(self._core.start(ALL_GATHER, output, input, None, 0, timeout, counts, None), self)

    def scatter(
        self,
        output: Array,
        input: Blocks | None,
        root: int = 0,
        *,
        counts: Counts = None,
        timeout: Seconds | None = None,
    ) -> None:
        """Copies block r of the root's `input` into rank r's `output`. Other ranks may give None for `input`."""
        self._core.run(SCATTER, output, input, None, root, timeout, None, counts)

    def scatter_async(
        self,
        output: Array,
        input: Blocks | None,
        root: int = 0,
        *,
        counts: Counts = None,
        timeout: Seconds | None = None,
    ) -> Work:
        """Starts `scatter`."""
        return Work(self._core.start(SCATTER, output, input, None, root, timeout, None, counts), self)

    def reduce_scatter(
        self, output: Array, input: Blocks, op: Op = "sum", *, counts: Counts = None, timeout: Seconds | None = None
    ) -> None:
        """Reduces block r of all ranks' `input` into rank r's `output`. In place, `output` is that block."""
        self._core.run(REDUCE_SCATTER, output, input, op, 0, timeout, None, counts)

    def reduce_scatter_async(
        self, output: Array, input: Blocks, op: Op = "sum", *, counts: Counts = None, timeout: Seconds | None = None
    ) -> Work:
        """Starts `reduce_scatter`."""
        return Work(self._core.start(REDUCE_SCATTER, output, input, op, 0, timeout, None, counts), self)

    def all_to_all(
        self,
        output: Blocks,
        input: Blocks,
        *,
        output_counts: Counts = None,
        input_counts: Counts = None,
        timeout: Seconds | None = None,
    ) -> None:
        """Block r of `input` goes to rank r; block r of `output` comes from it. In place, they are one array."""
        self._core.run(ALL_TO_ALL, output, input, None, 0, timeout, output_counts, input_counts)

    def all_to_all_async(
        self,
        output: Blocks,
        input: Blocks,
        *,
        output_counts: Counts = None,
        input_counts: Counts = None,
        timeout: Seconds | None = None,
    ) -> Work:
        """Starts `all_to_all`."""
        return Work(self._core.start(ALL_TO_ALL, output, input, None, 0, timeout, output_counts, input_counts), self)

    def send(self, data: Array, destination: int, *, tag: int = 0, timeout: Seconds | None = None) -> None:
        """Returns once `data` may be reused, which for a long message is after the receiver has asked for it.

        Messages from one sender with one tag arrive in order, and independently of collectives. A send to
        `NO_RANK` does nothing, and nor does a recv from it.
        """
        self._core.send(data, destination, tag, timeout)

    def send_async(self, data: Array, destination: int, *, tag: int = 0, timeout: Seconds | None = None) -> Work:
        """Starts `send`."""
        return Work(self._core.send_async(data, destination, tag, timeout), self)

    def recv(
        self, data: Array, source: int | None = None, *, tag: int | None = 0, timeout: Seconds | None = None
    ) -> Received:
        """Receives into `data`, from any rank if `source` is None, and with any tag if `tag` is None.

        A message that is too long or has another dtype or shape raises InvalidArgument, and stays for the next recv.
        """
        return self._core.recv(data, source, tag, timeout)

    def recv_async(
        self, data: Array, source: int | None = None, *, tag: int | None = 0, timeout: Seconds | None = None
    ) -> Work:
        """Starts `recv`. `Work.received` tells what it got."""
        return Work(self._core.recv_async(data, source, tag, timeout), self)

    def sendrecv(
        self,
        output: Array,
        source: int | None,
        input: Array,
        destination: int,
        *,
        tag: int = 0,
        timeout: Seconds | None = None,
    ) -> Received:
        """A recv and a send at once, so that ranks can swap or shift data without deadlock.

        Either peer may be `NO_RANK`. A message that does not fit fails the group, since the peer may be waiting too.
        """
        return self._core.sendrecv(output, source, input, destination, tag, timeout)

    def probe(self, source: int | None = None, *, tag: int | None = 0, timeout: Seconds | None = None) -> Received:
        """Waits for the message that such a recv would get, and describes it without receiving it."""
        return self._core.probe(source, tag, timeout)

    def try_probe(self, source: int | None = None, *, tag: int | None = 0) -> Received | None:
        """As `probe`, but returns None if there is no such message yet. Polling a dead rank raises after 1 s."""
        return self._core.try_probe(source, tag)

    def broadcast_object(self, obj: Any = None, root: int = 0, *, timeout: Seconds | None = None) -> Any:
        """Returns the root's `obj` on the root, and a copy of it on the other ranks.

        The object calls pickle. If one rank cannot, all raise InvalidArgument, and the group remains usable.
        """
        return _objects.broadcast(self._core, obj, root, timeout)

    def all_gather_object(self, obj: Any, *, timeout: Seconds | None = None) -> list[Any]:
        """Returns a copy of each rank's `obj`, in rank order."""
        return _objects.all_gather(self._core, obj, timeout)

    def gather_object(self, obj: Any, root: int = 0, *, timeout: Seconds | None = None) -> list[Any] | None:
        """As `all_gather_object`, but returns None on all ranks except the root."""
        return _objects.gather(self._core, obj, root, timeout)

    def scatter_object(
        self, objects: Sequence[Any] | None = None, root: int = 0, *, timeout: Seconds | None = None
    ) -> Any:
        """Returns a copy of the root's `objects[r]` on rank r."""
        return _objects.scatter(self._core, objects, root, timeout)

    def send_object(self, obj: Any, destination: int, *, tag: int = 0, timeout: Seconds | None = None) -> None:
        """Sends `obj` to a `recv_object`. If it cannot be pickled, both calls raise InvalidArgument."""
        _objects.send(self._core, obj, destination, tag, timeout)

    def recv_object(self, source: int | None = None, *, tag: int | None = 0, timeout: Seconds | None = None) -> Any:
        """Returns the object of a `send_object`, or None from `NO_RANK`. To learn its source or tag, `probe` first."""
        return _objects.recv(self._core, source, tag, timeout)


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    address: str | None = None,
    port: int | None = None,
    store: Store | None = None,
    timeout: Seconds | None = None,
    name: str = "world",
    backend: str = "auto",
    placement_invariant: bool = False,
    device: int | None = None,
    device_type: str = "xpu",
) -> Group:
    """Performs the rendezvous and returns a group of all ranks, independent of `WORLD` and of any other group.

    Whatever is left out comes from the launcher; without one, the process is rank 0 of 1. Rank 0 serves the store at
    `address` and `port`, unless all ranks bring a `store`. `timeout` limits init and each call: by default
    `COLLIGO_TIMEOUT` seconds, or else 30 minutes. `name` is what errors call the group. With `placement_invariant`,
    results follow one fixed tree wherever the ranks run, which rules out vendor libraries. `backend`, `device` and
    `device_type` are as for `init_process_group`.
    """
    options = (
        _arguments.optional_integer("rank", rank, 0),
        _arguments.optional_integer("size", size, 1),
        "" if address is None else _arguments.text("address", address),
        _arguments.optional_integer("port", port, 1, 65535),
        _store.to_core(store),
        timeout,
        _arguments.text("name", name),
        _arguments.text("backend", backend),
        bool(placement_invariant),
    )
    binding = Binding(device_type, device)
    _program.declare()
    core = _core.init(*options)
    binding.bind(core.local_rank)
    return Group(core, binding, _store.NativeStore(core.store) if store is None else store)


def _close_groups(crash: BaseException | None) -> None:
    """Shuts down every open group at exit, which lets the calls in flight finish."""
    if crash is not None:  # Do not wait for calls that peers may never make. They will report this rank as lost.
        return
    for group in list(_open_groups):
        with contextlib.suppress(Error):
            group._core.shutdown()


@atexit.register
def _exit() -> None:
    # This runs while callbacks can still use the interpreter.
    try:
        _close_groups(_ending.uncaught())
    finally:
        _core.prepare_for_exit()


os.register_at_fork(after_in_child=_open_groups.clear)
