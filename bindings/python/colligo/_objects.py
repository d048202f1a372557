"""The calls that move Python objects. Nothing else in the package unpickles what another rank has sent.

An object travels in *parts*. The first holds the lengths of the others, and then the pickle. Each of the others is the
memory of a large array, which pickle protocol 5 leaves out of the pickle so that it is not copied.
"""

import contextlib
import itertools
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from colligo import _arguments, _core
from colligo._arguments import Seconds
from colligo._errors import InvalidArgument, WrongType

Part: TypeAlias = bytes | bytearray | memoryview

_LEAST_OUT_OF_BAND = 32 << 10  # A shorter array costs less to copy than to send by a call of its own.
_FAILED = -1  # In place of the number of parts, for an object that could not be pickled.

# A message begins with a header: `_MAGIC`, the number of parts, the length of the first, and the tag with which the
# parts follow. The first part is in the same message if both fit in `_LONGEST_HEAD`.
_HEADER = struct.Struct("8sqqq")
_MAGIC = b"colligo\x01"
_LONGEST_HEAD = 4096
_part_tags = itertools.count(-(2**62), -1)  # One for each object, so that threads cannot take each other's parts.


def _pickle(obj: object) -> list[Part]:
    arrays: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _LEAST_OUT_OF_BAND:
            arrays.append(memory)
        return memory.nbytes < _LEAST_OUT_OF_BAND

    data = pickle.dumps(obj, protocol=5, buffer_callback=is_in_band)
    return [struct.pack(f"{len(arrays)}q", *map(len, arrays)) + data, *arrays]


def _room_for_arrays(first: Part, parts: int) -> list[Part]:
    return [bytearray(length) for length in struct.unpack_from(f"{parts - 1}q", first)]


def _unpickle(parts: Sequence[Part]) -> Any:
    first, *arrays = parts
    return pickle.loads(memoryview(first)[8 * len(arrays) :], buffers=arrays)


@contextlib.contextmanager
def _abort_on_failure(core: _core.Group) -> Iterator[None]:
    """Fails the group if this rank stops between two calls of one transfer, for which its peers would wait."""
    try:
        yield
    except BaseException as error:
        core.abort(f"{type(error).__name__} in the middle of moving an object")
        raise


class _Collective:
    """One collective on objects. It begins by telling all ranks the size of each object, or that there is none."""

    def __init__(self, core: _core.Group, name: str, timeout: Seconds | None) -> None:
        self.core = core
        self.name = name
        self.timeout = timeout
        self.root = 0
        self.own: dict[int, list[Part]] = {}
        self.counts: Sequence[int] = ()
        self.lengths: Sequence[int] = ()

    def with_root(self, root: int) -> "_Collective":
        try:
            self.root = _arguments.integer("root", root, 0, self.core.size - 1)
        except (TypeError, InvalidArgument) as error:
            with contextlib.suppress(InvalidArgument):
                self.core.refuse(str(error))
            raise (WrongType if isinstance(error, TypeError) else InvalidArgument)(str(error)) from None
        self.name += f" with root {self.root}"
        return self

    def begin(self, slots: int, objects: Callable[[], dict[int, object]], owner: int | None = None) -> None:
        """Pickles this rank's `objects()`, by slot. If any rank cannot, raises InvalidArgument on all ranks.

        `owner` is the rank that fills all the slots. Without one, each rank fills its own.
        """
        sizes = [0] * (2 * slots)
        failure = None
        try:
            self.own = {slot: _pickle(obj) for slot, obj in objects().items()}
        except Exception as error:
            failure = error
            sizes[0 if owner is not None else self.core.rank] = _FAILED
        for slot, parts in self.own.items():
            sizes[slot], sizes[slots + slot] = len(parts), len(parts[0])
        sizes = self.core.exchange(self.name, sizes, self.timeout)
        self.counts, self.lengths = sizes[:slots], sizes[slots:]
        culprits = [slot if owner is None else owner for slot, count in enumerate(self.counts) if count == _FAILED]
        if culprits:
            ranks = f"rank{'s' if len(culprits) > 1 else ''} {', '.join(map(str, culprits))}"
            reason = "" if failure is None else f": {type(failure).__name__}: {failure}"
            raise InvalidArgument(f"colligo: {self.name}: {ranks} had no usable object{reason}", culprits) from failure

    def move(self, wanted: Sequence[int], call: Callable[[list[Part], list[Part]], None]) -> list[Any]:
        """Returns the objects of the slots `wanted`.

        For each part in turn, `call(outputs, inputs)` moves that part of every object. It gets a buffer for each
        wanted slot and for each of this rank's own, which is empty if the object has fewer parts.
        """
        with _abort_on_failure(self.core):
            received: list[list[Part]] = [[bytearray(self.lengths[slot])] for slot in wanted]
            for index in range(max(self.counts)):
                call(_parts_at(index, received), _parts_at(index, list(self.own.values())))
                if index == 0:
                    for slot, parts in zip(wanted, received, strict=True):
                        parts += _room_for_arrays(parts[0], self.counts[slot])
        return [_unpickle(parts) for parts in received]

    def run(self, kind: int, output: object, input: object) -> None:
        self.core.run(kind, output, input, None, self.root, self.timeout, None, None)


