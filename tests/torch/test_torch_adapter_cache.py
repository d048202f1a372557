"""Compiling on first use. The compiler is a stand-in that hands out the real adapter, which saves minutes."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import sys
import time

import pytest
import torch
from torch.utils import cpp_extension  # noqa: F401 (slow, so imported before the forks)
from torch_ranks import FORK, PATIENCE, python
from waiting import eventually

from colligo import _paths
from colligo.torch import _build, _cache

COMPILER = """\
#!/bin/sh
case " $* " in *" -c "*) echo run >> "$FOLDER/runs" ;; esac
while [ "$1" != -o ]; do shift; done
head -c 1000 "$ADAPTER" > "$2"
while [ -e "$FOLDER/hold" ]; do sleep 0.05; done
if [ -e "$FOLDER/broken" ]; then echo "error: no such luck" >&2; exit 1; fi
cp "$ADAPTER" "$2"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, adapter):
    compiler = tmp_path / "a compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    settings = {"CXX": f"'{compiler}'", "XDG_CACHE_HOME": tmp_path / "a cache", "FOLDER": tmp_path}
    for name, value in {**settings, "TMPDIR": tmp_path, "ADAPTER": adapter.__file__}.items():
        monkeypatch.setenv(name, str(value))
    yield tmp_path
    (tmp_path / "hold").unlink(missing_ok=True)


def runs(folder):
    return len((folder / "runs").read_text().split()) if (folder / "runs").exists() else 0


def cached_path():
    return _cache.folders()[0] / _build.cache_entry()


