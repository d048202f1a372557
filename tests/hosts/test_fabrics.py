"""The ucx and mpi transports, between hosts, with Debian's libraries and with conda-forge's newest."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from namespaces import LAYOUTS
from waiting import eventually

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "colligo-fabrics"
PATIENT = {"COLLIGO_TIMEOUT": 120}

FSDP = """
import os, torch, torch.distributed as dist, training
torch.set_num_threads(1)
dist.init_process_group("mpi" if os.environ.get("COLLIGO_REPLACE") else "colligo")
training.assert_matches(training.train(training.fsdp2(), [dist.get_rank()]), training.alone())
dist.destroy_process_group()
print("trained")
"""
FOR_FSDP = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/torch"), *sys.path])}


def job(name):
    return [BUILD / "tests/fabric_job", f"--gtest_filter=Job.{name}", "--gtest_brief=1", "--gtest_color=no"]


def passes(output):
    """How many ranks ran some test and passed. MPICH unbuffers their output, so a line may come in pieces."""
    return output.count("[  PASSED  ]") - len(re.findall(r"(?<!\d)0 tests\.", output))


def sent(hosts):
    return [host.traffic()[0] for host in hosts]


def await_link(hosts, interface):
    for host in hosts:
        host.await_link(interface)


@pytest.fixture(scope="module")
def lab(make_network):
    """Two hosts with a bridge that leads nowhere, at the same address on both."""
    with make_network() as network:
        for host in network.first(2):
            host.add_bridge()
        await_link(network.hosts, "eth0")
        yield network


@pytest.fixture(scope="session")
def conda(require):
    """Returns the folder in which a package of conda-forge's is installed."""

    def install(package, version=""):
        home = CACHE / (package + version)
        if not any(home.glob(f"conda-meta/{package}-[0-9]*.json")):
            require("micromamba")
            print(f"installing {package} in {home}")
            create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix", home]
            subprocess.run([*create, f"{package}={version}" if version else package], check=True)
        return home

    return install


@pytest.fixture(params=["debian", "newest"])
def ucx(request, conda, unavailable):
    """The environment that selects a UCX."""
    if not (BUILD / "lib/colligo/ucx.so").exists():
        unavailable("the build found no UCX headers; install libucx-dev")
    library = {"LD_LIBRARY_PATH": conda("ucx") / "lib"} if request.param == "newest" else {}
    return {**PATIENT, **library, "COLLIGO_TRANSPORT": "ucx", "TEST_TRANSPORT": "ucx"}


debian_ucx = pytest.mark.parametrize("ucx", ["debian"], indirect=True)
newest_ucx = pytest.mark.parametrize("ucx", ["newest"], indirect=True)


def test_ucx_channels(lab, ucx):
    assert passes(lab.hosts[0].run([BUILD / "tests/channel_test"], env=ucx).output) == 1


@pytest.mark.parametrize(
    ("ucx", "layout"), [("debian", "2x2"), ("newest", "3+1"), ("newest", "interleaved")], indirect=["ucx"]
)
def test_ucx_group_suite(lab, ucx, layout):
    places = {
        "TEST_HOSTS": ",".join(map(str, LAYOUTS[layout])),
        "TEST_NAMESPACES": ",".join(f"/proc/{host.pid}/ns/net" for host in lab.hosts),
    }
    chosen = (
        "Ranks.*Threshold/4:Mismatch.*:Messages.*:Abort.*:Subgroups.*-*TenThousand*:Mismatch.OfAny*:Mismatch.OfCounts*"
    )
    for program, tests in (("group_test", chosen), ("process_test", "Faults.*")):
        done = lab.hosts[0].run([BUILD / "tests" / program, f"--gtest_filter={tests}"], env=ucx | places)
        assert passes(done.output) == 1


