"""Times DeepSpeed's shared-memory all_reduce beside Colligo's with the loop of torch_bench.py, as one rank of a job."""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import colligo
from torch_bench import Contender, measure

# Each dtype, and the vector instructions without which DeepSpeed does not use its kernel for it: AVX2 and AVX-512.
KERNEL_LEVELS = {"float32": 1, "bfloat16": 2}

Functions = dict[str, Callable[[torch.Tensor], object]]


@dataclasses.dataclass
class AllReduce(Contender):
    function: Callable[[torch.Tensor], object]

    def call(self, op: str) -> Callable[..., object]:
        function = self.function
        return lambda group, whole, other, part: function(whole)

    def check(self, size: int, dtype: torch.dtype) -> None:
        """The values are whole numbers whose sums bfloat16 holds exactly."""
        positions = torch.arange(size // dtype.itemsize)
        inputs = [((positions + 7 * rank) % 61).to(dtype) for rank in range(dist.get_world_size())]
        mine = inputs[dist.get_rank()].clone()
        self.function(mine)
        torch.testing.assert_close(mine, sum(inputs), rtol=0, atol=0)


def start_deepspeed() -> tuple[Functions, int]:
    """Compiles and starts its kernel. Returns the two ways to call it, and this processor's level."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    import deepspeed

    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    dist.barrier()
    # DeepSpeed would leave its segments behind. Every rank has mapped them by now.
    job = "_".join([str(os.getuid()), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]])
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{job}_{dist.get_rank()}").unlink()
    functions = {
        "DeepSpeed": deepspeed.comm.inference_all_reduce,
        "DeepSpeed's operator": torch.ops.deepspeed.inference_all_reduce_.default,
    }
    return functions, deepspeed.comm.comm.cdb.shm_vector_kernel_level


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, metavar="BYTES", required=True)
    parser.add_argument("--batches", type=int, default=9)
    options = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("colligo")
    world = colligo.init(device_type="cpu")
    theirs, level = start_deepspeed()
    functions: Functions = {"Colligo": dist.all_reduce, "Colligo's own API": world.all_reduce, **theirs}
    contenders = [AllReduce(None, None, function) for function in functions.values()]
    results = []
    for name in (name for name, needed in KERNEL_LEVELS.items() if level >= needed):
        dtype = getattr(torch, name)
        for size in options.sizes:
            for contender in contenders:
                contender.check(size, dtype)
            times = measure(contenders, "all_reduce", size, options.batches, dtype=dtype)
            results.append({"op": name, "bytes": size, "us": dict(zip(functions, times, strict=True))})
    if dist.get_rank() == 0:
        print(json.dumps({"version": 1, "results": results}), flush=True)
    world.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
