"""Every call of torch.distributed, written once for any dtype, shape, layout, device and way of waiting.

The expected values are computed by each rank alone, on the CPU, from the inputs of all ranks.
"""

import dataclasses
import math

import torch
import torch.distributed as dist
from waiting import eventually

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *FLOAT8, *COMPLEX]

FACTOR = 0.25
# How to reduce a stack of wide values over its first dimension, and the dtypes for which that is defined.
OPS = {
    "SUM": (lambda stack: stack.sum(0), DTYPES),
    "PRODUCT": (lambda stack: stack.prod(0), [torch.bool, *INTEGERS, *FLOATS, *FLOAT8]),
    "MIN": (lambda stack: stack.amin(0), [torch.bool, *INTEGERS, *FLOATS, *FLOAT8]),
    "MAX": (lambda stack: stack.amax(0), [torch.bool, *INTEGERS, *FLOATS, *FLOAT8]),
    "AVG": (lambda stack: stack.sum(0) / len(stack), [*INTEGERS, *FLOATS, *FLOAT8, *COMPLEX]),
    "PREMUL_SUM": (lambda stack: stack.sum(0) * FACTOR, [*FLOATS, *FLOAT8]),
    "BAND": (lambda stack: fold(torch.bitwise_and, stack), [torch.bool, *INTEGERS]),
    "BOR": (lambda stack: fold(torch.bitwise_or, stack), [torch.bool, *INTEGERS]),
    "BXOR": (lambda stack: fold(torch.bitwise_xor, stack), [torch.bool, *INTEGERS]),
}


def fold(combine, stack):
    return stack[0] if len(stack) == 1 else combine(stack[0], fold(combine, stack[1:]))


def widen(tensor):
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def concatenate(tensors):
    return torch.cat([tensor.reshape(tensor.shape or (1,)) for tensor in tensors])


@dataclasses.dataclass
class Case:
    dtype: torch.dtype = torch.float32
    shape: tuple = (3, 7)
    layout: str = "contiguous"
    op: str = "SUM"
    waiting: str = "blocking"
    uneven: bool = False
    device: str = "cpu"

    def __post_init__(self):
        self.rank, self.ranks = dist.get_rank(), range(dist.get_world_size())
        self.root = self.ranks[-1]
        self.guards = []

    @property
    def reduce_op(self):
        return dist._make_nccl_premul_sum(FACTOR) if self.op == "PREMUL_SUM" else getattr(dist.ReduceOp, self.op)

    def values(self, rank, part=0, key=None):
        """Wide values from 0 to 5, so exact in every dtype. In an uneven case, `key` decides the number of rows."""
        shape = ((key * 5 + 2) % 7, *self.shape[1:]) if self.uneven and key is not None else self.shape
        numbers = torch.randint(6, (2, math.prod(shape)), generator=torch.Generator().manual_seed(rank * 1009 + part))
        if self.dtype.is_complex:
            return torch.complex(*numbers.double()).reshape(shape)
        return widen((numbers[0] % 2 if self.dtype == torch.bool else numbers[0]).reshape(shape).to(self.dtype))

    def reduced(self, part=0, key=None):
        return OPS[self.op][0](torch.stack([self.values(rank, part, key) for rank in self.ranks]))

    def tensor(self, values):
        """The values in this case's dtype and layout, which differs between ranks where it can."""
        values = values.to(self.dtype).to(self.device, copy=True)
        if self.layout == "strided":
            spread = torch.stack([values, torch.full_like(values, 9)], -1)
            self.guards.append(spread[..., 1])
            return spread[..., 0]
        if self.layout == "transposed" and self.rank % 2:
            return values.t().contiguous().t()
        if self.layout == "offset":
            padded = torch.full((values.numel() + self.rank + 2,), 9, dtype=self.dtype, device=self.device)
            self.guards += [padded[: self.rank + 1], padded[-1:]]
            return padded[self.rank + 1 : -1].view(values.shape).copy_(values)
        return values

    def mine(self, part=0, key=None):
        return self.tensor(self.values(self.rank, part, key))

    def room_for(self, wanted):
        return [self.tensor(torch.full_like(values, 7)) for values in wanted]

    def call(self, function, *arguments):
        self.finish(function(*arguments, async_op=self.waiting != "blocking"))

    def finish(self, work):
        if isinstance(work, dist.Work) and self.waiting == "future":
            work.get_future().wait()
        elif isinstance(work, dist.Work) and self.waiting == "polling":
            eventually(work.is_completed)
        elif work is not None:
            work.wait()

    def expect(self, tensors, wanted):
        inexact = self.op == "AVG" and self.dtype in (torch.float32, torch.float64, *COMPLEX[1:])
        for tensor, values in zip(tensors, wanted, strict=True):
            tolerance = torch.finfo(self.dtype).eps if inexact else 0
            torch.testing.assert_close(widen(tensor), widen(values.to(self.dtype)), rtol=tolerance, atol=0)
        assert all((guard == 9).all() for guard in self.guards), "memory beside a tensor was written"