def test_ucx_uses_the_wire_and_is_silent(lab, ucx):
    """Even where the site's settings allow shared memory, which these hosts seem to have in common."""
    before = sent(lab.hosts)
    output = "".join(lab.run_ranks("1+1", job("ForkAndExitWithoutShutdown"), ucx | {"UCX_TLS": "all"}))
    assert passes(output) == 2
    assert "UCX" not in output
    assert all(now - earlier > 12_000_000 for earlier, now in zip(before, sent(lab.hosts), strict=True))


def test_ucx_over_ipv6_alone(network, ucx):
    for _ in range(2):
        network.add_host(families=[6])
    await_link(network.hosts, "eth0")
    assert passes("".join(network.run_ranks("1+1", job("ForkAndExitWithoutShutdown"), ucx))) == 2


@debian_ucx
def test_ucx_keeps_to_the_named_interface(network, ucx):
    near, far = network.first(2)
    near.shell(f"ip link add name fast0 type veth peer name fast0 netns {far.pid}")
    for number, host in enumerate(network.hosts, start=1):
        host.shell(f"ip address add 10.78.0.{number}/24 dev fast0; ip link set dev fast0 up")
    await_link(network.hosts, "fast0")
    outputs = network.run_ranks("1+1", job("ForkAndExitWithoutShutdown"), ucx | {"COLLIGO_INTERFACE": "fast0"})
    assert passes("".join(outputs)) == 2
    assert max(sent(network.hosts)) < 100_000


@pytest.fixture
def rdma_lab(network):
    """Two hosts that seem to have RDMA ports, and have an interface `island` that does not lead to the other."""
    for number, host in enumerate(network.first(2), start=1):
        host.shell(f"""
            ip link add name island type veth peer name shore
            ip address add 10.79.0.{number}/24 dev island
            ip link set dev island up; ip link set dev shore up""")
        host.await_link("eth0")
        host.await_link("island")
        host.pretend_rdma()
    return network


def run_with_log(network, env: dict, layout: str = "3+1") -> str:
    """Runs a job that chooses its transport, and returns what rank 0 wrote."""
    env = env | {"COLLIGO_TRANSPORT": "", "COLLIGO_LOG": "debug", "COLLIGO_INTERFACE": "eth0"}
    ranks = network.start_ranks(layout, job("AWorldAndASubgroup"), env)
    assert [passes(rank.finish()) for rank in ranks] == [1] * len(ranks)
    return ranks[0].output + ranks[0].complaints


def test_auto_takes_ucx_where_it_connects(rdma_lab, ucx) -> None:
    log = run_with_log(rdma_lab, ucx | {"UCX_LOG_LEVEL": "debug"})
    assert log.count("uses ucx between hosts") == 2
    assert "estimated number of endpoints is 4" in log
    assert "estimated number of endpoints per node is 3" in log
    assert "could not create UCP registration cache" not in log


def test_auto_keeps_to_tcp_if_encryption_is_asked_for(rdma_lab, ucx) -> None:
    assert run_with_log(rdma_lab, ucx | {"COLLIGO_ENCRYPT": "1"}).count("uses tcp between hosts") == 2


@debian_ucx
@pytest.mark.parametrize("events", [{}, {"UCX_MEM_EVENTS": "n"}], ids=["cache", "no cache"])
def test_ucx_that_needs_a_cache_for_rendezvous_has_both_or_neither(rdma_lab, ucx, conda, events: dict) -> None:
    env = ucx | events | {"LD_LIBRARY_PATH": conda("ucx", "1.18") / "lib", "UCX_PROTO_INFO": "y"}
    log = run_with_log(rdma_lab, env, "1+1")
    assert log.count("uses ucx between hosts") == 2
    protocols = "".join(line for line in log.splitlines() if "|" in line)  # UCX prints them as tables.
    assert "eager" in protocols and ("rendezvous" in protocols) == (not events)


def test_auto_falls_back_where_ucx_does_not_connect(rdma_lab, ucx) -> None:
    log = run_with_log(rdma_lab, ucx | {"UCX_NET_DEVICES": "island", "COLLIGO_HOST_TIMEOUT": 4})
    assert log.count("uses tcp between hosts") == 2
    assert log.count("warning: using tcp, because over ucx") == 1


