"""A torch job that moves to oneCCL and back while it runs."""

from pathlib import Path

import torch
import torch.distributed as dist

import colligo


def oneccl_has_started():
    return "libfabric" in Path("/proc/self/maps").read_text()


def block(sender, receiver):
    return torch.arange(1000.0) + 10 * sender + receiver


def scatter_and_gather():
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    own = torch.empty(1000)
    dist.reduce_scatter(own, [block(rank, receiver) for receiver in ranks])
    everyone = [torch.empty(1000) for _ in ranks]
    dist.all_gather(everyone, own)
    for receiver in ranks:
        assert torch.equal(everyone[receiver], sum(block(sender, receiver) for sender in ranks))


dist.init_process_group("colligo")
scatter_and_gather()
invariant = dist.new_group(pg_options={"placement_invariant": True})
with colligo.override_backend("ccl"):  # A split inherits the option, which rules out vendors' libraries.
    dist.all_reduce(torch.ones(1), group=invariant.split_group([0, 1], group_name="split"))
assert not oneccl_has_started()
with colligo.override_backend("ccl"):
    scatter_and_gather()
assert oneccl_has_started()
scatter_and_gather()
dist.destroy_process_group()
print("switched and back")
