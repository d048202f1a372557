"""Times torch.distributed's collectives on Colligo and on its peers, side by side in the same processes.

Each call is timed alone, on freshly written inputs and after a barrier; on a GPU, until the device has finished.
A figure is the median of the batches' means on the slowest rank. The backends take turns, batch by batch.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import colligo

# Torch's name for each contender, and the route to force. "nothing" returns at once, which leaves torch's own cost.
CONTENDERS = {
    "colligo": ("colligo", "auto"),
    "colligo-shm": ("colligo", "shm"),
    "colligo-nccl": ("colligo", "nccl"),
    "colligo-rccl": ("colligo", "rccl"),
    "gloo": ("gloo", None),
    "nccl": ("nccl", None),
    "nothing": ("nothing", None),
}
# A size is that of `whole`; `part` is one rank's share of another tensor.
OPS: dict[str, Callable[..., object]] = {
    "all_reduce": lambda group, whole, other, part: dist.all_reduce(whole, group=group),
    "reduce_scatter": lambda group, whole, other, part: dist.reduce_scatter_tensor(part, whole, group=group),
    "all_gather": lambda group, whole, other, part: dist.all_gather_into_tensor(whole, part, group=group),
    "all_to_all": lambda group, whole, other, part: dist.all_to_all_single(other, whole, group=group),
    "broadcast": lambda group, whole, other, part: dist.broadcast(whole, 0, group=group),
}
BATCH_MICROSECONDS = 3000


@dataclasses.dataclass
class Contender:
    group: Any
    route: str | None

    def call(self, op: str) -> Callable[..., object]:
        return OPS[op]

    def batch(self, op: str, tensors: list[torch.Tensor], calls: int) -> float:
        settle: Callable[[], None] = torch.cuda.synchronize if tensors[0].is_cuda else lambda: None
        source = tensors[2] if op == "all_gather" else tensors[0]
        collective = self.call(op)
        seconds = 0.0
        with colligo.override_backend(self.route) if self.route else contextlib.nullcontext():
            for call in range(calls):
                source.fill_(call)
                settle()
                dist.barrier()
                start = time.perf_counter()
                collective(self.group, *tensors)
                settle()
                seconds += time.perf_counter() - start
        slowest = torch.tensor(seconds / calls * 1e6, dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()


def measure(
    contenders: Sequence[Contender],
    op: str,
    size: int,
    batches: int,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> list[float]:
    ranks = dist.get_world_size()
    share = max(1, size // dtype.itemsize // ranks)
    tensors = [torch.zeros(share * times, dtype=dtype, device=device) for times in (ranks, ranks, 1)]
    calls = []
    for contender in contenders:
        contender.batch(op, tensors, 2)
        calls.append(1 + int(BATCH_MICROSECONDS / (contender.batch(op, tensors, 2) + 20)))
    rounds = [
        [contender.batch(op, tensors, count) for contender, count in zip(contenders, calls, strict=True)]
        for _ in range(batches)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def run(rank: int, options: argparse.Namespace, store: str) -> None:
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if options.ranks > torch.cuda.device_count():  # NCCL shares a GPU only between what it takes for two hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    dist.init_process_group("colligo", store, rank=rank, world_size=options.ranks)
    chosen = [CONTENDERS[name] for name in options.backends]
    contenders = [Contender(dist.new_group(backend=backend), route) for backend, route in chosen]
    report = print if rank == 0 and not options.json else lambda *_: None
    report(f"torch {torch.__version__}, {options.ranks} ranks, float32 on {options.device}; microseconds, and as a")
    report(f"multiple of {options.backends[0]}'s\n{'':26}" + "".join(f"{name:>20}" for name in options.backends))
    ratios: dict[int, list[list[float]]] = {size: [] for size in options.sizes}
    results = []
    for op in options.ops:
        for size in options.sizes:
            times = measure(contenders, op, size, options.batches, options.device)
            results.append({"op": op, "bytes": size, "us": dict(zip(options.backends, times, strict=True))})
            ratios[size].append([each / times[0] for each in times])
            report(f"{op:16}{size:10}" + "".join(f"{each:12.1f}{each / times[0]:7.2f}x" for each in times))
    for size, rows in ratios.items():
        means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
        report(f"{'geometric mean':16}{size:10}" + "".join(f"{mean:19.2f}x" for mean in means))
    if rank == 0 and options.json:
        print(json.dumps({"version": 1, "results": results}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backends", nargs="+", choices=CONTENDERS, default=["colligo", "gloo", "nothing"])
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument(
        "--sizes", nargs="+", type=int, metavar="BYTES", default=[32, *(1 << n for n in (10, 14, 18, 22, 26))]
    )
    parser.add_argument("--batches", type=int, default=9)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")  # Colligo does without torch's flight recorder, so all do.
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    if "nothing" in options.backends:
        from torch.utils import cpp_extension

        source = str(Path(__file__).with_name("torch_nothing.cpp"))
        nothing = cpp_extension.load(
            "torch_nothing", [source], extra_cflags=["-O2", "-std=c++20", "-fvisibility=hidden"]
        )
        dist.Backend.register_backend("nothing", nothing.create, devices=["cpu", "cuda"])
    with tempfile.TemporaryDirectory() as folder:
        start_processes(  # type: ignore[no-untyped-call]
            run, (options, f"file://{folder}/store"), options.ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
