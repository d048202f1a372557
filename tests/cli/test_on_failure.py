"""`colligo run --on-failure continue` and `restart`."""

import json
import os
import re
import signal
import socket
import subprocess
from subprocess import PIPE

import pytest
from launching import PATIENCE, finish, numbers, one_host, python, sh, state
from waiting import eventually

CONTINUE = ["--on-failure", "continue", "--grace", "0"]
RESTART = ["--on-failure", "restart", "--grace", "0"]
WHO = 'me=$RANK.$TORCHELASTIC_RESTART_COUNT; hold() { until [ -e "$1" ]; do sleep 0.01; done; }; '


def said(job):
    """The launcher's next line, without the pid and the host."""
    return plain(job.stderr.readline().decode()).strip()


def plain(text):
    return re.sub(r" \((host \S+ )?pid \d+\)|colligo: ", "", text)


@pytest.mark.parametrize(
    ("death", "how"), [("exit 7", "exited with status 7"), ("kill -9 $$", "was killed by SIGKILL (signal 9)")]
)
def test_the_others_go_on(start, tmp_path, death, how):
    job = start(
        4, *CONTINUE, *sh(WHO + f"case $RANK in 0) {death};; 3) hold second; {death};; esac; hold go; echo $me")
    )
    for rank, cue in [(0, "second"), (3, "go")]:
        assert said(job) == f"lost rank {rank}: it {how}"
        (tmp_path / cue).touch()
    status, output, errors = finish(job)
    assert (status, sorted(output.split()), errors) == (0, ["1.0", "2.0"], "")


def test_if_all_fail_the_first_gives_the_status(start, tmp_path):
    job = start(3, *CONTINUE, *sh(WHO + '[ "$RANK" = 2 ] && exit 7; hold go; exit 3'))
    assert said(job) == "lost rank 2: it exited with status 7"
    (tmp_path / "go").touch()
    status, _, errors = finish(job)
    assert (status, errors.count("exited with status 3")) == (7, 2)


@one_host
@pytest.mark.parametrize("policy", [CONTINUE, RESTART])
def test_a_failure_that_the_others_knew_nothing_of_fails_the_job(start, tmp_path, policy):
    script = "case $RANK in 0) echo $$;; 1) hold go; exit 5;; 2) hold die; kill -9 $$;; esac"
    job = start(3, *policy, *sh(WHO + script))
    [pid] = numbers(job, 1)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    (tmp_path / "die").touch()
    assert said(job) == "lost rank 2: it was killed by SIGKILL (signal 9)"  # So it has taken note of rank 0 too.
    (tmp_path / "go").touch()
    status, _, errors = finish(job)
    assert (status, plain(errors)) == (5, "lost rank 1: it exited with status 5\n")


def test_a_loss_that_the_others_saw_does_not_fail_the_job_if_it_ends_last(start, init_again, tmp_path):
    script = """
[ "$RANK" = 1 ] || { echo $$ >> others; exec 2> /dev/null; "$@"; exit 0; }
"$@" 2> /dev/null
for pid in $(cat others); do while kill -0 "$pid" 2> /dev/null; do sleep 0.01; done; done
exit 7
"""
    status, _, errors = finish(start(3, *CONTINUE, *sh(script), "sh", init_again.with_name("desert"), "leave"))
    assert (status, plain(errors)) == (0, "lost rank 1: it exited with status 7\n")


def test_a_replacement_is_like_the_original(start, tmp_path):
    script = """
import json
print(json.dumps([dict(os.environ), sorted(os.sched_getaffinity(0)), os.getcwd()]))
if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] != "2":
    sys.exit(4)
while not os.path.exists("go"):
    time.sleep(0.01)
"""
    job = start(2, "--on-failure=restart", f"--grace={PATIENCE}", "--tag", *python(script))
    lines = [job.stdout.readline().decode() for _ in range(4)]
    (tmp_path / "go").touch()
    lives = [json.loads(line[4:]) for line in lines if line.startswith("[1] ")]
    assert [seen.pop("TORCHELASTIC_RESTART_COUNT") for seen, *_ in lives] == ["0", "1", "2"]
    assert lives == [lives[0]] * 3 and lives[0][0]["TORCHELASTIC_MAX_RESTARTS"] == "3"
    status, _, errors = finish(job)
    expected = [f"lost rank 1: it exited with status 4; starting replacement {count} of at most 3" for count in (1, 2)]
    assert (status, plain(errors).splitlines()) == (0, expected)


def test_restarts_are_bounded_and_then_end_for_all(start, tmp_path):
    job = start(2, *RESTART, "--max-restarts=2", *sh(WHO + 'echo $me; [ "$RANK" = 1 ] && exit 4; hold go; exit 5'))
    assert [said(job) for _ in range(3)][-1].endswith("no more replacements will be started")
    (tmp_path / "go").touch()
    status, output, _ = finish(job)
    assert (status, sorted(output.split())) == (4, ["0.0", "1.0", "1.1", "1.2"])


def test_what_a_lost_rank_left_running_ends_before_its_replacement_works(start, tmp_path):
    job = start(1, *RESTART, *sh(WHO + "[ $me = 0.1 ] && hold go && exit; sleep 1000 & echo $!; exit 1"))
    [pid] = numbers(job, 1)
    eventually(lambda: state(pid) == "Z")
    (tmp_path / "go").touch()
    assert finish(job)[0] == 0


def test_a_replacement_that_cannot_start_is_a_loss(start, tmp_path):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\n{WHO} echo 0; [ $RANK = 0 ] && hold go && exit; hold fail; exit 1")
    program.chmod(0o755)
    job = start(2, *RESTART, "--max-restarts=1", program)
    numbers(job, 2)
    program.unlink()
    (tmp_path / "fail").touch()
    lines = "\n".join(said(job) for _ in range(3))
    assert "No such file" in lines and "exited with status 127; no more replacements" in lines
    (tmp_path / "go").touch()
    assert finish(job)[0] == 0


