"""Hosts made of namespaces, on a bridge that has a namespace of its own and no way out.

The namespaces have no names: each lasts as long as the processes in it. Files and process ids are shared, so a test
can signal any rank. Each host has its own network, host name, /etc/hosts and /dev/shm.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # Programs that pytest does not run use these hosts too.
from waiting import eventually

# The host of each rank.
LAYOUTS = {"1+1": [0, 1], "2x2": [0, 0, 1, 1], "3+1": [0, 0, 0, 1], "interleaved": [0, 1, 0, 1]}

PATIENCE = 240  # Seconds; the machine may be very busy.


class Process(subprocess.Popen):
    """A command whose output goes to files, so that it never waits for a reader."""

    def __init__(self, command, stem: Path, **options):
        self._files = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._files[0].open("w") as stdout, self._files[1].open("w") as stderr:
            super().__init__(command, **{"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **options})

    @property
    def output(self) -> str:
        return self._files[0].read_text()

    @property
    def complaints(self) -> str:
        return self._files[1].read_text()

    def finish(self, status: int | None = 0, timeout: float = PATIENCE) -> str:
        """Waits, checks the exit status unless `status` is None, and returns the output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        assert self.returncode is not None and status in (None, self.returncode), (
            f"status {self.returncode} from {self.args}\n{self.output}\n{self.complaints}"
        )
        return self.output