def broadcast(case):
    tensor = case.mine()
    case.call(dist.broadcast, tensor, case.root)
    case.expect([tensor], [case.values(case.root)])


def all_reduce(case):
    tensor = case.mine()
    case.call(dist.all_reduce, tensor, case.reduce_op)
    case.expect([tensor], [case.reduced()])


def all_reduce_coalesced(case):
    tensors = [case.mine(part, part) for part in range(3)]
    case.call(dist.all_reduce_coalesced, tensors, case.reduce_op)
    case.expect(tensors, [case.reduced(part, part) for part in range(3)])


def reduce(case):
    tensor = case.mine()
    case.call(dist.reduce, tensor, case.root, case.reduce_op)
    case.expect([tensor], [case.reduced() if case.rank == case.root else case.values(case.rank)])


def all_gather(case):
    wanted = [case.values(rank, key=rank) for rank in case.ranks]
    outputs = case.room_for(wanted)
    case.call(dist.all_gather, outputs, case.mine(key=case.rank))
    case.expect(outputs, wanted)


def all_gather_into_tensor(case):
    wanted = [concatenate(case.values(rank) for rank in case.ranks)]
    outputs = case.room_for(wanted)
    case.call(dist.all_gather_into_tensor, outputs[0], case.mine())
    case.expect(outputs, wanted)


def all_gather_coalesced(case):
    wanted = [[case.values(rank, part, part) for part in range(2)] for rank in case.ranks]
    outputs = [case.room_for(row) for row in wanted]
    case.call(dist.all_gather_coalesced, outputs, [case.mine(part, part) for part in range(2)])
    for row, values in zip(outputs, wanted, strict=True):
        case.expect(row, values)


def gather(case):
    wanted = [case.values(rank, key=rank) for rank in case.ranks] if case.rank == case.root else []
    outputs = case.room_for(wanted)
    case.call(dist.gather, case.mine(key=case.rank), outputs or None, case.root)
    case.expect(outputs, wanted)


def gather_single(case):
    wanted = [concatenate(case.values(rank) for rank in case.ranks)] if case.rank == case.root else []
    outputs = case.room_for(wanted)
    case.call(dist.gather_single, case.mine(), outputs[0] if outputs else None, case.root)
    case.expect(outputs, wanted)


def scatter(case):
    wanted = [case.values(case.root, case.rank, case.rank)]
    outputs = case.room_for(wanted)
    inputs = [case.mine(rank, rank) for rank in case.ranks] if case.rank == case.root else None
    case.call(dist.scatter, outputs[0], inputs, case.root)
    case.expect(outputs, wanted)


