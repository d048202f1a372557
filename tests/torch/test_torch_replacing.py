"""What COLLIGO_REPLACE reaches and leaves alone, backends made from a store, and torch inside `colligo.launcher`."""

import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch_ranks import PATIENCE, on_ranks, python

import colligo
import colligo.torch
from colligo.torch import _hooks

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.parametrize(("replaced", "server"), [("gloo", "colligo"), ("ccl", "gloo")])
def test_replacing_gloo_reaches_code_that_constructs_it(replaced, server):
    output = python(SCRIPTS / "constructs_gloo.py", COLLIGO_REPLACE=replaced, TP_SOCKET_IFNAME="lo")
    served = [line for line in output.splitlines() if ": served by " in line]
    ways = ["positional", "keyword", "seconds", "options"]
    assert served == [*(f"{way}: served by {server}" for way in ways), "subclass: served by gloo"]
    assert ("Subclass subclasses ProcessGroupGloo, so it stays on Gloo" in output) == (server == "colligo")


@pytest.mark.parametrize(
    ("replaced", "accelerator", "chosen", "for_cuda"),
    [
        ({"gloo"}, "cuda", "cpu:colligo,cuda:nccl", "nccl"),
        ({"gloo", "mpi"}, "xpu", "cpu:colligo,xpu:xccl", "nccl"),
        ({"gloo", "nccl"}, "cuda", "colligo", "colligo"),
        ({"gloo"}, None, "colligo", "nccl"),
    ],
)
@on_ranks(1)
def test_an_accelerator_keeps_its_backend_if_not_listed(rank, replaced, accelerator, chosen, for_cuda, monkeypatch):
    monkeypatch.setattr(dist.Backend, "default_device_backend_map", {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"})
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator and torch.device(accelerator))
    _hooks._stand_in(types.SimpleNamespace(Backend=dist.Backend, is_gloo_available=lambda: False), replaced)
    assert _hooks._translate("undefined", replaced) == chosen
    assert dist.get_default_backend_for_device("cuda") == for_cuda  # What `device_id=` chooses.


@on_ranks(3)
def test_new_backend_has_its_own_members_and_order(rank, tmp_path):
    if rank == 1:
        return
    place = {2: 0, 0: 1}[rank]
    store = dist.FileStore(str(tmp_path / "store"), 2)
    for turn in range(2):  # A store can be used again.
        backend = colligo.torch.new_backend(store, place, 2, timedelta(seconds=PATIENCE))
        assert (backend.name(), backend.rank(), backend.size()) == ("colligo", place, 2)
        gathered = [torch.empty(2), torch.empty(2)]
        backend.allgather([gathered], [torch.tensor([rank, 10.0 + turn])]).wait()
        assert [part.tolist() for part in gathered] == [[2, 10 + turn], [0, 10 + turn]]
        backend.shutdown()


def test_new_backend_joins_processes_of_different_jobs(tmp_path):
    """As for torchft's replicas, each of which has a torchrun of its own that may have restarted it."""

    def replica(rank):
        job = {
            "RANK": "0",
            "WORLD_SIZE": "1",
            "TORCHELASTIC_RUN_ID": f"job{rank}",
            "TORCHELASTIC_RESTART_COUNT": str(rank),
        }
        return python(SCRIPTS / "joins_another_job.py", tmp_path / "store", str(rank), str(PATIENCE), **job)

    with ThreadPoolExecutor() as pool:
        for rank, output in enumerate(pool.map(replica, range(2))):
            assert f"rank {rank} has 11.0" in output


@on_ranks(1)
def test_new_backend_names_a_missing_rank_and_a_bad_argument(rank):
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        colligo.torch.new_backend(dist.HashStore(), 0, 2, timedelta(seconds=0.3))
    with pytest.raises(ValueError, match="rank must be at most 1, not 2"):
        colligo.torch.new_backend(dist.HashStore(), 2, 2)
    with pytest.raises(TypeError, match=r"store must be a torch\.distributed\.Store, not str"):
        colligo.torch.new_backend("localhost:29500", 0, 1)
    with pytest.raises(TypeError, match="timeout must be a timedelta, not int"):
        colligo.torch.new_backend(dist.HashStore(), 0, 1, 5)


@pytest.mark.parametrize("backend", ["colligo", "gloo"])
def test_init_process_group_inside_launcher(backend, monkeypatch):
    # What an outer torchrun would have left.
    outer = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in {**outer, "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)

    @colligo.launcher(3, device_type="cpu")
    def total():
        dist.init_process_group(backend, timeout=timedelta(seconds=PATIENCE))
        dist.all_reduce(tensor := torch.tensor([10.0 ** dist.get_rank()]))
        colligo.WORLD.barrier()
        return dist.get_rank(), tensor.item()

    assert total() == [(rank, 111) for rank in range(3)]


def test_init_process_group_inside_launcher_names_a_rank_that_has_returned():
    @colligo.launcher(2, device_type="cpu")
    def only_rank_0():
        if colligo.get_rank() == 0:
            dist.init_process_group("colligo", timeout=timedelta(seconds=PATIENCE))

    with pytest.raises(dist.DistStoreError, match="rank 1 returned from its function"):
        only_rank_0()
