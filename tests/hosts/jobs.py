"""Programs to start on the hosts, and what they print when all is well."""

import sys

# These MPIs take hosts with one kernel for one host, and so would try shared memory between them.
MPIRUN = {
    "openmpi": [
        *("mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"),
        *("--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "-x", "COLLIGO_TIMEOUT", "--host"),
    ],
    "mpich": ["mpirun.mpich", "-genv", "UCX_TLS", "tcp,self", "-hosts"],
}

# Prints, as JSON, what a rank was started with.
PROBE = [
    *(sys.executable, "-S", "-c"),
    "import json, os, sys; print(json.dumps([dict(os.environ), os.uname()[1], os.getcwd(), sys.argv[1:]]))",
]


def sums(size, base=0):
    """The sorted lines of a job of `init_again BASE`."""
    totals = " ".join(str(sum(base + rank + turn for rank in range(size))) for turn in range(3))
    return sorted(f"{rank}/{size} {totals}" for rank in range(size))


def greetings(size):
    """The sorted lines of a job of examples/hello.cpp."""
    return sorted(
        f"rank {rank}: there are {size} of us, and our ranks add up to {sum(range(size))}" for rank in range(size)
    )


def lines(*outputs):
    return sorted("".join(outputs).splitlines())
