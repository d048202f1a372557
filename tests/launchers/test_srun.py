"""Real ranks under Debian's Slurm: two nodes on this machine, in namespaces that end with the tests."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=16
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""

# Slurm resolves names only if the host has an address besides 127.0.0.1.
DAEMONS = """
ip link set lo up
ip address add 10.99.0.1/32 dev lo
mungekey --create --keyfile=munge.key
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N a &
slurmd -D -N b &
echo started
read _
"""


@pytest.fixture(scope="module")
def cluster(unavailable):
    """The prefix that runs a command on the cluster."""
    if os.geteuid() != 0:
        unavailable("Slurm's daemons need root")
    for program in ("slurmctld", "slurmd", "srun", "munged", "ip"):
        if shutil.which(program) is None:
            unavailable(f"{program} is not installed")
    with tempfile.TemporaryDirectory() as home:
        config, log = Path(home, "slurm.conf"), Path(home, "log")
        config.write_text(CONFIG.format(home=home, host=socket.gethostname().partition(".")[0]))
        settings = ["env", f"SLURM_CONF={config}"]
        # When the shell's input closes it exits, and the kernel ends all else in its process namespace.
        namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with (
            log.open("w") as errors,
            subprocess.Popen(
                [*settings, *namespaces, "sh", "-ec", DAEMONS],
                cwd=home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as daemons,
        ):
            assert daemons.stdout.readline() == b"started\n", log.read_text()
            enter = [*settings, "nsenter", f"--net=/proc/{daemons.pid}/ns/net"]
            deadline = time.monotonic() + 120
            while subprocess.run([*enter, "sinfo", "-ho", "%D %t"], capture_output=True).stdout != b"2 idle\n":
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield enter


def test_jobs_at_once(check_jobs, cluster):
    check_jobs([[*cluster, "srun", "-N1", "-wa", "-n3", f"--mpi={kind}"] for kind in ("none", "pmi2") * 2], size=3)


def test_steps_of_one_job_at_once(check_jobs, cluster):
    steps = ["sh", "-c", 'srun --overlap -n3 "$@" & srun --overlap -n3 "$@"; wait', "sh"]
    check_jobs([[*cluster, "salloc", "-N1", "-n4", *steps]], size=3, copies=2)


def test_a_batch_script_is_one_process(cluster, init_again, tmp_path):
    command = [*cluster, "sbatch", "--wait", "-N1", "-n4", f"--output={tmp_path}/out", f"--wrap='{init_again}' 5"]
    subprocess.run(command, check=True, timeout=300)
    assert (tmp_path / "out").read_text() == "0/1 5 6 7\n"


def test_two_nodes_on_one_host(check_jobs, cluster):
    check_jobs([[*cluster, "srun", "-N2", "-n3"]], size=3)


def test_a_run_inside(check_jobs, cluster, colligo_command):
    check_jobs([[*cluster, "srun", "-N2", "-n2", colligo_command, "run", "-n", 3]], size=3, copies=2)


def test_torchrun_inside(check_jobs, cluster, unavailable):
    if importlib.util.find_spec("torch") is None:
        unavailable("torch is not installed")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=3"]
    check_jobs([[*cluster, "srun", "-n1", *torchrun]], size=3)


def test_an_mpi_program(cluster, root):
    library = root / "build/lib/colligo/mpi/libmpi.so.12"
    rank = ["env", f"LD_PRELOAD={library}", sys.executable, root / "tests/mpi/programs/together.py", library.name]
    result = subprocess.run([*cluster, "srun", "-N2", "-n2", *rank], capture_output=True, text=True, timeout=300)
    assert result.stdout == "Colligo: 3\n", result.stderr
