"""`colligo run` through a real sshd, and as one copy on each host."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path
from subprocess import PIPE

import pytest
from jobs import PROBE, greetings, lines, sums
from waiting import eventually

# Each rank prints its agent, itself, a child, and a child in a session of its own.
FAMILY = "sleep 1000 & child=$!; setsid sleep 1000 & echo $PPID $$ $child $!; "


def sh(script):
    return ["sh", "-c", script]


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def await_lines(job, count):
    eventually(lambda: job.output.count("\n") >= count, explain=lambda: job.complaints)
    return job.output.split()


@pytest.fixture
def start(ssh_hosts, colligo_command):
    """From node0, onto the two others."""

    def start(*arguments, hosts="node[1-2]:2", **options):
        return ssh_hosts[0].start([colligo_command, "run", "--hosts", hosts, *arguments], **options)

    return start


@pytest.mark.parametrize("hosts", ["node[1-2]:2", "node0:3,node1", "node2,node0,node2,node1"])
def test_ranks_meet(start, init_again, hosts):
    assert lines(start(init_again, hosts=hosts).finish()) == sums(4)


def test_folder_environment_and_arguments_arrive_unchanged(start, tmp_path):
    awkward = ["", "a b", "'\"", "$HOME `id`; *", "\\", "two\nlines", "ü", "--hosts"]
    folder = tmp_path / 'it\'s a "folder"'
    folder.mkdir()
    env = {f"AWKWARD_{number}": text for number, text in enumerate(awkward)}
    job = start("--replace=gloo", *PROBE, *awkward, hosts="node1:2,node2", env={**env, "HOSTNAME": "node0"}, cwd=folder)
    ranks = sorted(map(json.loads, job.finish().splitlines()), key=lambda seen: seen[0]["RANK"])
    places = [
        (host, *(seen[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")))
        for seen, host, *_ in ranks
    ]
    assert places == [("node1", "0", "0", "2", "0"), ("node1", "1", "1", "2", "0"), ("node2", "2", "0", "1", "1")]
    common = {"WORLD_SIZE": "3", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.2", "COLLIGO_REPLACE": "gloo"}
    for seen, _, *rest in ranks:
        assert rest == [str(folder), awkward]
        assert {**env, **common, "PATH": os.environ["PATH"]}.items() <= seen.items()
        assert "HOSTNAME" not in seen
    assert len({(seen["MASTER_PORT"], seen["COLLIGO_TOKEN"]) for seen, *_ in ranks}) == 1


def test_no_secret_is_on_a_command_line(start, ssh_hosts):
    job = start(*sh("printenv COLLIGO_TOKEN; exec sleep 1000"), hosts="node0,node1")
    secrets = set(await_lines(job, 2))
    pids = [pid for host in ssh_hosts for pid in host.processes()]
    for pid in pids:  # The local agent has the token of the bootstrap store.
        secrets.update(re.findall("COLLIGO_TOKEN=(\\w+)", Path(f"/proc/{pid}/environ").read_text(errors="replace")))
    commands = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in pids)
    assert len(secrets) == 2 and "agent ssh" in commands
    assert not any(secret in commands for secret in secrets)


def test_input_reaches_rank_zero(start):
    job = start("--tag", "cat", stdin=PIPE)
    job.communicate(b"one\n" * 100_000)
    assert job.finish() == "[0] one\n" * 100_000


def test_lines_stay_whole(start):
    script = 'for i in 1 2 3; do for j in 1 2 3; do printf "%300000s" | tr " " $RANK; done; echo; done; printf end >&2'
    job = start("--tag", *sh(script))
    assert lines(job.finish()) == [f"[{rank}] {str(rank) * 900_000}" for rank in range(4) for _ in range(3)]
    assert lines(job.complaints) == [f"[{rank}] end" for rank in range(4)]


def test_a_reader_may_pause_for_longer_than_a_host_may_be_silent(start):
    job = start(*sh('yes "$RANK" | head -c 20000000'), env={"COLLIGO_HOST_TIMEOUT": 2}, stdout=PIPE)
    first = job.stdout.read(1)
    time.sleep(6)
    output = first + job.stdout.read()
    job.finish()
    assert [output.count(b"%d\n" % rank) for rank in range(4)] == [10_000_000] * 4


def test_the_cause_is_named_with_its_host(start, init_again):
    script = '[ "$RANK" = 1 ] || exec "$@"; "$@"; sleep 0.5; exit 7'
    job = start("--grace=120", *sh(script), "sh", init_again.with_name("desert"), "die", hosts="node0,node1,node2")
    job.finish(7)
    assert re.search(r"rank 1 \(host node1, pid \d+\) failed first: it exited with status 7", job.complaints)
    assert job.complaints.count("then exited with status 3") == 2


def test_ranks_that_stay_are_ended(start):
    job = start("--grace=0", *sh('trap "" TERM; ' + FAMILY + '[ "$RANK" = 0 ] && read _ && exit 5; wait'), stdin=PIPE)
    pids = await_lines(job, 4)
    job.communicate(b"\n")
    job.finish(5)
    assert job.complaints.splitlines()[1:] == [f"colligo: ending ranks 1-3 with SIG{name}" for name in ("TERM", "KILL")]
    assert not any(map(alive, pids))


def test_signals_are_passed_on(start):
    job = start(
        *sh('trap "echo noted" USR1; trap "echo saved; exit 0" TERM; echo ready; while :; do sleep 999 & wait; done')
    )
    for count, number in [(4, signal.SIGUSR1), (8, signal.SIGTERM)]:
        await_lines(job, count)
        job.send_signal(number)
    assert lines(job.finish()) == ["noted"] * 4 + ["ready"] * 4 + ["saved"] * 4


@pytest.mark.parametrize("victim", ["front", "supervisor", "both"])
def test_no_rank_outlives_a_killed_launcher(start, victim):
    job = start(*sh(FAMILY + "wait"), hosts="node0,node1")
    pids = await_lines(job, 2)
    supervisor = int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text())
    for pid in {"front": [job.pid], "supervisor": [supervisor], "both": [supervisor, job.pid]}[victim]:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(alive, pids)))


def test_a_killed_agent_is_named(start):
    job = start("--grace=0", *sh('[ "$RANK" = 3 ] && echo $PPID; exec sleep 1000'))
    os.kill(int(await_lines(job, 1)[0]), signal.SIGKILL)
    job.finish(1)
    assert "lost the launcher on host node2, with ranks 2-3" in job.complaints


@pytest.mark.parametrize(("connections", "timeout"), [("idle", 2), ("unacknowledged", 4)])
def test_a_host_that_is_cut_off_is_named_and_ends_its_ranks(start, network, ssh_hosts, connections, timeout):
    if connections == "unacknowledged":
        network.lose_acknowledgements(ssh_hosts[2])
    job = start("--grace=0", *sh(FAMILY + "wait"), env={"COLLIGO_HOST_TIMEOUT": timeout})
    pids = await_lines(job, 4)
    ssh_hosts[2].cut_off()
    job.finish(1)
    assert "lost the launcher on host node2, with ranks 2-3: " in job.complaints
    eventually(lambda: not any(map(alive, pids)))


def test_what_cannot_start_is_named(start, ssh_hosts, tmp_path):
    def complaint(status, *arguments, **options):
        job = start(*arguments, **options)
        assert job.finish(status) == ""
        return job.complaints

    assert "cannot start on typo: ssh exited with status 255" in complaint(1, "hostname", hosts="node1,typo")
    assert 'on host node1: cannot run "missing": No such file' in complaint(127, "missing")
    assert "on host node2: --cpu-bind asks for CPUs 8000" in complaint(2, "--cpu-bind=list:8000:8001", "hostname")
    (tmp_path / "here").mkdir()
    ssh_hosts[2].shell(f"mount -t tmpfs tmpfs {tmp_path}")
    assert f"on host node2: cannot enter the folder {tmp_path}/here" in complaint(1, "true", cwd=tmp_path / "here")


def test_256_ranks_with_1024_descriptors(network, colligo_command, root):
    limited = [
        "prlimit",
        "--nofile=1024",
        colligo_command,
        "run",
        "--nnodes=4",
        "--master=node0",
        "--nproc-per-node=64",
    ]
    hello = root / "build/examples/hello"
    copies = [host.start([*limited, f"--node-rank={node}", hello]) for node, host in enumerate(network.first(4))]
    assert lines(*(copy.finish() for copy in copies)) == greetings(256)


def test_256_ranks_with_1024_descriptors_and_no_launcher(network, root):
    command = ["prlimit", "--nofile=1024", root / "build/examples/hello"]
    assert lines(*network.run_ranks([rank % 4 for rank in range(256)], command)) == greetings(256)


# A copy on each host


@pytest.fixture
def copy(network, colligo_command):
    def copy(node, *arguments, nodes=2, ranks=2, host=None, **options):
        place = [f"--nnodes={nodes}", f"--node-rank={node}", "--master=node0", f"--nproc-per-node={ranks}"]
        return network.first(3)[node if host is None else host].start(
            [colligo_command, "run", *place, *arguments], **options
        )

    return copy


def test_copies_meet_in_any_order_and_again(copy, init_again):
    for order in [(2, 1, 0), (0, 2, 1)]:
        copies = {node: copy(node, init_again, nodes=3, ranks=3 - node) for node in order}
        assert [lines(copies[node].finish()) for node in range(3)] == [sums(6)[:3], sums(6)[3:5], sums(6)[5:]]


def test_every_copy_names_the_first_failure(copy):
    for job in [copy(node, "--grace=0", *sh('[ "$RANK" = 3 ] && exit 9; exec sleep 1000')) for node in range(2)]:
        job.finish(9)
        assert re.match(r"colligo: rank 3 \(host node1, pid \d+\) failed first", job.complaints)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, 1)])
def test_ending_one_copy_ends_the_other(copy, victim, number, status):
    copies = [copy(node, "--grace=0", *sh(FAMILY + "wait")) for node in range(2)]
    pids = [pid for job in copies for pid in await_lines(job, 2)]
    copies[victim].send_signal(number)
    copies[1 - victim].finish(status)
    eventually(lambda: not any(map(alive, pids)))


def test_copies_that_disagree_are_told(copy):
    for job in [copy(0, "true"), copy(1, "true", nodes=3)]:
        job.finish(2)
        assert "host node1 was given --nnodes 3, but host node0 was given 2" in job.complaints
    for job in [copy(0, "true", nodes=3), copy(1, "true", nodes=3), copy(1, "true", nodes=3, host=2)]:
        job.finish(2)
        assert "were both given --node-rank 1" in job.complaints


def test_a_copy_with_another_token_stays_out(copy):
    first = copy(0, "true", env={"COLLIGO_TOKEN": "secret"})
    stranger = copy(1, "true")
    stranger.finish(2)
    assert "token is different" in stranger.complaints
    first.terminate()
    first.finish(143)
    assert "stopped while waiting for " in first.complaints and "node rank 1" in first.complaints
