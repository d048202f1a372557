"""Real torchrun on two hosts, and torch under `colligo run`."""

import importlib.util
import sys

import pytest
from jobs import lines, sums
from sites import PbsJob

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
RENDEZVOUS = {
    "static": lambda node: [f"--node-rank={node}", "--master-addr=node0", "--master-port=29500"],
    "c10d": lambda node: ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=job"],
}
FSDP = """
import sys, torch.distributed as dist
sys.path.insert(0, sys.argv[1])
import training
dist.init_process_group("colligo")
training.assert_matches(training.train(training.fsdp2(), [dist.get_rank()]), training.alone())
print(f"rank {dist.get_rank()} of {dist.get_world_size()} matches one process\\n", end="")
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def torch(unavailable):
    if importlib.util.find_spec("torch") is None:
        unavailable("torch is not installed")


def torchrun(network, rendezvous, *command):
    for host in network.first(2):
        host.know({other.name: "127.0.1.1" if other is host else other.address for other in network.hosts})
    agents = [
        host.start([*TORCHRUN, *RENDEZVOUS[rendezvous](node), *command]) for node, host in enumerate(network.hosts)
    ]
    return lines(*(agent.finish() for agent in agents))


@pytest.mark.parametrize("rendezvous", RENDEZVOUS)
def test_a_program_without_torch(network, init_again, rendezvous):
    assert torchrun(network, rendezvous, "--no-python", init_again) == sums(4)


def test_fsdp_matches_one_process(network, root, tmp_path):
    (tmp_path / "fsdp.py").write_text(FSDP)
    output = torchrun(network, "c10d", tmp_path / "fsdp.py", root / "tests/torch")
    assert output == [f"rank {rank} of 4 matches one process" for rank in range(4)]


@pytest.mark.parametrize("hosts", ["node0,node1", "node1,node0"])
def test_torch_finds_its_store_under_a_run(ssh_hosts, colligo_command, root, hosts):
    command = [colligo_command, "run", "--hosts", hosts, sys.executable, root / "examples/torch/all_gather_check.py"]
    assert lines(ssh_hosts[0].run(command).output) == [f"rank {rank} of 2 heard from everyone" for rank in range(2)]


def test_the_example_with_pbsdsh(network, root, tmp_path):
    job = PbsJob(network.first(2), tmp_path, root / "examples/torch")
    assert job.start([root / "examples/cluster/pbs_torchrun.sh"]).finish() == "", job.output
    heard = [line for line in lines(job.output) if "heard" in line]
    assert heard == [f"rank {rank} of 4 heard from everyone" for rank in range(4)]


RESTART = """
import os, pathlib, sys, threading, time, torch, torch.distributed as dist
when, folder = sys.argv[1], pathlib.Path(sys.argv[2])
rank = int(os.environ["RANK"])
first = not (folder / "failed").exists()

def fail():
    (folder / "failed").touch()
    os._exit(1)

(folder / f"started{rank}").touch()
while len(list(folder.glob("started*"))) < 4:
    time.sleep(0.01)
if first and when == "in init" and rank == 3:
    time.sleep(3)  # The others have put their records in the store by now, and are killed as they wait.
    fail()
dist.init_process_group("colligo")
dist.all_reduce(x := torch.tensor([1 << rank]))
if first:
    fail() if rank == 3 else threading.Event().wait()
print(f"{rank} has {x.item()} after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts\\n", end="")
dist.destroy_process_group()
"""


@pytest.mark.parametrize("when", ["in init", "after init"])
def test_a_restart_that_only_one_agent_counts(network, tmp_path, when):
    (tmp_path / "restart.py").write_text(RESTART)
    output = torchrun(network, "c10d", "--max-restarts=1", tmp_path / "restart.py", when, tmp_path)
    assert [line.split()[:3] for line in output] == [[str(rank), "has", "15"] for rank in range(4)]
    assert sorted(line.split()[4] for line in output) == ["0", "0", "1", "1"]
