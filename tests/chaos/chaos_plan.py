"""What a seed stands for: a job, and what is done to it."""

import random
from dataclasses import dataclass, field

CALLS = 24  # A rank makes this many in quick succession.
WORKLOADS = ["collectives", "messages", "groups"]
LAYOUTS = ["01", "001", "012", "0011", "0001", "0111", "0101", "0123", "00112", "01201", "001122", "0001123"]


@dataclass
class Fault:
    kind: str  # kill, stop, partition, loss, suspension or slowness
    phase: str  # init, call or shrink
    delay: float  # Seconds into the phase.
    rank: int = -1  # Of a kill or a stop,
    call: int = 0  # and the call that it follows the start of.
    hosts: frozenset[int] = frozenset()  # One side of a partition.
    percent: int = 0  # Of the packets, in a loss.
    link: tuple[int, float] = (0, 0)  # Of slowness: kbit/s into each host, and the seconds that its queue holds.
    lasts: float | None = None  # Seconds; by default, until the job has come to terms with it.


@dataclass
class Plan:
    seed: int
    transport: str
    hosts: list[int]  # Of each rank.
    faults: list[Fault] = field(default_factory=list)
    workload: str = "collectives"  # Or messages, or groups.
    dawdles: dict[int, int] = field(default_factory=dict)  # Milliseconds that a rank is late for init and for shrink.
    host_timeout: float = 3
    timeout: float = 60
    wake_last: bool = False  # Whether stopped ranks wake only once the others have ended.


def draw_delay(chance: random.Random, phase: str, transport: str) -> float:
    """Even on a logarithmic scale, up to about what the phase takes."""
    longest = 0.002 if phase == "call" else {"shm": 0.01, "tcp": 0.03, "ucx": 0.2}[transport]
    return float(1e-5 * (longest / 1e-5) ** chance.random() ** (1 if phase == "call" else 0.5))


def draw_fault(chance: random.Random, plan: Plan, kind: str, phase: str) -> Fault:
    fault = Fault(kind, phase, draw_delay(chance, phase, plan.transport))
    if kind in ("kill", "stop"):
        fault.rank = chance.choice([r for r in range(len(plan.hosts)) if all(r != f.rank for f in plan.faults)])
        fault.call = plan.faults[0].call if plan.faults else chance.randrange(CALLS)
    elif kind == "partition":
        count = max(plan.hosts) + 1
        fault.hosts = frozenset(chance.sample(range(count), chance.randrange(1, count)))
    elif kind == "loss":
        # A host counts as lost after a few probes in a row, so only the default limit promises to outlast this.
        plan.host_timeout, fault.percent, fault.lasts = 10, chance.randint(1, 5), 11
    else:
        fault.lasts = plan.host_timeout * chance.uniform(1.1, 1.6)
    if kind not in ("kill", "stop") and phase != "call":
        # These take milliseconds to inflict, so a late rank keeps the phase open.
        plan.dawdles[chance.randrange(len(plan.hosts))] = chance.randrange(10, 150)
    return fault


def draw(seed: int) -> Plan:
    chance = random.Random(seed)
    transport = chance.choices(["shm", "tcp", "ucx"], [3, 5, 2])[0]
    hosts = [0] * chance.randint(2, 7) if transport == "shm" else list(map(int, chance.choice(LAYOUTS)))
    plan = Plan(seed, transport, hosts, wake_last=chance.random() < 0.3)
    weights = {"kill": 8, "stop": 5, "suspension": 1} | ({} if transport == "shm" else {"partition": 6, "loss": 1})

    def add(kinds: list[str], phase: str) -> Fault:
        kind = chance.choices(kinds, [weights.get(kind, 0) for kind in kinds])[0]
        plan.faults.append(draw_fault(chance, plan, kind, phase))
        return plan.faults[-1]

    first = add(list(weights), "init" if chance.random() < 0.2 else "call")
    if first.phase == "init" and first.lasts is None:
        plan.timeout = 8  # Nothing sooner is promised of an init.
    elif chance.random() < 0.45 and len(hosts) > 2:
        if first.kind == "kill":
            add(list(weights), chance.choice(["call", "shrink", "shrink"]))
        elif first.lasts is None:
            kinds = ["kill", "stop"] + ["partition"] * (first.kind == "stop")
            add(kinds, "shrink" if first.kind == "partition" else chance.choice(["call", "shrink", "shrink"]))
    elif first.kind in ("stop", "partition") and chance.random() < 0.4:
        first.lasts = plan.host_timeout * chance.uniform(0.4, 1.2)  # It ends about when it is noticed.
    # These are drawn last, so that a seed that has found a bug keeps its faults.
    plan.workload = chance.choices(WORKLOADS, [2, 1, 1])[0]
    if transport != "shm" and plan.timeout > 8 and chance.random() < 0.1:
        slow_down(chance, plan)
    return plan


def slow_down(chance: random.Random, plan: Plan) -> None:
    """Makes the long sum last for longer than the host timeout. Of the other faults, one kill or stop may remain."""
    link = (chance.choice([800, 1200, 2000]), chance.choice([0.2, 1, 2]))
    kept = [f for f in plan.faults[:1] if f.kind in ("kill", "stop") and not f.lasts and chance.random() < 0.6]
    plan.faults = [Fault("slowness", "init", 0, link=link, lasts=12), *kept]
    plan.host_timeout, plan.dawdles = 10, {}


def draw_kill_on_one_host(seed: int) -> Plan:
    plan = Plan(seed, "shm", [0] * 4)
    plan.faults.append(draw_fault(random.Random(seed), plan, "kill", "call"))
    return plan
