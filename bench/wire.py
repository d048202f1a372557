"""Times collectives between hosts whose links, not cores, are the limit. docs/performance.md has the method."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hosts import Host, Network, new_network, run_open_mpi
from peers import MPIS, ROOT, compiled
from race import Record, json_in, run_for_json

BFLOAT16_SUM = "all_reduce, bfloat16"
BACKENDS = {"colligo": "Colligo", "gloo": "Gloo"}


@dataclass(frozen=True)
class Cluster:
    hosts: int
    mbit_per_second: int
    size: int
    ranks_on_each: int = 1
    cards: int = 1
    delay_ms: int = 0  # From one host to another.

    @property
    def title(self) -> str:
        ranks = f" of {self.ranks_on_each} ranks" if self.ranks_on_each > 1 else ""
        cards = f"{self.cards} cards of " if self.cards > 1 else ""
        delay = f", {self.delay_ms} ms apart" if self.delay_ms else ""
        return f"{self.hosts} hosts{ranks}, {cards}{self.mbit_per_second} Mbit/s{delay}"

    def least_microseconds(self, op: str, size: int) -> float:
        """How long one card takes for the least that any algorithm must move over a host's link."""
        others = (self.hosts - 1) / self.hosts
        vectors = {
            "all_reduce": 2 * others,
            BFLOAT16_SUM: 2 * others,
            "reduce_scatter": others,
            "all_gather": others,
            "all_to_all": self.ranks_on_each * others,
            "broadcast": 1,
        }
        return vectors[op] * size * 8 / self.mbit_per_second

    def build(self, network: Network, programs: Path) -> list[Host]:
        hosts: list[Host] = network.first(self.hosts)
        for host in hosts:
            for _ in range(1, self.cards):
                host.add_card()
            for card in range(self.cards):
                host.shape(self.mbit_per_second, f"eth{card}")
            if self.delay_ms:  # A frame passes the lines of two hosts.
                host.delay(compiled("delay_line.cpp", programs / "delay_line"), self.delay_ms * 500)
        return hosts


NETWORKS = {
    "4": Cluster(4, 500, 8 << 20),
    "12": Cluster(12, 200, 4 << 20),
    "4x3": Cluster(4, 500, 8 << 20, ranks_on_each=3),
    "delay": Cluster(4, 500, 8 << 20, delay_ms=1),
    "cards": Cluster(4, 500, 8 << 20, cards=2),
}


@dataclass(frozen=True)
class Method:
    programs: Path  # Where programs are built.
    ops: Sequence[str]
    calls: int
    mpi_bench: Path | None  # Without it, Open MPI takes no part.

    def measure(self, name: str, sizes: Sequence[int]) -> list[Record]:
        """Returns a cell for each size and op on the network `name`. Without `sizes`, it uses that network's own."""
        cluster = NETWORKS[name]
        print(f"  {cluster.title}", file=sys.stderr)
        ops = [each for op in self.ops for each in ([op, BFLOAT16_SUM] if op == "all_reduce" else [op])]
        cells: dict[tuple[str, int], Record] = {(op, size): {} for size in sizes or [cluster.size] for op in ops}
        with new_network() as network:
            hosts = cluster.build(network, self.programs)
            results = {title: self.torch(backend, cluster, hosts, list(cells)) for backend, title in BACKENDS.items()}
            if self.mpi_bench is not None:
                results[MPIS["openmpi"].title] = self.open_mpi(cluster, hosts, list(cells))
        for title, rows in results.items():
            for row in rows:
                cells[row["op"], row["bytes"]][title] = row["us"]
        return [
            {"network": cluster.title, "op": op, "bytes": size, "least_us": cluster.least_microseconds(op, size)}
            | {"us": times}
            for (op, size), times in cells.items()
        ]

    def torch(self, backend: str, cluster: Cluster, hosts: list[Host], cells: list[tuple[str, int]]) -> list[Record]:
        command = [
            *(sys.executable, ROOT / "bench" / "wire_torch.py", backend, "--calls", self.calls),
            *("--hosts", *(host.pid for host in hosts for _ in range(cluster.ranks_on_each))),
            *(word for cell in cells for word in ("--cell", *cell)),
        ]
        cards = {"GLOO_SOCKET_IFNAME": ",".join(f"eth{card}" for card in range(cluster.cards))}
        return list(run_for_json(command, os.sched_getaffinity(0), os.environ | cards)["results"])

    def open_mpi(self, cluster: Cluster, hosts: list[Host], cells: list[tuple[str, int]]) -> list[Record]:
        command = [self.mpi_bench, *(word for cell in cells if cell[0] != BFLOAT16_SUM for word in cell)]
        # It cannot see that the hosts share their cores, so it is told to yield.
        settings = {"SINGLE_CALLS": self.calls, "OMPI_MCA_mpi_yield_when_idle": 1}
        return list(json_in(run_open_mpi(hosts, cluster.ranks_on_each, command, **settings), command)["results"])
