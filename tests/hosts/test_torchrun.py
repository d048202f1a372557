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
