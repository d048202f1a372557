"""`colligo status`. Other jobs of this user may be running, so each test finds its own by a pid."""

import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from observed import ACTOR, COMMAND, PATIENCE, colligo, environment, held
from waiting import eventually

HOST = socket.gethostname()
PATIENT = {"COLLIGO_HOST_TIMEOUT": 10 * PATIENCE}


def jobs(*arguments):
    """None, if no job answered in time."""
    result = colligo("status", "--json", *arguments)
    if result.returncode != 0:
        return None
    document = json.loads(result.stdout)
    assert document["version"] == 1
    return document["jobs"]


def ranks_once(pid, states):
    """The job's ranks, once each is as `states` says: its state, or the start of what it waits in."""

    def fits(rank, state):
        return (rank["waits"][0]["in"] if rank["waits"] else rank["state"]).startswith(state)

    def look():
        found = jobs(pid)
        return found[0]["ranks"] if found else []

    return eventually(look, lambda ranks: len(ranks) == len(states) and all(map(fits, ranks, states)))


def shows(pid, *rows):
    """Waits until the table of ranks has just these rows, whose cells are regular expressions."""
    pattern = r".*\nRANK +HOST +PID +GROUP +CALL +TIME +STATE\n" + "".join(" +".join(row) + r"\n" for row in rows)
    eventually(lambda: colligo("status", pid).stdout, lambda text: re.fullmatch(pattern, text, re.S))


def stragglers(ranks):
    return [rank["rank"] for rank in ranks if rank["straggler"]]


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_hung_job_shows_its_ranks_folded_and_the_straggler_marked(tmp_path):
    name = 'a "b"\n\x1b[2J'
    waiter = "barrier sum:8"
    with held(tmp_path, waiter, "barrier gate sum:8", waiter, waiter, NAME=name) as pids:
        ranks = ranks_once(pids[1], ["call 2", "running", "call 2", "call 2"])
        assert stragglers(ranks) == [1]
        assert (ranks[1]["host"], ranks[1]["pid"]) == (HOST, pids[1])
        group = {"name": name, "completed": 1, "failed": False}
        assert ranks[1]["groups"] == [group | {"begun": 1, "in_call": False, "last": "barrier"}]
        assert ranks[2]["groups"] == [group | {"begun": 2, "in_call": True, "last": "all_reduce int32[8] sum"}]
        [wait] = ranks[2]["waits"]
        assert (wait["group"], wait["in"], wait["for"]) == (name, "call 2 (all_reduce)", [1]) and wait["seconds"] > 0

        shown = re.escape('a "b"??[2J')
        waiting = ",".join(str(ranks[rank]["pid"]) for rank in (0, 2, 3))
        shows(
            pids[1],
            ["0,2-3", HOST, waiting, shown, "2", r"[\d.]+ m?s", r"in all_reduce int32\[8\] sum, waiting for rank 1"],
            ["1", HOST, str(pids[1]), shown, "1", "after barrier  <- STRAGGLER"],
        )


def test_the_straggler_is_the_first_cause_through_subgroups_and_messages(tmp_path):
    with held(
        tmp_path,
        "sub:0:1 world send:2 back barrier",
        "sub:0:1 world send:2 recv:2:7 back barrier",
        "recv:0 recv:1 gate send:1:7",
    ) as pids:
        ranks = ranks_once(pids[2], ["call 1", "recv", "running"])
        assert [(wait["group"], wait["for"]) for rank in ranks for wait in rank["waits"]] == [
            ("0,1", [1]),
            ("world", [2]),
        ]
        assert stragglers(ranks) == [2]


def test_a_stopped_rank_is_shown_and_goes_on_afterwards(tmp_path):
    with held(tmp_path, "gate barrier", "barrier", "gate barrier", **PATIENT) as pids, stopped(pids[0]):
        assert stragglers(ranks_once(pids[2], ["silent", "call 1", "running"])) == [0, 2]
        text = eventually(lambda: colligo("status", pids[2]).stdout, lambda text: "STRAGGLER" in text)
        assert re.search(rf"^0 +{HOST} +{pids[0]} +does not answer.*STRAGGLER$", text, re.M)


def test_a_rank_that_has_finished_is_no_straggler(tmp_path):
    with held(tmp_path, "barrier gate", "barrier") as pids:
        assert stragglers(ranks_once(pids[0], ["running", "left"])) == []


