"""Opens MPI by the given name, as mpi4py does, and sums over the ranks. With --with-torch, Colligo and torch do too."""

import ctypes
import sys

WORLD, INT, SUM, IN_PLACE = 0x44000000, 0x4C000405, 0x58000003, ctypes.c_void_p(-1)

mpi = ctypes.CDLL(sys.argv[1])
rank, version = ctypes.c_int(), ctypes.create_string_buffer(8192)
mpi.MPI_Get_library_version(version, ctypes.byref(ctypes.c_int()))
mpi.MPI_Init(None, None)
mpi.MPI_Comm_rank(WORLD, ctypes.byref(rank))
others = []
if "--with-torch" in sys.argv:
    import torch
    import torch.distributed as dist

    import colligo

    world = colligo.init()
    dist.init_process_group("colligo")
    tensor = torch.tensor([100 * (rank.value + 1)])
    dist.all_reduce(tensor)
    others = [world.all_reduce(10 * (rank.value + 1)), int(tensor)]
    dist.destroy_process_group()
total = ctypes.c_int(rank.value + 1)
mpi.MPI_Allreduce(IN_PLACE, ctypes.byref(total), 1, INT, SUM, WORLD)
mpi.MPI_Finalize()
if rank.value == 0:
    print(f"{version.value.decode().split()[0]}:", total.value, *others)