def start(count, prepare=lambda: None):
    """Processes that exit with 0 if they got the whole adapter, and with 7 if they were told why not."""
    entry = _build.cache_entry()

    def want():
        prepare()
        try:
            target = _cache.obtain(entry, _build._compile)
        except RuntimeError as error:
            sys.exit(7 if "no such luck" in str(error) else 1)
        assert target.stat().st_size == os.path.getsize(os.environ["ADAPTER"])

    processes = [FORK.Process(target=want, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    return processes


def waiters():
    inode = f":{(cached_path().parent / 'lock').stat().st_ino} "
    with open("/proc/locks") as locks:
        return sum("->" in line and inode in line for line in locks)


def exit_codes(processes):
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.join(deadline - time.monotonic())
    return [process.exitcode for process in processes]


def test_64_ranks_compile_once(folder, capfd):
    (folder / "hold").touch()
    processes = start(64)
    eventually(lambda: runs(folder) == 1 and waiters() == 63)
    (folder / "hold").unlink()
    assert exit_codes(processes) == [0] * 64
    assert runs(folder) == 1
    assert capfd.readouterr().err.count("colligo: compiling the adapter") == 1


def test_another_rank_takes_over_from_one_that_is_killed(folder):
    (folder / "hold").touch()
    (first,) = start(1)
    eventually(lambda: runs(folder) == 1)
    others = start(3)
    os.kill(first.pid, signal.SIGKILL)  # Its compiler lives on.
    eventually(lambda: runs(folder) == 2)
    (folder / "hold").unlink()
    assert exit_codes([first, *others]) == [-signal.SIGKILL, 0, 0, 0]
    assert sorted(file.suffix for file in cached_path().parent.iterdir()) == ["", ".so"]


def test_a_failure_reaches_all_who_waited_and_is_tried_again_later(folder):
    (folder / "hold").touch()
    (folder / "broken").touch()
    processes = start(4)
    eventually(lambda: runs(folder) == 1 and waiters() == 3)
    (folder / "hold").unlink()
    assert exit_codes(processes) == [7] * 4
    assert runs(folder) == 1
    (folder / "broken").unlink()
    assert exit_codes(start(1)) == [0]


def test_the_command_compiles_ahead_of_time(folder):
    output = python("-m", "colligo", "build-torch")
    assert "colligo: compiling the adapter" in output
    assert str(cached_path()) in output
    assert exit_codes(start(1)) == [0]
    assert runs(folder) == 1


def test_hosts_whose_locks_are_local_leave_each_others_work_alone(folder):
    def on_host(name):
        def prepare():
            lock, flock = os.open(folder / f"lock of {name}", os.O_CREAT), fcntl.flock
            fcntl.flock = lambda file, operation: flock(lock, operation)
            socket.gethostname = lambda: name
            os.environ["FOLDER"] = str(folder / name)

        (folder / name).mkdir()
        (folder / name / "hold").touch()
        processes = start(2, prepare)
        eventually(lambda: runs(folder / name) == 1)
        return processes

    try:
        first, second = on_host("a"), on_host("b")
        (folder / "a/hold").unlink()
        assert exit_codes(first) == [0, 0]
        in_use = cached_path().stat().st_ino
    finally:
        for hold in folder.glob("*/hold"):
            hold.unlink()
    assert exit_codes(second) == [0, 0]
    assert cached_path().stat().st_ino == in_use
    assert (runs(folder / "a"), runs(folder / "b")) == (1, 1)
    assert sorted(file.suffix for file in cached_path().parent.iterdir()) == ["", ".so"]


def test_a_file_system_without_hard_links_keeps_the_adapter(folder, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    assert exit_codes(start(1)) == [0]
    assert cached_path().exists()


@pytest.mark.parametrize("home", ["/dev/null/home", None])
def test_without_a_writable_home_ranks_compile_once_into_a_private_temporary_folder(folder, monkeypatch, home):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path.replace("~", home or "~"))
    monkeypatch.chdir(folder)
    assert exit_codes(start(3)) == [0] * 3
    assert runs(folder) == 1
    [adapter] = folder.rglob("*.so")
    assert adapter.parents[1] == folder / f"colligo-{os.geteuid()}"
    assert adapter.parents[1].stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("flaw", ["writable by all", "a link", "another user's"])
def test_a_temporary_folder_that_others_could_write_is_not_used(folder, monkeypatch, flaw):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/nothing")
    if flaw == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    temporary = _cache.folders()[-1]
    if flaw == "a link":
        temporary.symlink_to(folder)
    planted = temporary / _build.cache_entry()
    planted.parent.mkdir(parents=True)
    planted.touch()
    temporary.chmod(0o777 if flaw == "writable by all" else 0o700)
    with pytest.raises(RuntimeError, match="only this user can write"):
        _build.load.__wrapped__()


@pytest.mark.parametrize("case", ["fits", "is for another commit", "does not load"])
def test_a_prebuilt_adapter_spares_the_compiler_only_if_it_fits(folder, adapter, case):
    commit = "0" * 40 if case == "is for another commit" else torch.version.git_version
    prebuilt = folder / "prebuilt" / f"{torch.__version__.split('+')[0]}-{commit[:12]}" / "colligo_torch_adapter.so"
    prebuilt.parent.mkdir(parents=True)
    shutil.copy(os.devnull if case == "does not load" else adapter.__file__, prebuilt)
    script = f"""
import pathlib, colligo._paths, colligo.torch
colligo._paths.PREBUILT_ADAPTER_DIR = pathlib.Path({str(folder / "prebuilt")!r})
colligo.torch.build_main()
"""
    assert str(prebuilt if case == "fits" else cached_path()) in python("-c", script)
    assert runs(folder) == (case != "fits")


@pytest.mark.parametrize(
    ("variables", "advice"), [(["CXX"], "which CXX can name"), (["XDG_CACHE_HOME", "TMPDIR"], "set XDG_CACHE_HOME")]
)
def test_a_missing_compiler_or_an_unusable_cache_is_explained(folder, monkeypatch, variables, advice):
    for variable in variables:
        monkeypatch.setenv(variable, "/dev/null/nothing")
    with pytest.raises(RuntimeError, match=advice):
        _build.load.__wrapped__()


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(RuntimeError, match=r"2\.10 or newer, but this is 2\.9\.1"):
        _build.load.__wrapped__()


def test_whatever_could_change_the_abi_changes_the_key(tmp_path, monkeypatch):
    def edited(folder, file):
        copy = shutil.copytree(folder, tmp_path / folder.name)
        (copy / file).write_text("// changed")
        return copy

    changes = [
        (torch, "__version__", "3.0.0"),
        (torch.version, "git_version", "0" * 40),
        (torch, "__file__", str(tmp_path / "another build" / "__init__.py")),
        (_build.sysconfig, "get_config_var", lambda name: ".cpython-399.so"),
        (_paths, "ADAPTER_SOURCE_DIR", edited(_paths.ADAPTER_SOURCE_DIR, "lane.hpp")),
        (_paths, "INCLUDE_DIR", edited(_paths.INCLUDE_DIR, "colligo/call.hpp")),
    ]
    keys = {_build.cache_entry()}
    for change in changes:
        monkeypatch.setattr(*change)
        keys |= {_build.cache_entry(), _build.cache_entry()}
    assert len(keys) == 1 + len(changes)
