"""The first group of three ranks to reach oneCCL leaves one of them out."""

import torch
import torch.distributed as dist

import colligo

dist.init_process_group("colligo")
rank = dist.get_rank()
pair = dist.new_group([1, 2])
with colligo.override_backend("ccl"):
    if rank > 0:
        dist.all_reduce(tensor := torch.tensor([rank + 1]), group=pair)
        assert tensor == 5
    dist.all_reduce(tensor := torch.tensor([rank + 1]))
    assert tensor == 6
dist.destroy_process_group()
