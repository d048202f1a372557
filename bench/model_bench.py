"""Times a workload of model_work.py on Colligo and on Gloo, as one rank of `colligo run -n 2`, and prints JSON.

The backends take turns, step by step. Plain steps give the step time. In the metered steps between them, each
collective starts after a barrier and is awaited at once, which gives the time spent communicating.
"""

import argparse
import json
import os
import time
import warnings
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import model_work
from parts import COLLIGO
from race import Record
from summary import NO_EXCHANGE, SHARED_BUCKETS

# DDP settles its buckets in its second step.
WARM_UP_STEPS = 2


class Meter(TorchDispatchMode):
    """Sums the time of every collective, whether Python or DDP's reducer makes it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        dist.barrier()  # A peer's lateness is computation.
        start = time.perf_counter()
        result = func(*args, **kwargs or {})
        if work := dist.Work.unbox(result[-1] if isinstance(result, tuple) else result):
            work.wait()
        self.seconds += time.perf_counter() - start
        return result


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


@dataclass
class Contender:
    name: str
    step: model_work.Step
    outputs: list[object] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    other_threads: list[float] = field(default_factory=list)
    communicating: list[float] = field(default_factory=list)

    def plain_step(self) -> None:
        dist.barrier()
        start, others = time.perf_counter(), time.process_time() - time.thread_time()
        self.outputs.append(self.step())
        seconds, others = time.perf_counter() - start, time.process_time() - time.thread_time() - others
        self.steps.append(slowest(seconds))
        self.other_threads.append(slowest(max(others, 0)))

    def metered_step(self) -> None:
        with Meter() as meter:
            self.outputs.append(self.step())
        self.communicating.append(slowest(meter.seconds))

    def result(self) -> Record:
        return {
            "backend": self.name,
            "step_s": median(self.steps),
            "steps_s": self.steps,
            "other_threads_s": median(self.other_threads),
            "communicating_s": median(self.communicating) if self.communicating else None,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["ddp", "fsdp2", "decode"])
    parser.add_argument("--steps", type=int, default=7, help="plain ones; every other is followed by a metered one")
    options = parser.parse_args()
    trains = options.workload != "decode"

    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="0")  # Colligo does without the flight recorder.
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    if len(os.sched_getaffinity(0)) > 1:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Of those that the launcher gave this rank.
    dist.init_process_group("colligo")

    backends = {COLLIGO: "colligo", SHARED_BUCKETS: "colligo", "Gloo": "gloo", NO_EXCHANGE: "fake"}
    contenders = [
        Contender(name, getattr(model_work, options.workload)(dist.new_group(backend=backend), name == SHARED_BUCKETS))
        for name, backend in backends.items()
        if trains or name != SHARED_BUCKETS
    ]
    real = [contender for contender in contenders if contender.name != NO_EXCHANGE]
    for contender in contenders:
        contender.outputs += [contender.step() for _ in range(WARM_UP_STEPS)]
    for index in range(options.steps):
        for contender in contenders:
            contender.plain_step()
        if index % 2 == 0:
            for contender in real:
                contender.metered_step()

    gloo = next(contender for contender in real if contender.name == "Gloo")
    expected = gloo.outputs if trains else [model_work.greedy(model_work.pretrained())()] * len(gloo.outputs)
    for contender in real:
        torch.testing.assert_close(contender.outputs, expected, rtol=1e-5 if trains else 0, atol=0)

    if dist.get_rank() == 0:
        tokens = model_work.TRAINING_TOKENS * dist.get_world_size() if trains else model_work.NEW_TOKENS
        results = [contender.result() for contender in contenders]
        print(json.dumps({"version": 1, "tokens_per_step": tokens, "outputs": expected, "results": results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
