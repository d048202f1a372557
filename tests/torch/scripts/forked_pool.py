"""A fork leaves torch's thread pool for the first new thread to replace. Two that come at once end the process."""

import os
import threading

import torch
import torch.distributed as dist


def threads():
    return set(os.listdir("/proc/self/task"))


def first_use():
    before = threads()
    torch.get_num_threads()
    print("threads gained:", len(threads() - before), flush=True)


torch.set_num_threads(4)  # The first call sizes the pool.
torch.get_num_threads()  # A parent that has not used torch yet would have its child's main thread replace the pool.
if os.fork() == 0:
    dist.init_process_group("colligo", store=dist.HashStore(), rank=0, world_size=1)
    thread = threading.Thread(target=first_use)
    thread.start()
    thread.join()
    os._exit(0)
os.wait()
