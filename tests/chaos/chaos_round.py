"""Carries out one plan on real processes."""

import heapq
import itertools
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from chaos_judge import HARNESS, Event, History
from chaos_plan import Fault, Plan
from namespaces import Network

PROGRAM = Path(__file__).resolve().parents[2] / "build" / "tests" / "chaos_rank"
PATIENCE = 50  # Seconds; less than the timeout of a call, which must not be what ends a wait.
OWN_FOLDER = "/dev/shm"  # Each host has one, so whatever is in it was left by this round.
GAVE_UP = 3


class Trouble(Exception):
    """Ends a round early. The argument is the finding."""


class Round:
    def __init__(self, network: Network, plan: Plan):
        self.history = History(plan)
        self._network, self._plan = network, plan
        self._waiting = [fault for fault in plan.faults if fault.rank < 0]  # For their phase to begin.
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._calm_from = 0.0
        self._unread = b""
        self._log, log = os.pipe()
        env = {
            "COLLIGO_TIMEOUT": plan.timeout,
            "COLLIGO_HOST_TIMEOUT": plan.host_timeout,
            "COLLIGO_TRANSPORT": "" if plan.transport == "shm" else plan.transport,
            **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), OWN_FOLDER),
        }

        def command(rank: int) -> list[object]:
            own = [(f.kind, f.phase, f.call, round(f.delay * 1e6)) for f in plan.faults if f.rank == rank]
            hosts = "".join(map(str, plan.hosts))
            return [PROGRAM, log, plan.seed, hosts, plan.workload, plan.dawdles.get(rank, 0), *sum(own, ())]

        self._hosts = network.first(max(plan.hosts) + 1)
        for fault in [fault for fault in self._waiting if fault.kind == "slowness"]:
            self._waiting.remove(fault)
            self._inflict(fault)  # Before the ranks start, since a connection keeps its congestion control.

        self.ranks = network.start_ranks(plan.hosts, command, env, cwd=OWN_FOLDER, pass_fds=[log])
        self._writer = log  # Kept open, so that the pipe never ends.

    def play(self) -> list[str]:
        """Returns what went wrong that the history does not show."""
        try:
            self._wait_until(self._is_settled)
            running = self._running()
            self._agenda, self._waiting = [], []
            self._heal()
            if not self._plan.wake_last:
                self._wake_the_excluded(running)
            self._signal(running, signal.SIGUSR1)
            self._wait_until(lambda: all(self.ranks[rank].poll() is not None for rank in running))
            self._wake_the_excluded(running)
            if running - self.history.who("done"):
                raise Trouble("did not finish")
            return self._leaks()
        except Trouble as trouble:
            return [str(trouble)]

    def close(self) -> None:
        for rank in self.ranks:
            rank.kill()
            rank.wait()
        os.close(self._log)
        os.close(self._writer)
        self._speed_up()
        if any(fault.kind in ("partition", "loss") for fault in self._plan.faults):
            self._network.heal()
            self._network.forget_neighbours()

    def _note(self, kind: str, ranks: Iterable[int] = ()) -> None:
        self.history.events.append(Event(time.monotonic(), HARNESS, kind, ranks=frozenset(ranks)))

    def _signal(self, ranks: Iterable[int], number: int) -> None:
        for rank in ranks:
            self.ranks[rank].send_signal(number)

    def _schedule(self, at: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (at, next(self._order), action))

    def _inflict(self, fault: Fault) -> None:
        self._note(fault.kind, (rank for rank, host in enumerate(self._plan.hosts) if host in fault.hosts))
        if fault.kind == "partition":
            self._network.partition([self._network.hosts[host] for host in fault.hosts])
        elif fault.kind == "loss":
            self._network.lose_packets(fault.percent)
        elif fault.kind == "slowness":
            for host in self._hosts:
                host.slow_down(*fault.link)
        else:
            self._signal(self.history.everyone, signal.SIGSTOP)
        if fault.lasts:
            self._schedule(time.monotonic() + fault.lasts, lambda: self._end(fault))

    def _end(self, fault: Fault) -> None:
        if fault.kind in ("partition", "loss"):
            self._heal()
        elif fault.kind == "slowness":
            self._speed_up()
        else:
            self._note("waking")
            self._signal(self.history.everyone, signal.SIGCONT)
        # An alarm that is on its way must not be mistaken for calm.
        self._calm_from = time.monotonic() + (self._plan.host_timeout if fault.kind == "partition" else 0.5)

    def _heal(self) -> None:
        if (self.history.of("partition") or self.history.of("loss")) and not self.history.of("healing"):
            self._note("healing")
            self._network.heal()

    def _speed_up(self) -> None:
        if self.history.of("slowness") and not self.history.of("speed"):
            self._note("speed")
            for host in self._hosts:
                host.speed_up()

    def _wake_the_excluded(self, running: frozenset[int]) -> None:
        def have_ended() -> bool:
            self._signal(others, signal.SIGCONT)  # Again and again: a stop may be yet to come.
            return all(self.ranks[rank].poll() is not None for rank in others)

        others = self.history.everyone - running
        self._note("waking")
        self._signal(others, signal.SIGUSR1)  # They may go on if all the rest have given up. That is for the judge.
        self._wait_until(have_ended)

    def _hear(self, event: Event) -> None:
        self.history.events.append(event)
        for fault in [f for f in self._waiting if f.phase == {"ok": "call"}.get(event.kind, event.kind)]:
            self._waiting.remove(fault)
            self._schedule(event.time + fault.delay, lambda fault=fault: self._inflict(fault))
        for fault in self._plan.faults:
            if (fault.kind, fault.rank) == (event.kind, event.rank) and fault.lasts:
                self._schedule(event.time + fault.lasts, lambda fault=fault: self._end(fault))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        pause = 0.005
        while True:
            ended = {rank: process.poll() for rank, process in enumerate(self.ranks)}
            holds = condition()
            while select.select([self._log], [], [], 0)[0]:
                *lines, self._unread = (self._unread + os.read(self._log, 1 << 16)).split(b"\n")
                for line in lines:
                    self._hear(Event.parse(line.decode(errors="replace")))
                holds, pause = False, 0.005
            for rank, status in ended.items():
                expected = {-signal.SIGKILL: self.history.who("kill"), GAVE_UP: self.history.gave_up()}
                if status is not None and rank not in expected.get(
                    status, self.history.who("done") if not status else ()
                ):
                    raise Trouble("crash")
            if holds:
                return
            if time.monotonic() > deadline:
                raise Trouble("hang")
            while self._agenda and self._agenda[0][0] <= time.monotonic():
                heapq.heappop(self._agenda)[2]()
            due = [at - time.monotonic() for at, *_ in self._agenda[:1]]
            select.select([self._log], [], [], max(0, min([pause, *due])))
            pause = min(2 * pause, 0.25)

    def _lasting(self, kind: str) -> bool:
        return any(fault.kind == kind and not fault.lasts for fault in self._plan.faults)

    def _running(self) -> frozenset[int]:
        history = self.history
        stopped = history.who("stop") if self._lasting("stop") else frozenset()
        return history.everyone - history.who("kill") - stopped - history.gave_up()

    def _is_settled(self) -> bool:
        """Whether all faults have struck, and those who still run are at work in a group of just themselves."""
        history, running = self.history, self._running()
        if not running:
            return True
        if self._agenda or self._waiting:
            return False
        if any(fault.rank in running and not history.of(fault.kind, fault.rank) for fault in self._plan.faults):
            return False
        latest = {event.rank: event for event in history.events}
        return all(
            rank in latest
            and latest[rank].kind == "ok"
            and latest[rank].time > self._calm_from
            and history.members(rank) == running
            and not (self._lasting("partition") and history.parted_from(rank) & running)
            for rank in running
        )

    def _leaks(self) -> list[str]:
        processes = any(host.processes() for host in self._hosts)
        files = any(os.listdir(f"/proc/{host.pid}/root{OWN_FOLDER}") for host in self._hosts)
        return ["leaked process"] * processes + ["leaked file"] * files