def reduce_scatter(case):
    wanted = [case.reduced(case.rank, case.rank)]
    outputs, inputs = case.room_for(wanted), [case.mine(rank, rank) for rank in case.ranks]
    case.call(dist.reduce_scatter, outputs[0], inputs, case.reduce_op)
    case.expect(outputs + inputs, wanted + [case.values(case.rank, rank, rank) for rank in case.ranks])


def reduce_scatter_tensor(case):
    wanted = [concatenate([case.reduced(case.rank)])]
    outputs, whole = case.room_for(wanted), concatenate(case.values(case.rank, rank) for rank in case.ranks)
    case.call(dist.reduce_scatter_tensor, outputs[0], case.tensor(whole), case.reduce_op)
    case.expect(outputs, wanted)


def all_to_all(case):
    wanted = [case.values(rank, case.rank, 3 * rank + case.rank) for rank in case.ranks]
    outputs = case.room_for(wanted)
    case.call(dist.all_to_all, outputs, [case.mine(rank, 3 * case.rank + rank) for rank in case.ranks])
    case.expect(outputs, wanted)


def all_to_all_single(case):
    received = [case.values(rank, case.rank, 3 * rank + case.rank) for rank in case.ranks]
    sent = [case.values(case.rank, rank, 3 * case.rank + rank) for rank in case.ranks]
    splits = [[len(block) for block in side] if case.uneven else None for side in (received, sent)]
    wanted = [concatenate(received)]
    outputs = case.room_for(wanted)
    case.call(dist.all_to_all_single, outputs[0], case.tensor(concatenate(sent)), *splits)
    case.expect(outputs, wanted)


def ring(case):
    left, right = case.ranks[case.rank - 1], (case.rank + 1) % len(case.ranks)
    wanted = [case.values(left, key=left)]
    outputs = case.room_for(wanted)
    calls = [dist.P2POp(dist.isend, case.mine(key=case.rank), right), dist.P2POp(dist.irecv, outputs[0], left)]
    for work in dist.batch_isend_irecv(calls):
        case.finish(work)
    case.expect(outputs, wanted)


REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
MOVING = [broadcast, all_gather, all_gather_into_tensor, all_gather_coalesced, gather, scatter, all_to_all]
MOVING += [all_to_all_single, ring, *([gather_single] if hasattr(dist, "gather_single") else [])]

LAYOUTS = ["contiguous", "strided", "transposed", "offset"]
WAITS = ["blocking", "wait", "future", "polling"]
FORMS = [{"layout": layout, "waiting": waiting} for layout in LAYOUTS for waiting in WAITS]
FORMS += [{"shape": shape} for shape in [(), (0, 4), (1,), (701, 509)]]
FORMS += [{"uneven": True}, {"uneven": True, "layout": "strided", "waiting": "future"}]


def sweep(calls, variants, **common):
    for call in calls:
        for variant in variants:
            try:
                call(Case(**common, **variant))
            except Exception as error:
                raise AssertionError(f"{call.__name__} with {variant}") from error


def sparse_all_reduce(device="cpu"):
    rank, ranks = dist.get_rank(), range(dist.get_world_size())

    def entries(of):
        """Rank 0 has none, and the others repeat some of theirs."""
        generator = torch.Generator().manual_seed(of)
        indices = torch.randint(4, (2, 6 * of), generator=generator)
        values = torch.randint(9, (6 * of, 3), generator=generator).float()
        return torch.sparse_coo_tensor(indices, values, (4, 5, 3), check_invariants=True)

    total = sum(entries(of).to_dense() for of in ranks)
    for op, wanted in [(dist.ReduceOp.SUM, total), (dist.ReduceOp.AVG, total / len(ranks))]:
        tensor = entries(rank).to(device)
        (result,) = dist.all_reduce(tensor, op, async_op=True).get_future().wait()
        assert result.is_sparse
        torch.testing.assert_close([tensor.to_dense().cpu(), result.to_dense().cpu()], [wanted, wanted])
