"""What a cluster's owner would set up on the hosts: sshd, Slurm, or a stand-in for PBS."""

import json
import os
import secrets
import sys
from pathlib import Path

from waiting import eventually

STAND_INS = Path(__file__).parent / "stand_ins"

SSHD = """
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
PermitRootLogin prohibit-password
StrictModes no
PidFile none
SetEnv HOME={folder}
"""

SSH = """
IdentityFile {folder}/key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
HostKeyAlias cluster
KexAlgorithms curve25519-sha256
"""

SLURM = """
ClusterName=test
SlurmctldHost={controller.name}({controller.address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


def serve_ssh(hosts):
    """Lets root go from any of the hosts to any, with keys made for the occasion."""
    folder = hosts[0].folder
    for key in ("key", "host_key"):
        hosts[0].run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key])
    (folder / "known_hosts").write_text("cluster " + (folder / "host_key.pub").read_text())
    (folder / "sshd_config").write_text(SSHD.format(folder=folder))
    (folder / "ssh_config").write_text(SSH.format(folder=folder))
    for host in hosts:
        host.shell("mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd")
        host.run(["mount", "--bind", folder / "ssh_config", "/etc/ssh/ssh_config"])
        daemon = host.start(["/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"])
        eventually(lambda daemon=daemon: "Server listening" in daemon.complaints or daemon.poll() is not None)
        assert daemon.poll() is None, daemon.complaints


def serve_slurm(nodes):
    """`nodes` maps Slurm's names to hosts; the first is the controller too. Returns what its commands need set."""
    controller = next(iter(nodes.values()))
    folder = controller.folder
    lines = [
        f"NodeName={name} NodeHostname={host.name} NodeAddr={host.address} CPUs=16" for name, host in nodes.items()
    ]
    (folder / "slurm.conf").write_text(SLURM.format(controller=controller, folder=folder, nodes="\n".join(lines)))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused, but not found without /sys/fs/cgroup.
    env = {"SLURM_CONF": folder / "slurm.conf"}
    controller.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"])
    files = [
        f"--{option}={folder}/munge.{end}"
        for option, end in [("key-file", "key"), ("socket", "socket"), ("pid-file", "pid"), ("seed-file", "seed")]
    ]
    munge = controller.start(["munged", "--foreground", "--force", *files])
    eventually((folder / "munge.socket").exists, explain=lambda: munge.complaints)
    daemons = [controller.start(["slurmctld", "-D"], env)]
    daemons += [host.start(["slurmd", "-D", "-N", name], env) for name, host in nodes.items()]
    eventually(
        lambda: controller.run(["sinfo", "-ho", "%D %t"], None, env=env).output == f"{len(nodes)} idle\n",
        explain=lambda: [daemon.complaints for daemon in daemons],
    )
    return env


class PbsJob:
    """The surroundings of a job whose node file has a line for each of `lines`, as after `qsub -V` in `folder`."""

    def __init__(self, lines, home: Path, folder: Path, env=None):
        self._first, self._home = lines[0], home
        (home / "nodes").write_text("".join(f"{host.name}\n" for host in lines))
        (home / "output").touch()
        submitted = {**os.environ, **(env or {})}
        self._environment = {
            **submitted,
            "PATH": f"{STAND_INS}:{Path(sys.executable).parent}:{submitted['PATH']}",
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": f"{secrets.randbelow(10**6)}.server",
            "PBS_JOBCOOKIE": secrets.token_hex(16).upper(),
            "PBS_JOBDIR": str(home),
            "PBS_NODEFILE": str(home / "nodes"),
            "PBS_O_WORKDIR": str(folder),
            "PBS_NODENUM": "0",
            "PBS_TASKNUM": "1",
        }
        job = {"environment": self._environment, "hosts": {host.name: host.prefix for host in lines}}
        (home / "job.json").write_text(json.dumps(job))

    def start(self, command, env=None, **options):
        """As the job's script."""
        return self._first.start(command, {**self._environment, **(env or {})}, **{"cwd": self._home, **options})

    @property
    def output(self) -> str:
        """What the tasks of pbsdsh wrote."""
        return (self._home / "output").read_text()
