"""DDP training that loses a rank, goes on without it, and takes in its replacement.

    colligo run -n 3 --on-failure restart python elastic_ddp.py --kill 0

A `colligo.Group` keeps track of who is in the job. Whenever that changes, torch's process group is made anew, and the
rank that has come furthest gives its state to the others. No checkpoint is read, and any rank may be the one lost.
"""

import argparse
import hashlib
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import colligo
import colligo.torch

STEPS, BATCH, WIDTH = 30, 48, 16
PATIENCE = timedelta(minutes=3)


class Trainer:
    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        self.device = device
        self.model = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9)
        self.step = 0

    def catch_up(self) -> None:
        """A replacement has nothing, and a loss in mid-step may leave some ranks a step ahead of the others."""
        steps = [0] * dist.get_world_size()
        dist.all_gather_object(steps, self.step)
        state = [self.step, self.model.state_dict(), self.optimizer.state_dict()]
        dist.broadcast_object_list(state, src=steps.index(max(steps)))
        self.step = state[0]
        self.model.load_state_dict(state[1])
        self.optimizer.load_state_dict(state[2])

    def train_step(self, ddp: nn.Module) -> None:
        """The ranks share out one batch, so the result does not depend on how many they are."""
        batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(self.step))
        inputs = batch[dist.get_rank() :: dist.get_world_size()].to(self.device)
        errors = ddp(inputs) - inputs.sum(1, keepdim=True).sin()
        self.optimizer.zero_grad()
        (errors.square().sum() * dist.get_world_size() / BATCH).backward()
        self.optimizer.step()
        self.step += 1


def train(trainer: Trainer, job: colligo.Group, full_size: int, doomed: bool) -> colligo.Group | None:
    """Trains to the end and returns None, or until replacements have come and returns the group that has them."""
    store = colligo.torch.new_store(job, PATIENCE)
    dist.init_process_group("colligo", store=store, rank=job.rank, world_size=job.size, timeout=PATIENCE)
    try:
        trainer.catch_up()
        if job.rank == 0:
            print(f"step {trainer.step}: training on ranks {job.key}", flush=True)
        ddp = DistributedDataParallel(trainer.model)
        while trainer.step < STEPS:
            if doomed and trainer.step == STEPS // 3:
                os.kill(os.getpid(), signal.SIGKILL)
            trainer.train_step(ddp)
            # Looking for a replacement costs little. This run is so short that it also waits for one before it ends.
            patience = PATIENCE if trainer.step >= STEPS - 5 else 0
            if job.size < full_size and (whole := job.regrow(patience)):
                return whole
        return None
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="DDP training that survives the loss of a rank.")
    parser.add_argument("--kill", type=int, metavar="RANK", help="have this rank kill itself, once")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    job = colligo.init()  # In a replacement, this returns when the others regrow.
    trainer = Trainer(options.device)  # After init, which has made this rank's own GPU the current one.
    full_size = job.size
    doomed = job.rank == options.kill and not job.newcomers
    while True:
        try:
            if not (whole := train(trainer, job, full_size, doomed)):
                break
            job = whole
        except (colligo.Error, dist.DistError):
            survivors = job.shrink()
            if survivors.size == job.size:  # Nobody was lost, so the same error would come again.
                raise
            job = survivors

    weights = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    digest = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]
    print(f"rank {job.rank} of {job.size} ends with weights {digest}, of norm {weights.norm():.6f}")


if __name__ == "__main__":
    main()