def test_two_jobs_are_listed_apart_and_found_by_name_or_pid(tmp_path):
    with held(tmp_path / "a", "gate", "gate") as first, held(tmp_path / "b", "sum:1 gate") as second:

        def mine():
            found = {tuple(rank["pid"] for rank in job["here"]): job for job in jobs()}
            return [found.get(pids) for pids in ((first[0], first[1]), (second[0],))]

        one, other = eventually(mine, all)
        assert (one["size"], other["size"], other["command"]) == (2, 1, f"{ACTOR} sum:1 gate")
        assert "ranks" not in one and not one["in_init"]
        for wanted in (other["job"], other["job"][:12], second[0]):
            assert eventually(lambda wanted=wanted: jobs(wanted), bool)[0]["job"] == other["job"]
        row = rf"^{one['job'][:8]} +2 +0-1 +{first[0]},{first[1]} "
        eventually(
            lambda: colligo("status").stdout, lambda text: re.search(row, text, re.M) and other["job"][:8] in text
        )
    gone = colligo("status", one["job"])
    assert gone.returncode == 2 and "no job of yours" in gone.stderr


def test_a_rank_that_waits_in_init_is_listed(tmp_path):
    alone = environment(RANK=0, WORLD_SIZE=2, MASTER_PORT=1, TORCHELASTIC_RUN_ID=tmp_path, LOCAL_WORLD_SIZE=2)
    with subprocess.Popen([ACTOR, ""], env=alone) as rank:
        try:
            [job] = eventually(lambda: jobs(rank.pid), bool)
            assert job["in_init"] and job["size"] == 2 and job["here"] == [{"rank": 0, "pid": rank.pid}]
        finally:
            rank.kill()


def test_watching_follows_a_job_to_its_end(tmp_path):
    with ExitStack() as stack:
        with held(tmp_path, "gate barrier", "barrier") as pids:

            def start():
                command = [COMMAND, "status", str(pids[0]), "--watch", "--json"]
                watch = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()))
                stack.callback(watch.kill)
                return watch, watch.stdout.readline()

            watch, _ = eventually(start, lambda started: started[1])
            times = set()
            while len(times) < 2:
                for job in json.loads(watch.stdout.readline())["jobs"]:
                    times.update(wait["seconds"] for wait in job["ranks"][1]["waits"])
        assert json.loads(watch.stdout.readlines()[-1])["jobs"] == []
        assert watch.wait(PATIENCE) == 0


def status_socket(pid):
    """The address of the one that this process listens on."""
    inodes = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            inodes.add(os.readlink(descriptor))
    table = [line.split() for line in Path("/proc/net/unix").read_text(errors="replace").splitlines()]
    [name] = {row[7] for row in table if f"socket:[{row[6]}]" in inodes and row[-1].startswith("@colligo-control-")}
    return "\0" + name[1:]


def connect(address):
    caller = socket.socket(socket.AF_UNIX)
    caller.connect(address)
    caller.settimeout(PATIENCE)
    return caller


def answer_to(address, question):
    with connect(address) as caller, suppress(ConnectionError):
        caller.sendall(question)
        caller.shutdown(socket.SHUT_WR)
        return caller.recv(1)
    return b""


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def test_garbage_and_a_thousand_idle_callers_disturb_neither_the_job_nor_its_status(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with ExitStack() as idle, held(tmp_path, "gate sum:100:50", "sum:100:50", **PATIENT) as pids:
        address, before = status_socket(pids[0]), resident_bytes(pids[0])
        dice = random.Random(3)
        for length in (1, 3, 4, 8, 100, 70_000):
            noise = dice.randbytes(length)
            assert answer_to(address, noise) == answer_to(address, length.to_bytes(4, "little") + noise) == b""
        assert answer_to(address, b"\xff" * (32 << 20)) == b""
        for _ in range(1000):
            idle.enter_context(connect(address))
        assert stragglers(ranks_once(pids[0], ["running", "call 1"])) == [0]
        assert len(os.listdir(f"/proc/{pids[0]}/fd")) < 100
        assert resident_bytes(pids[0]) - before < 8 << 20


def test_another_user_sees_nothing_and_is_hung_up_on(tmp_path, unavailable):
    if os.geteuid() != 0:
        unavailable("becoming another user needs root")
    nobody = 65534
    with held(tmp_path, "gate") as pids, open(COMMAND, "rb") as program:
        assert eventually(lambda: jobs(pids[0]), bool)
        result = subprocess.run(  # By its descriptor, since that user may not enter the folders above it.
            [f"/proc/self/fd/{program.fileno()}", "status", "--json"],
            pass_fds=[program.fileno()],
            user=nobody,
            capture_output=True,
            check=True,
            timeout=PATIENCE,
        )
        assert pids[0] not in [rank["pid"] for job in json.loads(result.stdout)["jobs"] for rank in job["here"]]

        address = status_socket(pids[0])
        os.seteuid(nobody)
        try:
            caller = connect(address)
        finally:
            os.seteuid(0)
        with caller:
            assert caller.recv(1) == b""  # One of the job's own user would be waited for.
