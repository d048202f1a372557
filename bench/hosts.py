"""Hosts made of network namespaces, borrowed from the tests, and Open MPI on them. Needs root."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from peers import MPIS, ROOT

sys.path.append(str(ROOT / "tests" / "hosts"))
from namespaces import Host, Network

__all__ = ["Host", "Network", "new_network", "run_open_mpi"]


@contextlib.contextmanager
def new_network() -> Iterator[Network]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(Path(folder))) as network:
        yield network


def run_open_mpi(hosts: Sequence[Host], ranks_on_each: int, command: Sequence[object], **env: object) -> str:
    """Runs a job over TCP between the hosts and shared memory within them, and returns its output."""
    mpi = MPIS["openmpi"]
    agent = hosts[0].folder / "agent"  # Stands in for ssh.
    logins = "".join(f'{host.name}) shift; exec {" ".join(host.prefix)} sh -c "$*";;\n' for host in hosts)
    agent.write_text(f"#!/bin/sh\ncase $1 in\n{logins}esac\n")
    agent.chmod(0o755)
    launcher = [
        mpi.home / "bin" / "mpiexec",
        *("--allow-run-as-root", "--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,sm,tcp"),
        *("--prtemca", "plm_ssh_agent", agent, "--host", ",".join(f"{host.name}:{ranks_on_each}" for host in hosts)),
        *(word for name, value in env.items() for word in ("-x", f"{name}={value}")),
    ]
    return str(hosts[0].run([*launcher, "-n", len(hosts) * ranks_on_each, *command], env=mpi.environment()).output)