def _parts_at(index: int, objects: list[list[Part]]) -> list[Part]:
    return [parts[index] if index < len(parts) else bytearray() for parts in objects]


def broadcast(core: _core.Group, obj: Any, root: int, timeout: Seconds | None) -> Any:
    call = _Collective(core, "broadcast_object", timeout).with_root(root)
    is_root = core.rank == call.root
    call.begin(1, lambda: {0: obj} if is_root else {}, call.root)
    copies = call.move([] if is_root else [0], lambda out, own: call.run(_core.BROADCAST, (own or out)[0], None))
    return obj if is_root else copies[0]


def all_gather(core: _core.Group, obj: Any, timeout: Seconds | None) -> list[Any]:
    call = _Collective(core, "all_gather_object", timeout)
    call.begin(core.size, lambda: {core.rank: obj})
    return call.move(range(core.size), lambda out, own: call.run(_core.ALL_GATHER, out, own[0]))


def gather(core: _core.Group, obj: Any, root: int, timeout: Seconds | None) -> list[Any] | None:
    call = _Collective(core, "gather_object", timeout).with_root(root)
    is_root = core.rank == call.root
    call.begin(core.size, lambda: {core.rank: obj})
    objects = call.move(range(core.size if is_root else 0), lambda out, own: call.run(_core.GATHER, out, own[0]))
    return objects if is_root else None


def scatter(core: _core.Group, objects: Sequence[Any] | None, root: int, timeout: Seconds | None) -> Any:
    call = _Collective(core, "scatter_object", timeout).with_root(root)

    def by_rank() -> dict[int, object]:
        if core.rank != call.root:
            return {}
        if objects is None or len(objects) != core.size:
            given = "None" if objects is None else len(objects)
            raise ValueError(f"the root needs an object for each of {core.size} ranks, and has {given}")
        return {rank: objects[rank] for rank in range(core.size)}

    call.begin(core.size, by_rank, call.root)
    return call.move([core.rank], lambda out, own: call.run(_core.SCATTER, out[0], own))[0]


def send(core: _core.Group, obj: Any, destination: int, tag: int, timeout: Seconds | None) -> None:
    if destination == _core.NO_RANK:
        return
    try:
        parts = _pickle(obj)
    except Exception as error:
        core.send(_HEADER.pack(_MAGIC, _FAILED, 0, 0), destination, tag, timeout)
        message = f"colligo: send_object: cannot pickle the object: {type(error).__name__}: {error}"
        raise InvalidArgument(message, [core.rank]) from error
    part_tag = next(_part_tags)
    head = _HEADER.pack(_MAGIC, len(parts), len(parts[0]), part_tag)
    if _HEADER.size + len(parts[0]) <= _LONGEST_HEAD:
        head += parts.pop(0)
    core.send(head, destination, tag, timeout)
    if parts:
        with _abort_on_failure(core):
            for part in parts:
                core.send(part, destination, part_tag, timeout)


def recv(core: _core.Group, source: int | None, tag: int | None, timeout: Seconds | None) -> Any:
    head = bytearray(_LONGEST_HEAD)
    sender, received = core.recv(head, source, tag, timeout)
    if sender == _core.NO_RANK:
        return None
    magic, count, length, part_tag = _HEADER.unpack_from(head)
    if magic != _MAGIC or received < _HEADER.size:
        raise InvalidArgument(f"colligo: recv_object: rank {sender}'s message is not from send_object", [sender])
    if count == _FAILED:
        raise InvalidArgument(f"colligo: recv_object: rank {sender} could not pickle its object", [sender])
    with _abort_on_failure(core):
        first = head[_HEADER.size : received]
        if not first:
            core.recv(first := bytearray(length), sender, part_tag, timeout)
        arrays = _room_for_arrays(first, count)
        for part in arrays:
            core.recv(part, sender, part_tag, timeout)
    return _unpickle([first, *arrays])
