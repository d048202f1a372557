"""`colligo run`, with shell and Python one-liners as ranks."""

import json
import os
import pty
import re
import select
import signal
import subprocess
from subprocess import PIPE

import pytest
from launching import PATIENCE, default_signals, finish, numbers, one_host, python, sh, state
from waiting import eventually

# The command line


def test_version(colligo_command, root):
    version = re.search(r"project\(colligo VERSION (\S+)", (root / "CMakeLists.txt").read_text())[1]
    assert subprocess.check_output([colligo_command, "--version"], text=True) == f"colligo {version}\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "run"),
        ("walk", "walk"),
        ("run true", "--ranks"),
        ("run -n", "--ranks"),
        ("run -n 0 true", "--ranks"),
        ("run -n 1025 true", "1024"),
        ("run -n two true", "two"),
        ("run -n 2", "needs a program"),
        ("run -n 2 --", "needs a program"),
        ("run -n 2 --tga true", "--tga"),
        ("run -n 2 --grace nan true", "--grace"),
        ("run -n 2 --on-failure panic true", "panic"),
        ("run -n 2 --max-restarts 2 true", "needs --on-failure restart"),
        ("run -n 2 --on-failure restart --max-restarts -1 true", "--max-restarts"),
        ("run -n 2 --replace cpu:gloo true", "cpu:gloo"),
        ("run -n 0x10 true", "not a whole number"),
        ("run -n 2 --hosts= true", "needs a value"),
        ("run -n 2 -host a true", "--host"),
    ],
)
def test_bad_usage(colligo_command, arguments, complaint):
    result = subprocess.run([colligo_command, *arguments.split()], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_arrive_unchanged(run, separator):
    arguments = ["-n", "3", "--help", "--", "", "a b", "[x,y]", "$HOME", "'\"", "bench", "++", "ü\n"]
    _, output, _ = run(1, *separator, *python("import json; print(json.dumps(sys.argv[1:]))"), *arguments)
    assert json.loads(output) == arguments


@one_host
def test_a_program_that_cannot_run(run, tmp_path):
    assert run(3, "no-such-program") == (127, "", 'colligo: cannot run "no-such-program": No such file or directory\n')
    (tmp_path / "text").touch()
    assert run(3, "./text") == (126, "", 'colligo: cannot run "./text": Permission denied\n')


# What a rank starts with


@one_host
def test_environment(run):
    outer = {"RANK": "7", "WORLD_SIZE": "9", "TORCHELASTIC_USE_AGENT_STORE": "True", "OMP_NUM_THREADS": "5", "A": "b=c"}
    script = python("import json; print(json.dumps(dict(os.environ)))")
    _, output, _ = run(3, "--replace", "gloo,mpi", *script, env={**os.environ, **outer})
    ranks = sorted(map(json.loads, output.splitlines()), key=lambda seen: seen["RANK"])
    common = {
        "WORLD_SIZE": "3",
        "LOCAL_WORLD_SIZE": "3",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "OMP_NUM_THREADS": "5",
        "COLLIGO_REPLACE": "gloo,mpi",
        "A": "b=c",
    }
    assert [(seen["RANK"], seen["LOCAL_RANK"]) for seen in ranks] == [("0", "0"), ("1", "1"), ("2", "2")]
    assert all(common.items() <= seen.items() for seen in ranks)
    assert ranks[0]["COLLIGO_STORE"].startswith("127.0.0.1:")
    assert len({(seen["MASTER_PORT"], seen["COLLIGO_STORE"], seen["COLLIGO_TOKEN"]) for seen in ranks}) == 1


def test_ranks_inherit_nothing_of_the_launchers(run):
    probe = sh("ulimit -n; exec grep -E '^Sig(Blk|Ign)' /proc/self/status")
    limited = [*sh('ulimit -S -n 40; exec "$@"'), "sh"]
    alone = subprocess.check_output([*limited, *probe], text=True, preexec_fn=default_signals).splitlines()
    assert sorted(run(30, *probe, prefix=limited)[1].splitlines()) == sorted(alone * 30)
    assert set(run(2, "ls", "/proc/self/fd")[1].split()) == {"0", "1", "2", "3"}  # The last is the listing's own.


def test_the_ranks_of_a_large_job_on_several_hosts_get_the_hard_limit_on_descriptors(colligo_command):
    command = [colligo_command, "run", "--hosts", "127.0.0.1:130,127.0.0.2:130", *sh("ulimit -n")]
    assert subprocess.check_output(["prlimit", "--nofile=1024:2048", *command]).split() == [b"2048"] * 260


def test_master_port_is_held_for_the_job(run):
    script = """
import errno, socket
place = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
try:
    socket.socket().bind(place)
except OSError as error:
    print(errno.errorcode[error.errno])
socket.create_server(place)
"""
    assert run(1, *python(script)) == (0, "EADDRINUSE\n", "")


@one_host
def test_binding(run):
    mine = sorted(os.sched_getaffinity(0))[:2]
    script = python("print(sorted(os.sched_getaffinity(0)))")

    def shares(cpus, ranks, *flags):
        _, output, _ = run(ranks, *flags, *script, preexec_fn=lambda: os.sched_setaffinity(0, cpus))
        return sorted(map(json.loads, output.splitlines()))

    assert shares(mine, len(mine)) == [[cpu] for cpu in mine]
    assert shares(mine, 1) == [mine]
    assert shares(mine, 3) == [mine] * 3
    assert shares(mine, 2, "--no-bind") == [mine] * 2
    assert shares(mine, 2, "--cpu-bind", "none") == [mine] * 2
    assert shares(mine[:1], 2, "--cpu-bind", f"list:{mine[-1]}:{mine[0]},{mine[-1]}") == sorted([mine, mine[-1:]])
    assert shares(mine[-1:], 1) == [mine[-1:]]


@one_host
def test_threads_are_limited_unless_the_user_chose(run):
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    one_cpu = {"env": env, "preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    assert run(2, "printenv", "OMP_NUM_THREADS", **one_cpu)[1] == "1\n1\n"


def test_input_goes_to_rank_zero(start):
    assert finish(start(3, "--tag", "cat", stdin=PIPE), b"one\ntwo\n") == (0, "[0] one\n[0] two\n", "")


# Output


@pytest.mark.parametrize("tag", [[], ["--tag"]])
def test_lines_stay_whole(run, tag):
    script = """
for stream, length in [(1, 10), (2, 300_000), (1, 2_000_000), (2, 1)]:
    for _ in range(3):
        os.write(stream, str(rank).encode() * length)
        time.sleep(0.002)
    os.write(stream, b"\\n")
os.write(1, b"end")
"""
    _, output, _ = run(4, *tag, *python(script), stderr=subprocess.STDOUT)
    lines = [(rank, str(rank) * length * 3) for rank in range(4) for length in (10, 300_000, 2_000_000, 1)]
    lines += [(rank, "end") for rank in range(4)]
    assert sorted(output.splitlines()) == sorted(f"[{rank}] {line}" if tag else line for rank, line in lines)


def test_one_writers_bytes_pass_unchanged(start, tmp_path):
    data = os.urandom(100_000) + bytes(20 << 20) + b"\r"
    (tmp_path / "data").write_bytes(data)
    assert start(2, *sh('[ "$RANK" = 0 ] || cat data')).communicate(timeout=PATIENCE) == (data, b"")


def test_streams_stay_apart(run):
    assert run(1, "--tag", *sh(r"printf 'out\r\n\n'; echo err >&2")) == (0, "[0] out\r\n[0] \n", "[0] err\n")


def test_a_progress_bar_shows_before_its_line_ends(start):
    job = start(1, "--tag", *sh(r"printf '\r10%%\r20%%'; read _; echo"), stdin=PIPE)
    assert job.stdout.read(100) == b"\r[0] 10%"
    assert finish(job, b"\n")[1] == "\r[0] 20%\n"


def test_a_slow_reader_loses_nothing(start, tmp_path):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    job = start(3, "seq", "100000", stdout=writer)
    eventually(lambda: not select.select([], [writer], [], 0)[1])
    os.close(writer)
    with open(reader) as output:
        assert sorted(map(int, output)) == sorted([*range(1, 100_001)] * 3)
    assert finish(job)[0] == 0


def test_a_reader_who_leaves_ends_the_job(start):
    job = start(2, "yes")
    assert job.stdout.readline() == b"y\n"
    job.stdout.close()
    assert job.wait(PATIENCE) == 128 + signal.SIGPIPE


def test_a_stuck_reader_does_not_hold_up_signals(start):
    reader, writer = os.pipe()
    job = start(2, "yes", stdout=writer, stderr=writer)
    eventually(lambda: not select.select([], [writer], [], 0)[1])
    job.terminate()
    assert job.wait(PATIENCE) == 128 + signal.SIGTERM
    os.close(reader)
    os.close(writer)


def test_lost_output_is_a_failure(run):
    with open("/dev/full", "w") as full:
        status, _, errors = run(1, "printf", "result", stdout=full)
    assert status == 1
    assert "No space left" in errors


def test_closed_streams(run):
    assert run(2, *sh("cat; echo out; echo err >&2"), prefix=[*sh('exec "$@" <&- >&- 2>&-'), "sh"]) == (0, "", "")


def test_a_terminal_shows_prompts_and_sends_one_interrupt(start):
    script = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("hello", input("name? "), os.isatty(1))
signal.sigwait([signal.SIGINT])
print("again:", signal.sigtimedwait([signal.SIGINT], 0.3), "bye")
"""
    screen, terminal = pty.openpty()
    job = start(1, *python(script), prefix=["setsid", "--ctty"], stdin=terminal, stdout=terminal, stderr=terminal)
    seen = b""
    for expected, typed in [(b"name? ", b"you\n"), (b"hello you True\r\n", b"\x03"), (b"bye", b"")]:
        while expected not in seen:
            assert select.select([screen], [], [], PATIENCE)[0], seen
            seen += os.read(screen, 1000)
        os.write(screen, typed)
    assert b"again: None" in seen
    assert job.wait(PATIENCE) == 0
    os.close(screen)
    os.close(terminal)


# Failures and signals


@pytest.mark.parametrize(
    ("death", "status", "how"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by SIGKILL (signal 9)")],
)
@one_host
def test_the_first_failure_counts_and_the_others_may_report(run, death, status, how):
    script = f"""
if [ "$RANK" = 1 ]; then echo $$ > new; mv new pid; echo dying >&2; {death}; fi
until [ -e pid ] && ! kill -0 "$(cat pid)" 2> /dev/null; do sleep 0.01; done
echo "rank $RANK saw it"; exit 3
"""
    result, output, errors = run(3, "--grace", str(PATIENCE), *sh(script))
    assert (result, sorted(output.splitlines())) == (status, ["rank 0 saw it", "rank 2 saw it"])
    lines = re.sub(r" \(pid \d+\)", "", errors).splitlines()
    assert lines[:2] == ["dying", f"colligo: rank 1 failed first: it {how}"]
    assert sorted(lines[2:]) == [f"colligo: rank {rank} then exited with status 3" for rank in (0, 2)]


# Each rank prints its supervisor, itself, a child, and a child in a session of its own.
FAMILY = "sleep 1000 & child=$!; setsid sleep 1000 & echo $PPID $$ $child $!; "


def test_ranks_that_stay_are_ended_with_their_children(start):
    script = 'trap "" TERM; ' + FAMILY + '[ "$RANK" = 0 ] && read _ && exit 5; wait'
    job = start(3, "--grace", "0", *sh(script), stdin=PIPE)
    pids = numbers(job, 3)
    status, _, errors = finish(job, b"\n")
    assert status == 5
    assert errors.splitlines()[1:] == [f"colligo: ending ranks 1-2 with {name}" for name in ("SIGTERM", "SIGKILL")]
    assert {state(pid) for pid in pids} == {"Z"}


def test_a_rank_that_finishes_early_harms_nobody(run):
    assert run(2, "--grace", "0", *sh('[ "$RANK" = 0 ] || { sleep 0.2; echo late; }')) == (0, "late\n", "")


def test_success_leaves_nothing_running(run):
    status, output, _ = run(2, *sh(FAMILY))
    assert (status, [state(pid) for pid in output.split()]) == (0, ["Z"] * 8)


@pytest.mark.parametrize("victim", ["front", "group", "supervisor"])
@one_host
def test_no_rank_outlives_a_killed_launcher(start, victim):
    job = start(2, *sh(FAMILY + "wait"), start_new_session=True)
    pids = numbers(job, 2)
    os.kill({"front": job.pid, "group": -job.pid, "supervisor": pids[0]}[victim], signal.SIGKILL)
    if victim == "supervisor":  # Without it, what has left the job's session cannot be traced.
        for pid in pids[3::4]:
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: {state(pid) for pid in pids} == {"Z"})
    assert finish(job)[0] in (-9, 137)


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2"])
def test_signals_arrive_once(start, name):
    script = f"""
awaited = [signal.SIG{name}]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print(rank)
signal.sigwait(awaited)
print(signal.sigtimedwait(awaited, 0.1))
"""
    job = start(2, *python(script), start_new_session=True)
    numbers(job, 2)
    os.killpg(job.pid, signal.Signals[f"SIG{name}"])
    assert finish(job) == (0, "None\nNone\n", "")


def test_a_signal_that_ends_the_ranks_gives_the_status(start):
    job = start(2, *sh("echo 0; exec sleep 1000"))
    numbers(job, 2)
    job.terminate()
    assert finish(job) == (128 + signal.SIGTERM, "", "")


def test_insisting_kills(start):
    job = start(2, "--grace", "1000", *sh('trap "" INT; echo 0; sleep 1000'))
    numbers(job, 2)
    eventually(lambda: job.send_signal(signal.SIGINT) or job.poll() is not None)
    assert job.returncode == 137


def test_ignored_signals_stay_ignored(start):
    job = start(1, *sh("echo 0; read _"), prefix=["nohup"], stdin=PIPE)
    numbers(job, 1)
    job.send_signal(signal.SIGHUP)
    assert finish(job, b"\n") == (0, "", "")


def test_suspend_and_resume(start):
    job = start(2, *sh("echo $$; exec sleep 1000"))
    pids = [job.pid, *numbers(job, 2)]
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: {state(pid) for pid in pids} == {"T"})
    job.send_signal(signal.SIGCONT)
    eventually(lambda: {state(pid) for pid in pids} == {"S"})