class Namespace:
    def __init__(self, folder: Path):
        folder.mkdir()
        self.folder = folder
        self._started = []
        unshare = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read _"]
        self._holder = subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "cannot make namespaces"
        self.pid = self._holder.pid
        self._identity = os.readlink(f"/proc/{self.pid}/ns/net")
        # Goes before a command, to run it here. The command keeps the process id.
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", f"--wdns={Path.cwd()}"]

    def start(self, command: Sequence, env: Mapping | None = None, cwd=None, **options) -> Process:
        """`env` adds to this process's environment."""
        folder = [f"--wdns={cwd}"] if cwd else []
        process = Process(
            ["setpriv", "--pdeathsig=KILL", *self.prefix, *folder, *map(str, command)],
            self.folder / str(len(self._started)),
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            **options,
        )
        self._started.append(process)
        return process

    def run(self, command: Sequence, status: int | None = 0, **options) -> Process:
        process = self.start(command, **options)
        process.finish(status)
        return process

    def shell(self, script: str) -> str:
        return self.run(["sh", "-ec", script]).output

    def processes(self) -> list[int]:
        """Those that live here. Only the test can have started them, or their ancestors."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") == self._identity and entry.name != str(self.pid):
                    found.append(int(entry.name))
        return found

    def close(self):
        while left := self.processes():
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.wait()
        self._holder.communicate()


class Host(Namespace):
    """Its interface is eth0. `address` is its first address, which `ipv4` or `ipv6` repeats."""

    def __init__(self, switch: Namespace, number: int, name: str, families: Sequence[int]):
        super().__init__(switch.folder / f"host{number}")
        self.name = name
        self.ipv4 = f"10.77.0.{number + 1}" if 4 in families else None
        self.ipv6 = f"fd77::{number + 1}" if 6 in families else None
        self.address = self.ipv4 or self.ipv6
        self._switch, self._number, self.port = switch, number, f"port{number}"
        self._ports = {"eth0": self.port}
        switch.shell(f"""
            ip link add name {self.port} type veth peer name eth0 netns {self.pid}
            ip link set dev {self.port} master switch up""")
        self.know({})
        self.shell(f"""
            hostname {name}
            mount --bind '{self.folder}/hosts' /etc/hosts
            mount --bind /dev/null /etc/resolv.conf
            mount -t sysfs sysfs /sys
            mount -t tmpfs tmpfs /dev/shm
            ip link set dev lo up
            ip link set dev eth0 addrgenmode none
            {f"ip address add {self.ipv4}/24 dev eth0" if self.ipv4 else ""}
            {f"ip address add {self.ipv6}/64 dev eth0 nodad" if self.ipv6 else ""}
            ip link set dev eth0 up""")

    def know(self, names: Mapping[str, str | Sequence[str]]):
        """Replaces /etc/hosts with localhost and these names, each with an address or several."""
        lines = ["127.0.0.1 localhost\n", "::1 localhost\n"]
        for name, addresses in names.items():
            lines += [f"{address} {name}\n" for address in ([addresses] if isinstance(addresses, str) else addresses)]
        (self.folder / "hosts").write_text("".join(lines))

    def add_bridge(self, name: str = "docker0", address: str = "172.17.0.1/16"):
        """An interface that leads nowhere."""
        self.shell(f"ip link add name {name} type bridge; ip address add {address} dev {name}; ip link set {name} up")

    def pretend_rdma(self) -> None:
        """Shows an active RDMA port where Colligo looks for one. UCX cannot open it, and uses its other devices."""
        self.shell("""
            mkdir -p /dev/shm/dev/infiniband /dev/shm/class/infiniband/pretend_0/ports/1
            echo '4: ACTIVE' >/dev/shm/class/infiniband/pretend_0/ports/1/state
            for device in null zero random urandom; do cp -a /dev/$device /dev/shm/dev; done
            mkdir /dev/shm/dev/shm /dev/shm/class/net
            mount --bind /sys/class/net /dev/shm/class/net
            mount --rbind /dev/shm/class /sys/class
            mount --bind /dev/shm/dev /dev""")

    def add_card(self):
        """Adds eth1 at 10.77.1.x, and so on. The cards of one name have a switch of their own."""
        index = len(self._ports)
        card, port = f"eth{index}", f"{self.port}-{index}"
        self._ports[card] = port
        self._switch.shell(f"""
            ip link show switch{index} || ip link add name switch{index} up type bridge mcast_snooping 0
            ip link add name {port} up master switch{index} type veth peer name {card} netns {self.pid}""")
        self.shell(f"""
            ip link set dev {card} addrgenmode none
            ip address add 10.77.{index}.{self._number + 1}/24 dev {card}
            ip link set dev {card} up""")

    def plug(self, card: str, switch: str):
        """Moves a card to `switch`, `switch1` or the like."""
        self._switch.shell(f"ip link set dev {self._ports[card]} master {switch}")

    def await_link(self, interface: str = "eth0"):
        """UCX passes over an interface until the kernel reports it as running, which can take a second."""
        eventually(lambda: Path(f"/proc/{self.pid}/root/sys/class/net/{interface}/operstate").read_text() == "up\n")

    def cut_off(self, card: str = "eth0"):
        """Drops the card's packets in silence: its link stays up."""
        self._switch.shell(f"ip link set dev {self._ports[card]} nomaster")

    def reconnect(self):
        self._switch.shell(f"ip link set dev {self.port} master switch")

    def slow_down(self, kbit_per_second: int, queue_seconds: float):
        """Limits what the host receives, behind a queue that holds that much. CUBIC, unlike BBR, keeps it full."""
        self.shell("ip route replace 10.77.0.0/24 dev eth0 congctl cubic")
        limit = round(kbit_per_second * 125 * queue_seconds)
        self._switch.shell(
            f"tc qdisc replace dev {self.port} root tbf rate {kbit_per_second}kbit burst 16k limit {limit}"
        )

    def speed_up(self):
        """Undoes `slow_down`. What was queued is lost."""
        self.shell("ip route replace 10.77.0.0/24 dev eth0")
        self._switch.shell(f"tc qdisc replace dev {self.port} root pfifo; tc qdisc delete dev {self.port} root")

    def shape(self, mbit_per_second: int, card: str = "eth0"):
        """Gives the card's link this rate in each direction. The switch buffers 1 MiB for it."""
        bucket = f"root tbf rate {mbit_per_second}mbit burst 32k limit"
        self.shell(f"ip link set dev {card} gso_max_size 16384; tc qdisc replace dev {card} {bucket} 16m")
        self._switch.shell(f"tc qdisc replace dev {self._ports[card]} {bucket} 1m")

    def delay(self, delay_line: Path, microseconds: int):
        """Holds back each frame to or from eth0, with the program of bench/delay_line.cpp."""
        near, far, bridge = (f"{part}{self._number}" for part in ("near", "far", "line"))
        self._switch.shell(f"""
            ip link add name {bridge} up type bridge mcast_snooping 0
            ip link set dev {self.port} master {bridge}
            ip tuntap add name {near} mode tap vnet_hdr
            ip tuntap add name {far} mode tap vnet_hdr
            ip link set dev {near} master {bridge} up
            ip link set dev {far} master switch up""")
        line = self._switch.start([delay_line, near, far, microseconds])
        eventually(
            lambda: (
                self._switch.shell(f"bridge link show dev {near}; bridge link show dev {far}").count("forwarding") == 2
            ),
            explain=lambda: line.complaints,
        )

    def traffic(self, card: str = "eth0") -> tuple[int, int]:
        """The bytes sent and received so far, with their headers."""
        counters = Path(f"/proc/{self.pid}/net/dev").read_text().partition(f"{card}:")[2].split()
        return int(counters[8]), int(counters[0])


