"""The runner's own logic, on a pack whose programs are shell scripts."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from waiting import eventually

DEVICE_TEST = """\
#!/bin/sh
echo "device_test $1" >>"$TRACE"
case ${1#--gtest_filter=} in
  --gtest_list_tests) printf 'Running main()\\nBy/Route.\\n  Fails/shm  # GetParam() = 1\\n  Skips/shm\\n'
                      printf 'Other.\\n  Hangs\\n  Passes\\n' ;;
  *Fails*) echo 'the sum is wrong' && exit 1 ;;
  *Skips*) echo '[  SKIPPED ] 1 test' ;;
  *Hangs*) trap '' INT; sleep 600 & echo $! >"$TRACE.pid"; wait ;;
  *Passes*) echo "passed on $TEST_DEVICE with $LD_LIBRARY_PATH" | tee litter ;;
esac
"""
DEVICE_BENCH = """\
#!/bin/sh
echo "device_bench $1" >>"$TRACE"
echo "$1 ranks: 12.5 us"
"""
TORCH_BENCH = """\
import sys
rows = [(1 << 20, 100, 310), (4 << 20, 400, 1100)]
if "nccl" in sys.argv: rows = [(32, 29.5, 20), (1024, 31, 20), (4 << 20, 1020, 1000), (16 << 20, 208, 200)]
for size, ours, theirs in rows: print(f"{'all_reduce':16}{size:10}{ours:12.1f}   1.00x{theirs:12.1f}   9.99x")
"""
PYTEST_FILE = """\
import pytest
@pytest.mark.parametrize("route", ["shm", "nccl"])
def test_sum(route): assert route == "shm"
def test_skips(): pytest.skip()
"""
FACTS = {"kind": "cuda", "gpus": ["Model 7"] * 2, "versions": {"NCCL": "2.28.9"}, "vendor_folders": ["/torch/nccl"]}


def probe(facts: object) -> str:
    return f"import pathlib, sys; pathlib.Path(sys.argv[1]).write_text({json.dumps(facts)!r})"


class FakePack:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "the pack"
        shutil.copytree(Path(__file__).parent, self.folder / "tests/offline")
        shutil.copy(Path(__file__).with_name("run"), self.folder)
        manifest = {"version": 1, "commit": "abc123", "python": sysconfig.get_python_version(), "torch": "2.11.0"}
        self.write("manifest.json", json.dumps(manifest))
        self.write("tests/offline/probe.py", probe(FACTS))
        self.write("tests/offline/adapter.py", "")
        self.write("build/tests/device_test", DEVICE_TEST)
        self.write("build/tests/device_bench", DEVICE_BENCH)
        self.write("bench/torch_bench.py", TORCH_BENCH)
        self.write("tests/torch/test_cuda.py", PYTEST_FILE)

    def write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def read(self, name: str) -> str:
        return (self.home / name).read_text()

    def start(self, *arguments: str, device: str = "") -> subprocess.Popen[str]:
        variables = {"PYTHON": sys.executable, "TRACE": str(self.home / "trace"), "TEST_DEVICE": device}
        return subprocess.Popen(
            [str(self.folder / "run"), "--out", "out", *arguments],
            cwd=self.home,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments: str, status: int, device: str = "") -> str:
        process = self.start(*arguments, device=device)
        output = process.communicate(timeout=240)[0]
        assert process.returncode == status, output
        return output

    def await_end_of_hung_child(self) -> None:
        command_line = Path("/proc", self.read("trace.pid").strip(), "cmdline")

        def ended() -> bool:
            try:
                return not command_line.read_bytes()  # A zombie has none.
            except OSError:
                return True

        eventually(ended)


@pytest.fixture
def pack(tmp_path: Path) -> FakePack:
    return FakePack(tmp_path)


def test_it_goes_on_after_a_failure_and_reports_everything(pack: FakePack) -> None:
    before = sorted(pack.folder.rglob("*"))
    filters = [f"--filter={pattern}" for pattern in ("bench", "Route", "Passes", "test_cuda")]
    output = pack.run("torch", "core", "arrays", "bench", *filters, "--jobs=1", status=1)
    assert output.splitlines()[-1].startswith("NOT PASSED")
    assert pack.read("trace").startswith("device_bench 1\ndevice_bench 2\ndevice_test")
    report = pack.read("out/report.md")
    for wanted in [
        "Format version: 1",
        "commit abc123",
        "| GPUs | 2 x Model 7 |",
        "| NCCL | 2.28.9 |",
        "| bench | passed |",
        "does not apply: CuPy is not installed",
        "1 passed, 1 skipped, 1 failed; --filter left out 1 of 4 |",
        "| 1 passed, 1 skipped, 1 failed |",
        "- core: `By/Route.Fails/shm` failed",
        "- torch: `tests/torch/test_cuda.py::test_sum[nccl]` failed",
        "the sum is wrong",
        "2 ranks: 12.5 us",
        "| colligo-shm | gloo | cuda | 2 | 1048576 | 100.0 | 310.0 | at least 3x as fast | 3.10x | met |",
        "| 2.75x | missed |",
        "| colligo-nccl | nccl | cuda | 1 | 32 | 29.5 | 20.0 | at most 10 µs slower | +9.5 µs | met |",
        "| +11.0 µs | missed |",
        "| 2 | 4194304 | 1020.0 | 1000.0 | at most 3% slower | +2.0% | met |",
        "| +4.0% | missed |",
        "| 67108864 |  |  |  |  | not measured |",
    ]:
        assert wanted in report
    assert "passed on cuda with " in pack.read("out/log.txt")
    assert "/build/lib:/torch/nccl" in pack.read("out/log.txt")
    assert sorted(os.listdir(pack.home / "out")) == ["log.txt", "report.md"]
    assert sorted(pack.folder.rglob("*")) == before


def test_a_hanging_test_is_killed_with_its_children_and_costs_only_itself(pack: FakePack) -> None:
    pack.run("core", "--filter=Other.*", "--jobs=1", "--case-seconds=1", status=1)
    assert "- core: `Other.Hangs` timed out" in pack.read("out/report.md")
    assert "--gtest_filter=Other.Passes" in pack.read("out/log.txt").partition("Other.Hangs: timed out")[2]
    pack.await_end_of_hung_child()


def test_the_limit_of_the_whole_run_holds(pack: FakePack) -> None:
    pack.write("build/tests/device_test", DEVICE_TEST.replace("trap '' INT; ", ""))  # This saves the grace period.
    pack.run("core", "--filter=Other.*", "--jobs=1", "--case-seconds=600", "--seconds=3", status=1)
    report = pack.read("out/report.md")
    # On a busy machine, setup alone uses up the limit.
    assert "timed out" in report or "not run for lack of time" in report


def test_a_signal_ends_the_tests_and_leaves_a_report(pack: FakePack) -> None:
    process = pack.start("core", "--filter=Hangs")
    eventually(lambda: (pack.home / "trace.pid").exists() and pack.read("trace.pid"))
    process.terminate()
    process.communicate(timeout=240)
    assert process.returncode == 1
    assert "| core | unfinished |" in pack.read("out/report.md")
    pack.await_end_of_hung_child()


def test_the_status_is_zero_only_if_something_ran(pack: FakePack) -> None:
    pack.run("core", "--filter", "Passes", status=0)
    assert "left out 4 of 4" in pack.run("core", "--filter", "Misspelt", status=1)


def test_another_torch_costs_only_what_needs_the_adapter(pack: FakePack) -> None:
    pack.write("tests/offline/adapter.py", "raise SystemExit('packed for another torch')")
    output = pack.run("bench", "torch", status=1)
    assert "packed for another torch" in output
    assert "2 passed; torch_bench.py not run: the torch adapter was not installed" in output


def test_it_says_what_the_machine_or_the_pack_lacks(pack: FakePack) -> None:
    output = pack.run(device="xpu", status=1)
    assert "not packed: the xpu plugin" in output
    assert "does not apply: it needs an NVIDIA GPU" in output
    pack.write("tests/offline/probe.py", probe({}))
    assert "found no GPU" in pack.run(status=1)
    pack.write("manifest.json", json.dumps({"python": "3.1"}))
    assert "packed for Python 3.1," in pack.run(status=1)


def test_bad_arguments_are_refused(pack: FakePack) -> None:
    assert "there is no part named 'cores'" in pack.run("cores", status=2)
    assert "'0' is not a positive" in pack.run("--jobs=0", status=2)
    assert "TEST_DEVICE must be" in pack.run(device="tpu", status=2)
    assert "--out must be outside" in pack.run("--out", "the pack/out", status=2)
    assert not (pack.home / "out").exists()
