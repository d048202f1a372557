"""What torch's own dump functions show of Colligo's calls."""

import json
import pickle

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch_ranks import on_ranks
from waiting import eventually

pytestmark = pytest.mark.skipif(torch.__version__ < "2.16", reason="older versions record only their own backends")


@pytest.fixture
def recording(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    monkeypatch.setenv("TORCH_FR_DUMP_ON_TIMEOUT", "1")
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "rank"))


def entries():
    return json.loads(c10d._dump_fr_trace_json(backend="colligo")).get("entries", [])


def states(records):
    return [(record["profiling_name"], record["state"]) for record in records]


@on_ranks(2)
def test_nothing_is_recorded_unless_it_is_asked_for(rank):
    dist.barrier()
    assert entries() == []


@pytest.mark.usefixtures("recording")
@on_ranks(2)
def test_calls_are_recorded_with_their_tensors(rank):
    dist.all_reduce(torch.ones(2, 3))
    dist.broadcast(torch.ones(4, dtype=torch.int64), 0, async_op=True)
    (dist.send if rank == 0 else dist.recv)(torch.ones(5), 1 - rank)
    eventually(lambda: all(record["retired"] for record in entries()))

    records = pickle.loads(c10d._dump_fr_trace(backend="colligo"))["entries"]
    names = [record["profiling_name"].split()[0] for record in records]
    assert names == ["colligo:all_reduce", "colligo:broadcast", ["colligo:send", "colligo:recv"][rank]]
    assert [record["state"] for record in records] == ["completed"] * 3
    assert [record["input_sizes"] for record in records[:2]] == [[[2, 3]], [[4]]]
    assert records[1]["input_dtypes"] == ["Long"]


@pytest.mark.usefixtures("recording")
@on_ranks(2)
def test_a_call_that_hangs_stands_out_and_a_failure_writes_the_record(rank, tmp_path):
    dist.barrier()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        wanted = [("colligo:barrier", "completed"), ("colligo:all_reduce", "scheduled")]
        assert states(entries()) == wanted
        dist.group.WORLD.abort()
        with pytest.raises(dist.DistBackendError):
            work.wait()
        assert states(pickle.loads((tmp_path / "rank0").read_bytes())["entries"]) == wanted


@pytest.mark.usefixtures("recording")
@on_ranks()
def test_a_shrunk_group_is_recorded_too(rank):
    if rank > 0:
        dist.shrink_group([0])
        dist.all_reduce(torch.ones(1))
        assert states(entries()) == [("colligo:all_reduce", "completed")]