class Network:
    def __init__(self, folder: Path):
        self._switch = Namespace(folder / "network")
        self._switch.shell("ip link add name switch type bridge mcast_snooping 0; ip link set dev switch up")
        self._ports = itertools.count(29500)
        self.hosts: list[Host] = []

    def add_host(self, name: str | None = None, families: Sequence[int] = (4,)) -> Host:
        """Adds node0, node1 and so on. Rewrites every /etc/hosts to list them all."""
        number = len(self.hosts)
        self.hosts.append(Host(self._switch, number, name or f"node{number}", families))
        for host in self.hosts:
            host.know({other.name: [a for a in (other.ipv4, other.ipv6) if a] for other in self.hosts})
        return self.hosts[-1]

    def first(self, count: int) -> list[Host]:
        """That many hosts, made if need be."""
        while len(self.hosts) < count:
            self.add_host()
        return self.hosts[:count]

    def partition(self, side: Sequence[Host]):
        """Drops in silence all that passes between these hosts and the others."""
        ports = "{ " + ", ".join(host.port for host in side) + " }"
        self._filter(f"iifname {ports} oifname != {ports} drop; iifname != {ports} oifname {ports} drop;")

    def lose_packets(self, percent: int):
        self._filter(f"numgen random mod 100 < {percent} drop;")

    def lose_long_packets(self):
        self._filter("meta length > 1200 drop;")

    def lose_acknowledgements(self, host: Host):
        """Those that the host sends without data, but for its sshd's. It then always owes one."""
        self._filter(f"iifname {host.port} tcp sport != 22 tcp flags == ack drop;")

    def heal(self):
        """Ends partitions and losses."""
        self._switch.run(["nft", "flush ruleset"])

    def forget_neighbours(self):
        """A host remembers for a while whom it could not find."""
        for host in self.hosts:
            host.run(["ip", "neighbour", "flush", "all"])

    def _filter(self, rules: str):
        chain = f"chain forward {{ type filter hook forward priority 0; {rules} }}"
        self._switch.run(["nft", f"table bridge faults {{ {chain}; }}"])

    def start_ranks(self, layout: str | Sequence[int], command, env: Mapping | None = None, **options) -> list[Process]:
        """Starts a job by hand, with torchrun's variables. `layout` is in LAYOUTS, or gives each rank's host.

        `command` may be a function of the rank.
        """
        places = LAYOUTS[layout] if isinstance(layout, str) else layout
        hosts = self.first(max(places) + 1)
        job = {"WORLD_SIZE": len(places), "MASTER_ADDR": hosts[places[0]].address, "MASTER_PORT": next(self._ports)}
        return [
            hosts[place].start(
                command(rank) if callable(command) else command,
                env={
                    **job,
                    "RANK": rank,
                    "LOCAL_RANK": places[:rank].count(place),
                    "LOCAL_WORLD_SIZE": places.count(place),
                    **(env or {}),
                },
                **options,
            )
            for rank, place in enumerate(places)
        ]

    def run_ranks(self, layout: str | Sequence[int], command: Sequence, env: Mapping | None = None) -> list[str]:
        """Returns each rank's output, once all have succeeded."""
        ranks = self.start_ranks(layout, command, env)
        eventually(
            lambda: any(statuses := [rank.poll() for rank in ranks]) or None not in statuses,
            explain=lambda: [rank.complaints for rank in ranks],
        )
        assert not any(rank.returncode for rank in ranks), [(rank.returncode, rank.complaints) for rank in ranks]
        return [rank.output for rank in ranks]

    def close(self):
        for namespace in (*self.hosts, self._switch):
            namespace.close()
