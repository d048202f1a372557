"""A script that has never heard of Colligo, and constructs `ProcessGroupGloo` in each way that frameworks do."""

import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed import ProcessGroup, ProcessGroupGloo, rpc

LIMIT = timedelta(seconds=120)


def options(timeout):
    made = ProcessGroupGloo._Options()
    made._timeout = timeout
    made._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return made


WAYS = {
    "positional": lambda *place: ProcessGroupGloo(*place, LIMIT),
    "keyword": lambda *place: dist.distributed_c10d.ProcessGroupGloo(*place, timeout=LIMIT),
    "seconds": lambda *place: torch._C._distributed_c10d.ProcessGroupGloo(*place, LIMIT.total_seconds()),
    "options": lambda *place: ProcessGroupGloo(*place, options(LIMIT)),
}


def train_on(backend, store, rank):
    """Builds a group around the backend as torchft and vLLM do, and checks DDP's mean gradient on it."""
    group = ProcessGroup(store, rank, 2)
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    backend._set_sequence_number_for_group()
    backend.options.global_ranks_in_group = [0, 1]
    group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, backend)
    # DDP casts the backend of a group that is named "gloo" to Gloo's class.
    assert (group.name() == "gloo") == (backend.name() == "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    model(torch.tensor([[rank + 1.0, 10.0 * rank]])).backward()
    assert model.module.weight.grad.tolist() == [[1.5, 5.0]]


def main(rank, folder):
    for way, construct in WAYS.items():
        store = dist.FileStore(f"{folder}/{way}", 2)
        backend = construct(store, rank, 2)
        assert isinstance(backend, ProcessGroupGloo)
        assert backend.options._timeout == LIMIT
        backend._set_default_timeout(2 * LIMIT)
        assert backend.options._timeout == 2 * LIMIT
        train_on(backend, store, rank)
        if rank == 0:
            print(f"{way}: served by {backend.name()}", flush=True)

    meeting = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/rpc", num_worker_threads=2, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=meeting)
    assert rpc.rpc_sync(f"worker{1 - rank}", torch.add, (torch.ones(1), rank)) == 1 + rank
    rpc.shutdown()

    class Subclass(ProcessGroupGloo):
        pass

    if rank == 0:
        alone = Subclass(dist.HashStore(), 0, 1)
        print(f"subclass: served by {alone.name()}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(main, (folder,), 2, start_method="fork")
