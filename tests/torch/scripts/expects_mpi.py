import torch
import torch.distributed as dist

assert dist.is_mpi_available()
dist.init_process_group("mpi")
rank = dist.get_rank()
for group in (None, dist.new_group([0, 1])):
    dist.all_reduce(tensor := torch.tensor([rank + 1]), group=group)
print(f"{dist.get_backend()} rank {rank} of {dist.get_world_size()} has {tensor.item()}\n", end="")
