"""One rank of a torch job that must get its adapter from the wheel. It prints how long its first call took."""

import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

assert shutil.which("c++") is None
start = time.perf_counter()
dist.init_process_group("colligo")
rank, size = dist.get_rank(), dist.get_world_size()
total = torch.arange(5) + 10 * rank
dist.all_reduce(total)
seconds = time.perf_counter() - start
assert total.tolist() == [sum(index + 10 * each for each in range(size)) for index in range(5)]
assert Path(sys.modules["colligo.torch._build"].load().__file__).parents[1].name == "prebuilt"

# An error passes through the core, the adapter and torch, which different compilers have built.
try:
    dist.all_reduce(torch.ones(1 + rank))
except dist.DistBackendError as error:
    assert "ranks disagree" in str(error), error
else:
    sys.exit("the mismatch was not noticed")
print(f"torch {torch.__version__}: init and the first call took {seconds:.2f} s")
