"""What a tensor has beyond its bytes: its shape, and the flags of negated and conjugate views."""

import collective_suite as suite
import pytest
import torch
import torch.distributed as dist
from collective_suite import Case
from torch_ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def three(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.clone() for _ in range(3)]


CALLS = [
    lambda x, group: dist.broadcast(x, 0, group=group),
    lambda x, group: dist.all_reduce(x, group=group, async_op=True).wait(),
    lambda x, group: dist.all_reduce(x.to(torch.complex64), group=group),
    lambda x, group: dist.all_reduce_coalesced([torch.ones(3), x], group=group),
    lambda x, group: dist.reduce(x, 0, group=group),
    lambda x, group: dist.all_gather(three(x), x, group=group),
    lambda x, group: dist.all_gather_into_tensor(torch.stack(three(x)), x, group=group),
    lambda x, group: dist.all_gather_into_tensor(torch.cat(three(x)), x, group=group),
    lambda x, group: dist.gather(x, three(x) if group.rank() == 0 else None, 0, group=group),
    lambda x, group: dist.scatter(x, three(x) if group.rank() == 0 else None, 0, group=group),
    lambda x, group: dist.reduce_scatter(x, three(x), group=group),
    lambda x, group: dist.reduce_scatter_tensor(x, torch.cat(three(x)), group=group),
    lambda x, group: dist.all_to_all(three(x), three(x), group=group),
    lambda x, group: dist.all_to_all_single(torch.cat(three(x)), torch.cat(three(x)), group=group),
]


@on_ranks()
def test_every_collective_compares_shapes(rank: int) -> None:
    for call in CALLS:
        call(torch.ones([(4, 5), (20,), (4, 1, 5)][rank]), dist.group.WORLD)
        with pytest.raises(dist.DistBackendError, match=r"(?s)ranks disagree(?=.*, 5[,)])(?=.*5, 4)"):
            call(torch.ones(4, 5).t() if rank == 1 else torch.ones(4, 5), dist.new_group())


@on_ranks(2)
def test_widened_float8_is_not_float32(rank: int) -> None:
    with pytest.raises(dist.DistBackendError, match="of Float8_e5m2"):
        dist.all_reduce(torch.ones(4).to(torch.float8_e5m2 if rank else torch.float32))


@on_ranks(2)
def test_messages_compare_shapes_and_kinds_of_float8(rank: int) -> None:
    values = torch.arange(6.0).view(2, 3)
    for sent, misfit, word in [
        (values, torch.empty(3, 2), r"shape \(2, 3\), but the buffer has shape \(3, 2\)"),
        (values.to(torch.float8_e5m2), torch.empty(2, 3, dtype=torch.float8_e4m3fn), "Float8_e5m2, but.*e4m3fn"),
        (values.to(torch.float8_e5m2), torch.empty(2, 3, dtype=torch.uint8), "Float8_e5m2, but.*uint8"),
    ]:
        if rank == 0:
            dist.send(sent, 1)
            continue
        with pytest.raises(dist.DistBackendError, match=word):
            dist.recv(misfit, 0)
        dist.recv(flat := torch.empty(6, dtype=sent.dtype), 0)
        assert flat.float().tolist() == [0, 1, 2, 3, 4, 5]


class ViewCase(Case):
    """The ranks but the first pass their values as lazily negated or conjugated views."""

    def tensor(self, values: torch.Tensor) -> torch.Tensor:
        plain = super().tensor(values)
        if self.rank == 0:
            return plain
        view = plain.conj_physical().conj() if self.dtype.is_complex else torch.complex(plain, -plain).conj().imag
        assert view.is_neg() or view.is_conj()
        return view


@on_ranks()
def test_negated_views_are_read_and_written_in_every_call(rank: int) -> None:
    for call in suite.MOVING + suite.REDUCING:
        for options in ({}, {"waiting": "future"}, {"shape": (1,)}):
            call(ViewCase(**options))


@on_ranks()
def test_conjugate_views_are_read_and_written(rank: int) -> None:
    # Through the group's own methods, because `torch.distributed` refuses such views in most of its functions.
    case, group = ViewCase(dtype=torch.complex64), dist.group.WORLD
    group.allreduce([tensor := case.mine()]).wait()
    case.expect([tensor], [case.reduced()])
    wanted = [case.values(of) for of in case.ranks]
    group.allgather([outputs := case.room_for(wanted)], [case.mine()]).wait()
    case.expect(outputs, wanted)
    sending = group.send([case.mine()], (rank + 1) % 3, 0)
    group.recv([tensor], (rank - 1) % 3, 0).wait()
    sending.wait()
    case.expect([tensor], [wanted[rank - 1]])


@on_ranks()
def test_functional_collectives_write_negated_views(rank: int) -> None:
    case, functional = ViewCase(), torch.ops._c10d_functional
    functional.wait_tensor(functional.all_reduce_(tensor := case.mine(), "sum", dist.group.WORLD.group_name))
    case.expect([tensor], [case.reduced()])


@on_ranks(2)
def test_other_backends_still_get_resolved_views(rank: int) -> None:
    case = ViewCase()
    dist.all_gather(outputs := [torch.empty(3, 7), torch.empty(3, 7)], case.mine(), dist.new_group(backend="gloo"))
    case.expect(outputs, [case.values(0), case.values(1)])


@on_ranks(2)
def test_an_average_of_sparse_integers_is_divided_toward_zero(rank: int) -> None:
    dist.all_reduce(tensor := torch.tensor([7 * rank, 0, -3 - 4 * rank - rank]).to_sparse(), dist.ReduceOp.AVG)
    assert tensor.to_dense().tolist() == [3, 0, -5]


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@on_ranks(2)
def test_quantised_tensors_are_refused(rank: int) -> None:
    with pytest.raises(dist.DistBackendError, match="quantised tensors cannot be sent"):
        dist.broadcast(torch.quantize_per_tensor(torch.ones(2), 0.5 + rank, 0, torch.qint8), 0)
    suite.all_reduce(Case())