@newest_ucx
def test_ucx_many_groups(lab, ucx):
    command = ["prlimit", "--nofile=256", *job("ManyGroupsAndInitAgain")]
    output = "".join(lab.run_ranks("1+1", command, ucx))
    assert passes(output) == 2
    assert "UCX" not in output


@debian_ucx
def test_ucx_for_one_call(lab, ucx):
    assert passes("".join(lab.run_ranks("1+1", job("OneCallOnAnotherTransport"), ucx | {"COLLIGO_TRANSPORT": ""}))) == 2


@debian_ucx
def test_ucx_fsdp(lab, ucx):
    assert lab.run_ranks("interleaved", [sys.executable, "-c", FSDP], ucx | FOR_FSDP) == ["trained\n"] * 4


@pytest.mark.parametrize(
    ("transport", "libraries", "advice"),
    [("ucx", "libucp.so.0", "libucx-dev"), ("mpi", "libmpi*.so.[14]?", "Open MPI or MPICH")],
)
def test_a_missing_library_is_named(network, transport, libraries, advice):
    # An overlay hides them on this host alone, which has its own mounts.
    host = network.add_host()
    folder = next(Path("/usr/lib").glob("*-linux-gnu/libc.so.6")).parent
    host.shell(f"""
        mkdir /dev/shm/upper /dev/shm/work
        for library in {folder}/{libraries}; do mknod "/dev/shm/upper/${{library##*/}}" c 0 0; done
        mount -t overlay overlay -o lowerdir={folder},upperdir=/dev/shm/upper,workdir=/dev/shm/work {folder}""")
    output = host.run(job("IsRefused"), env={"COLLIGO_TRANSPORT": transport}).output
    assert f"{transport} is not available" in output
    assert advice in output


@dataclass
class Mpi:
    launcher: Path | str
    compiler: str
    agent: Path  # Stands in for ssh.
    lab: object

    def start(self, layout, command, env=None, outlive_deaths=False):
        places = LAYOUTS[layout] if isinstance(layout, str) else layout
        hosts = [self.lab.hosts[place].name for place in places]
        env = {**PATIENT, "COLLIGO_TRANSPORT": "mpi", "TEST_TRANSPORT": "mpi", **(env or {})}
        if "openmpi" in str(self.launcher):
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            options += ["--enable-recovery"] * outlive_deaths
            env |= {
                "OMPI_MCA_plm_rsh_agent": self.agent,
                "PRTE_MCA_plm_ssh_agent": self.agent,
                "OMPI_MCA_oob_tcp_if_include": "eth0",
                "PRTE_MCA_prte_if_include": "eth0",
                "OMPI_MCA_btl_tcp_if_include": "eth0",
                "OMPI_MCA_mpi_yield_when_idle": 0,  # Colligo sleeps by itself, and a yield on a busy machine is long.
                "TMPDIR": "/dev/shm",
            }
            ranks = [word for host in hosts for word in (":", "-n", 1, "-host", f"{host}:{len(hosts)}", *command)][1:]
        else:
            options = ["-launcher", "ssh", "-launcher-exec", self.agent]
            options += ["-disable-auto-cleanup"] * outlive_deaths
            env |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0", "FI_TCP_IFACE": "eth0"}
            ranks = ["-hosts", ",".join(hosts), "-n", len(hosts), *command]
        return self.lab.hosts[0].start([self.launcher, *options, *ranks], env=env)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).finish()


@pytest.fixture(params=["openmpi", "mpich"])
def mpi(request, lab, conda, require, tmp_path):
    agent = tmp_path / "agent"
    cases = "".join(f'{host.name}) shift; exec {" ".join(host.prefix[:-1])} sh -c "$*";;\n' for host in lab.hosts)
    agent.write_text(f'#!/bin/sh\nwhile [ $# != 0 ]; do case "$1" in\n{cases}*) shift;; esac; done\n')
    agent.chmod(0o755)
    family, _, source = request.param.partition("-")
    if source:
        return Mpi(conda(family) / "bin/mpiexec", "", agent, lab)
    require(f"mpirun.{family}", f"mpicxx.{family}")
    return Mpi(f"mpirun.{family}", f"mpicxx.{family}", agent, lab)


