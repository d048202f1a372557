"""`colligo doctor`, and the warning for a misspelt setting."""

import os
import re
import resource
import sys

import pytest
from observed import ACTOR, BUILD, COMMAND, act, colligo, run

TOPICS = ["version", "launcher", "host", "vectors", "settings", "addresses", "transports", "devices", "torch"]


def wrong(result):
    """Each topic that is wrong, with its text and its remedy."""
    assert result.returncode == (1 if "WRONG" in result.stdout else 0), result
    return re.findall(r"WRONG (\w+) +(.*?)\n[^\n]*to mend it: ([^\n]+)", result.stdout, re.S)


def test_a_sound_host_gets_a_whole_report_that_keeps_the_secret_and_leaves_nothing(tmp_path):
    result = colligo("doctor", COLLIGO_TOKEN="hush", COLLIGO_TRACE=tmp_path / "new", COLLIGO_INTERFACE="lo")
    assert (wrong(result), result.stderr) == ([], "")
    assert list(dict.fromkeys(re.findall(r"^      (\w+)", result.stdout, re.M))) == [*TOPICS, "collective"]
    assert re.search(r"addresses +127\.0\.0\.1", result.stdout)
    assert result.stdout.endswith("is right on 2 ranks of this host\nNothing is wrong.\n")
    assert "hush" not in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("COLLIGO_TIMEOUT", "soon", "positive number of seconds"),
        ("COLLIGO_HOST_TIMEOUT", "-1", "positive number of seconds"),
        ("COLLIGO_TRANSPORT", "pigeon", "available: auto"),
        ("COLLIGO_TRANSPORT", "shm", "auto, tcp, ucx or mpi"),
        ("COLLIGO_INTERFACE", "nope0", "names no interface"),
        ("COLLIGO_TRACE", "/proc/none/such", '"/proc"'),
        ("COLLIGO_TOKN", "x", "nearest is COLLIGO_TOKEN"),
        ("RANK", "first", "whole number"),
    ],
)
def test_a_bad_variable_is_named(name, value, cause):
    _, text, _ = wrong(colligo("doctor", **{name: value}))[0]
    assert name in text and cause in text


def test_under_a_launcher_it_tries_that_job_and_reports_once():
    result = colligo("run", "-n", 3, COMMAND, "doctor")
    assert wrong(result) == []
    assert result.stdout.count("colligo run: rank 0, size 3") == result.stdout.count("launcher") == 1
    assert "right on 3 ranks" in result.stdout


def test_another_rank_reports_only_what_is_wrong_with_it():
    script = 'if [ "$RANK" = 1 ]; then export COLLIGO_TRASE=x; fi; exec "$0" doctor'
    result = colligo("run", "-n", 2, "--grace", 120, "sh", "-c", script, COMMAND)
    assert [topic for topic, _, _ in wrong(result)] == ["settings"]
    assert "[1] WRONG settings" in result.stdout and result.stdout.count("launcher") == 1


def test_variables_left_from_a_job_are_found_out():
    [(topic, text, remedy)] = wrong(colligo("doctor", RANK=0, WORLD_SIZE=4))
    assert topic == "collective" and "does not know where its job meets" in text and "unset" in remedy


def test_ranks_that_cannot_start_are_found_out(tmp_path):
    result = colligo("doctor", cwd=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    [(topic, text, _)] = wrong(result)
    assert topic == "collective" and "`colligo run -n 2`" in text


def from_python(**variables):
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*variables.pop("ahead", []), BUILD / "python"]))
    return run(sys.executable, "-m", "colligo", "doctor", **variables)


def test_the_package_reports_a_torch_that_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('--no libtorch')")
    assert wrong(from_python(ahead=[tmp_path]))[0][:2] == ("torch", "cannot be imported: --no libtorch")


def test_the_package_reports_an_adapter_that_cannot_be_compiled(tmp_path):
    [(topic, text, remedy)] = wrong(from_python(XDG_CACHE_HOME=tmp_path, CXX="no-such-compiler"))
    assert topic == "torch" and "no compiler no-such-compiler" in text and "g++" in remedy
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("COLLIGO_TIMEOUTS", "COLLIGO_TIMEOUT"),
        ("COLLIGO_TIMEOUT_SECONDS", "COLLIGO_TIMEOUT"),
        ("COLLIGO_HOSTTIMEOUT", "COLLIGO_HOST_TIMEOUT"),
        ("COLLIGO_TRACE_DIR", "COLLIGO_TRACE"),
        ("COLLIGO_TRNASPORT", "COLLIGO_TRANSPORT"),
        ("COLLIGO_IFACE", "COLLIGO_INTERFACE"),
        ("colligo_token", "COLLIGO_TOKEN"),
    ],
)
def test_a_misspelling_gets_one_warning_from_a_job_of_several_ranks_and_inits(typed, meant):
    result = act(*["init sum:1"] * 3, **{typed: "hush"})
    assert result.returncode == 0
    assert result.stderr == f'colligo: "{typed}" is not a setting, and is ignored; the nearest is {meant}\n'


def test_a_misspelling_is_told_when_init_fails():
    result = run(ACTOR, "", RANK=0, WORLD_SIZE=2, COLLIGO_STOER="x")
    assert result.returncode == 1 and "nearest is COLLIGO_STORE" in result.stderr


def test_no_variable_that_the_project_reads_or_a_package_manager_sets_is_a_misspelling(root):
    sources = [root / "src/util/settings.hpp", *root.glob("bindings/**/*.py"), *root.glob("cli/**/*.cpp")]
    names = {name for source in sources for name in re.findall(r'"(COLLIGO_\w+)"', source.read_text())}
    assert "COLLIGO_REPLACE" in names
    variables = dict.fromkeys([*names, "colligo_ROOT", "COLLIGO_HOME"], "/proc")
    report = colligo("doctor", **variables, COLLIGO_EMPTY="", COLLIGO_OTHER="1").stdout
    assert re.findall(r'"(\w+)" is not a setting', report) == ["COLLIGO_OTHER"]
