"""Fault-tolerant training with torchft. Of three replicas, the last dies in the first step, and the others go on."""

import os

import regression
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torchft
from torchft.coordination import LighthouseServer


def train(replica, addresses, started):
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    model = regression.Model()
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,  # Otherwise one replica's samples are left out of the first step.
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=addresses.get(),
        replica_id=str(replica),
    )
    optimizer = torchft.Optimizer(manager, regression.optimizer(model))
    started.wait()
    while manager.current_step() < regression.STEPS:
        optimizer.zero_grad()  # This also finds a quorum, and makes its group.
        if replica == 2:
            os._exit(0)
        model(**regression.shard(replica, 2))["loss"].backward()
        # Not torchft's DistributedDataParallel, which fails an assertion after a failed all_reduce, on Gloo too.
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        optimizer.step()
    torch.save(regression.weights(model), f"weights{replica}.pt")
    manager.shutdown()


addresses = mp.SimpleQueue()
replicas = mp.start_processes(train, (addresses, mp.Barrier(3)), 3, join=False, start_method="fork")
# After the forks, because it starts threads.
lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2, join_timeout_ms=30_000)
for _ in replicas.pids():
    addresses.put(lighthouse.address())
while not replicas.join():
    pass
lighthouse.shutdown()
