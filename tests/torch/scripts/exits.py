"""Ends jobs with work in flight and no destroy_process_group, and prints the ranks' exit codes.

The ranks are forks of this process, but end as a script does: the interpreter is finalised and statics are destroyed.
"""

import atexit
import collections
import gc
import os
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist

from colligo.torch import _backend

KEPT = []


def collectives(rank):
    for _ in range(20):
        KEPT.append(dist.all_reduce(torch.ones(50_000), async_op=True))


def callbacks(rank):
    def again(done):
        time.sleep(0.002)
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    for _ in range(5):
        dist.all_reduce(torch.ones(200, 200).t(), async_op=True).get_future().then(again).then(lambda done: None)


def a_collective_that_one_rank_never_makes(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(3), async_op=True).get_future().then(lambda done: done.value())


def unmatched_messages(rank):
    dist.isend(torch.ones(1 << 20), 1 - rank, tag=1)
    dist.irecv(torch.ones(4, 2)[:, 0], 1 - rank, tag=2).get_future().then(lambda done: done.value())


def several_groups(rank):
    for group in [dist.new_group() for _ in range(3)]:
        dist.all_gather_into_tensor(torch.ones(20_000), torch.ones(10_000), group, async_op=True)
        dist.isend(torch.ones(100_000), 1 - rank, group)
        dist.irecv(torch.ones(100_000), 1 - rank, group)


def a_daemon_thread_that_waits(rank):
    threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - rank), daemon=True).start()
    time.sleep(0.005)


def an_exit_handler_that_calls(rank):
    def handler():
        try:
            dist.barrier()
        except BaseException:
            os._exit(3)

    atexit.register(handler)
    collectives(rank)


def a_crash(rank):
    """Ends with 1 and 0. Rank 0 must not wait for its barrier, which rank 1 will never join."""
    if rank == 0:
        dist.barrier(async_op=True)
        raise ValueError("out of cheese")
    try:
        dist.recv(torch.ones(1), 0)
    except dist.DistBackendError as error:
        print(error)


CLEAN = [collectives, callbacks, a_collective_that_one_rank_never_makes, unmatched_messages, several_groups]
CLEAN += [a_daemon_thread_that_waits, an_exit_handler_that_calls]


def main(jobs):
    codes = collections.Counter()
    for scenario in jobs:
        descriptor, store = tempfile.mkstemp()
        os.close(descriptor)
        children = []
        for rank in range(2):
            if (child := os.fork()) == 0:
                dist.init_process_group("colligo", f"file://{store}", rank=rank, world_size=2)
                return scenario(rank)
            children.append(child)
        for child in children:
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            codes[f"{scenario.__name__} {code}" if code else 0] += 1
        if os.path.exists(store):
            os.remove(store)
    print("exit codes:", dict(codes))


torch.set_num_threads(1)
_backend.adapter()
gc.freeze()  # Or each rank spends most of its life collecting torch's modules.
main([a_crash] if sys.argv[1] == "crash" else [CLEAN[job % len(CLEAN)] for job in range(int(sys.argv[1]) // 2)])