def with_mpi(*names):
    return pytest.mark.parametrize("mpi", names, indirect=True)


@with_mpi("openmpi", "mpich", "openmpi-newest", "mpich-newest")
def test_mpi_channels(mpi):
    assert passes(mpi.run([0, 1, 0], [BUILD / "tests/channel_test", "--gtest_brief=1", "--gtest_color=no"])) == 3


@pytest.mark.parametrize(
    ("mpi", "layout"), [("openmpi", "2x2"), ("mpich", "3+1"), ("openmpi-newest", "interleaved")], indirect=["mpi"]
)
def test_mpi_collectives(mpi, layout):
    assert passes(mpi.run(layout, job("Collectives"))) == 4


@pytest.mark.parametrize("name", ["ForkAndExitWithoutShutdown", "ManyGroupsAndInitAgain"])
def test_mpi_ends_cleanly(mpi, name):
    process = mpi.start("1+1", job(name))
    assert passes(process.finish()) == 2
    # Open MPI's launcher warns when its own child has run exec before the parent's setpgid.
    assert [line for line in process.complaints.splitlines() if "Warning: setpgid(" not in line] == []


def test_mpi_groups_hold_no_threads_or_descriptors(mpi):
    assert passes(mpi.run("1+1", job("AThousandIdleGroupsHoldAsMuchAsTen"))) == 2


def test_mpi_names_a_rank_that_it_holds_at_exit(mpi):
    assert passes(mpi.run("2x2", job("ARankThatExitsEarlyIsNamed"))) == 4


@with_mpi("openmpi")
def test_mpi_does_not_hold_the_survivors_of_a_death(mpi):
    process = mpi.start("1+1", job("AKilledRankIsNamed"), outlive_deaths=True)
    assert passes(process.finish(status=None)) == 1
    eventually(lambda: not any(host.processes() for host in mpi.lab.hosts))


@with_mpi("mpich")
def test_mpi_counts_beyond_31_bits(mpi):
    assert passes(mpi.run("1+1", job("CountsBeyond31Bits"))) == 2


@with_mpi("openmpi")
def test_mpi_for_one_call(mpi):
    assert passes(mpi.run("1+1", job("OneCallOnAnotherTransport"), {"COLLIGO_TRANSPORT": ""})) == 2


@with_mpi("openmpi")
def test_mpi_fsdp(mpi):
    assert mpi.run("3+1", [sys.executable, "-c", FSDP], FOR_FSDP | {"COLLIGO_REPLACE": "mpi"}).count("trained") == 4


def test_mpi_that_the_program_started(mpi, tmp_path):
    program = tmp_path / "own_mpi"
    paths = [f"-I{ROOT / folder}" for folder in ("include", "plugins")] + [f"-Wl,-rpath,{BUILD / 'lib'}"]
    sources = [ROOT / "tests/transport/own_mpi.cpp", BUILD / "lib/libcolligo.so"]
    subprocess.run([mpi.compiler, "-std=c++20", "-Wno-pointer-arith", *paths, *sources, "-o", program], check=True)
    assert mpi.run([0, 0, 1], [program, "multiple"]).count("joined") == 5
    assert mpi.run([0, 0, 1], [program, "funneled"]).count("MPI_THREAD_FUNNELED") == 5
    mpi.run("2x2", [program, "late"])


def test_mpi_without_its_launcher_is_refused(lab, require):
    require("mpirun.openmpi")
    for output in lab.run_ranks("1+1", job("IsRefused"), {**PATIENT, "COLLIGO_TRANSPORT": "mpi"}):
        assert "started by mpiexec" in output
