"""Rank 1 stalls inside oneCCL, so that rank 0's call fails while the library still has its array. usage: WAY"""

import ctypes
import gc
import mmap
import os
import signal
import sys
import time
import weakref
from datetime import timedelta

import numpy as np
import pytest

import colligo

way = sys.argv[1]
colligo.init_process_group(device_type="cpu")
rank = colligo.get_rank()
if way == "torch":
    import torch
    import torch.distributed as dist

    dist.init_process_group("colligo")


def all_reduce(array, seconds):
    if way == "torch":
        dist.group.WORLD.allreduce(torch.from_numpy(array), timeout=timedelta(seconds=seconds)).wait()
    elif way == "blocking":
        colligo.WORLD.all_reduce(array, timeout=seconds)
    else:
        colligo.WORLD.all_reduce_async(array, timeout=seconds).wait()


def is_kept_after(call):
    data = np.ones(4, np.int32)
    watched = weakref.ref(data)
    call(data)
    del data
    time.sleep(0.5)
    gc.collect()
    return watched() is not None


def in_vain(data):
    with pytest.raises(RuntimeError, match="inside the vendor's library"):
        all_reduce(data, 5)


with colligo.override_backend("ccl"):
    assert not is_kept_after(lambda data: all_reduce(data, 120))
    if rank == 0:
        assert is_kept_after(in_vain)
        print("kept", flush=True)
    else:
        # The first thread that reads this array pauses for ever.
        libc, file = ctypes.CDLL(None), os.memfd_create("gone")
        os.ftruncate(file, 16)
        trap = np.frombuffer(mmap.mmap(file, 16), np.int32)
        os.ftruncate(file, 0)
        libc.signal(signal.SIGBUS, libc.pause)
        in_vain(trap)
        time.sleep(3)  # Were this rank to end now, oneCCL might notice and let go.
os._exit(0)