def test_after_a_failure_of_all_the_job_starts_afresh(start, init_again):
    script = '[ "$TORCHELASTIC_RESTART_COUNT" = 0 ] && exit 1; "$@"; [ "$RANK" = 0 ] || sleep 1.6; echo saved'
    status, output, errors = finish(start(2, *RESTART, *sh(script), "sh", init_again))
    assert (status, sorted(output.splitlines())) == (0, ["0/2 1 3 5", "1/2 1 3 5", "saved", "saved"])
    assert "killing" not in errors  # Not even the one that worked on alone.


def test_a_replacement_does_not_wait_for_a_job_that_is_over(start, init_again, tmp_path):
    script = WHO + 'case $me in 0.0) hold go;; 1.0) exit 1;; 1.1) exec "$@";; esac'
    job = start(2, *RESTART, *sh(script), "sh", init_again)
    assert "starting replacement 1" in said(job)
    (tmp_path / "go").touch()
    status, _, errors = finish(job)
    assert status == 0
    assert "killing rank 1: it waits for a job that can no longer be whole" in errors
    assert "starting replacement" not in errors


def test_ranks_do_not_wait_in_init_for_one_that_is_lost(run, init_again):
    status, _, errors = run(3, *CONTINUE, *sh('[ "$RANK" = 1 ] && exit 7; exec "$@"'), "sh", init_again)
    # A rank that is slow to learn of the exit is killed instead.
    assert status == 7
    assert re.search("rank 1 exited with status 7 without joining|can no longer be whole", errors)


def test_a_replacement_joins_the_survivors(run, init_again):
    status, output, errors = run(3, *RESTART, init_again.with_name("regrow"))
    assert (status, sorted(output.splitlines())) == (0, ["0 6", "1 6", "2 6"]), errors
    assert plain(errors).count("lost rank") == 1


@pytest.mark.parametrize("freeze", ["kill -STOP $$", "sh -c 'kill -STOP $$'; true"], ids=["itself", "wrapped"])
def test_a_frozen_rank_does_not_keep_the_launcher(run, freeze):
    status, _, errors = run(3, *CONTINUE, *sh(f'[ "$RANK" = 1 ] || exit 0; {freeze}'))
    assert status == 0
    assert "killing rank 1: it is stopped" in errors


def test_a_rank_at_work_is_not_frozen_for_a_helper_that_is(run):
    script = '[ "$RANK" = 1 ] || exit 0; sleep 1000 & kill -STOP $!; sleep 3; kill -KILL $!; echo saved'
    assert run(2, *CONTINUE, *sh(script))[:2] == (0, "saved\n")


@one_host
def test_replacements_that_need_not_join_are_left_to_finish(run):
    script = """if [ "$TORCHELASTIC_RESTART_COUNT" = 0 ]; then exit 1; fi
    touch "$RANK"; until [ -e 0 ] && [ -e 1 ]; do sleep 0.01; done
    [ "$RANK" = 1 ] || exit 0; sleep 3; echo saved"""
    assert run(2, *RESTART, *sh(script))[:2] == (0, "saved\n")


@one_host
def test_a_suspended_job_is_not_frozen(start, tmp_path):
    job = start(2, *CONTINUE, *sh(WHO + '[ "$RANK" = 1 ] || exit 1; echo $$; exec sleep 1000'))
    [pid] = numbers(job, 1)
    said(job)
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: state(pid) == state(job.pid) == "T")
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(1.6)
    assert state(pid) == "T"


def test_nothing_is_restarted_once_the_job_is_told_to_stop(start):
    job = start(2, *RESTART, *sh("echo 0; exec sleep 1000"))
    numbers(job, 2)
    job.terminate()
    assert finish(job) == (128 + signal.SIGTERM, "", "")


def test_a_program_that_cannot_run_is_not_restarted(run):
    status, _, errors = run(2, *RESTART, "no-such-program")
    assert status == 127
    assert "replacement" not in errors


@pytest.mark.parametrize("start", [["--hosts", "127.0.0.1,127.0.0.2"]], ids=["agents"], indirect=True)
def test_a_lost_host_is_not_replaced(start, tmp_path):
    job = start(4, *RESTART, *sh(WHO + "[ $RANK = 3 ] && echo $PPID; [ $RANK = 1 ] && hold fail && exit 1; hold go"))
    os.kill(numbers(job, 1)[0], signal.SIGKILL)
    while "lost the launcher on host 127.0.0.2, with ranks 2-3" not in (line := said(job)):
        assert line
    (tmp_path / "fail").touch()
    while "lost rank 1" not in (line := said(job)):
        assert line
    assert "replacement" not in line
    (tmp_path / "go").touch()
    assert finish(job)[0] == 0


def test_the_first_copy_decides_for_all(colligo_command, init_again):
    program = [*sh(WHO + '[ $me = 1.0 ] && exit 1; exec "$@"'), "sh", init_again]
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        master = f"--master=127.0.0.1:{reserved.getsockname()[1]}"
        command = [colligo_command, "run", "--nnodes=2", "--nproc-per-node=1", master]
        copies = [
            subprocess.Popen([*command, f"--node-rank={node}", *options, *program], stdout=PIPE, stderr=PIPE)
            for node, options in enumerate([RESTART, []])
        ]
        for node, (status, output, errors) in enumerate([finish(copy) for copy in copies]):
            assert (status, output) == (0, f"{node}/2 1 3 5\n")
            assert "starting replacement 1" in errors
