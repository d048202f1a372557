"""`colligo bench`, as a user runs it. Nothing here depends on how fast it is."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

MOVES = ["broadcast", "gather", "all_gather", "scatter", "all_to_all"]
SIZED = ["broadcast", "reduce", "all_reduce", "gather", "all_gather", "scatter", "reduce_scatter", "all_to_all"]
PAIRED = ["ping_pong", "exchange", "stream"]
UNPAIRED = ["halo", "all_reduce_async"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]

Bench = Callable[..., subprocess.CompletedProcess[str]]


@pytest.fixture
def bench(colligo_command):
    def run(*flags, launcher=()):
        command = [*launcher, colligo_command, "bench", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run


def cells(done):
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report.keys() == {"version", "results"}
    assert report["version"] == 1
    assert all(row.keys() == {"op", "bytes", "us"} and row["us"] > 0 for row in report["results"])
    return [(row["op"], row["bytes"]) for row in report["results"]]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_collective_runs_at_the_sizes_asked_for(bench, ranks):
    done = bench("-n", str(ranks), "--op", "all", "--sizes", "4,1000,1M", "--json")
    assert cells(done) == [("barrier", 0)] + [(op, size) for op in SIZED for size in (4, 1000, 1 << 20)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_messages_run_at_the_sizes_asked_for(bench: Bench, ranks: int) -> None:
    ops = UNPAIRED if ranks % 2 else PAIRED + UNPAIRED
    done = bench("-n", str(ranks), "--op", ",".join(ops), "--sizes", "4,1000,256K", "--json")
    assert cells(done) == [(op, size) for op in ops for size in (4, 1000, 256 << 10)]


def test_messages_and_collectives_share_a_table_and_shared_buffers(bench: Bench) -> None:
    ops = ["stream", "all_reduce", "all_reduce_async", "halo"]
    done = bench("-n", "2", "--op", ",".join(ops), "--sizes", "256K", "--shared")
    assert done.returncode == 0, done.stderr
    _, header, *rows = done.stdout.splitlines()
    assert [row.split()[0] for row in rows] == ops
    assert {len(row) for row in rows} == {len(header)}


@pytest.mark.parametrize("op", PAIRED)
def test_pairs_need_an_even_number_of_ranks(bench: Bench, colligo_command: Path, op: str) -> None:
    for done, ranks in (
        (bench("--op", op), 1),
        (bench("--op", op, "-n", "3"), 3),
        (bench("--op", op, launcher=[colligo_command, "run", "-n", "3"]), 3),
    ):
        assert (done.returncode, done.stdout) == (2, "")
        assert f"{op} runs in pairs, so it needs an even number of ranks, not {ranks}" in done.stderr


def test_the_json_has_the_fields_and_types_of_a_stored_version_1(bench: Bench, root: Path) -> None:
    stored = json.loads((root / "tests" / "bench" / "colligo_bench_v1.json").read_text())
    report = json.loads(bench("-n", "2", "--op", "all_reduce,ping_pong", "--sizes", "32", "--json").stdout)
    assert report | {"results": []} == stored | {"results": []}
    rows = stored["results"] + report["results"]
    assert len({tuple((key, type(value)) for key, value in row.items()) for row in rows}) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_reduced(bench, dtype):
    done = bench("-n", "3", "--op", "reduce_scatter", "--sizes", "80K", "--dtype", dtype, "--json")
    assert cells(done) == [("reduce_scatter", 80 << 10)]


def test_every_collective_runs_on_shared_buffers(bench):
    done = bench("-n", "2", "--op", ",".join(SIZED), "--sizes", "1000,1M", "--shared")
    assert done.returncode == 0, done.stderr
    title, _, *rows = done.stdout.splitlines()
    assert title == "float32 in shared buffers, 2 ranks, results verified"
    assert [row.split()[0] for row in rows] == [op for op in SIZED for _ in range(2)]


def test_raw_bytes_move(bench):
    done = bench("-n", "2", "--op", ",".join(MOVES), "--sizes", "0,33", "--dtype", "bytes", "--json")
    assert cells(done) == [(op, size) for op in MOVES for size in (0, 33)]


def test_the_four_buffers_of_a_halo_must_fit(bench: Bench) -> None:
    third_of_memory = os.sysconf("SC_PHYS_PAGES") // 3 * os.sysconf("SC_PAGESIZE")
    done = bench("-n", "1", "--op", "halo", "--sizes", str(third_of_memory))
    assert done.returncode == 2
    assert "that halo needs for each rank do not fit" in done.stderr


def test_sizes_are_read_as_people_type_them(bench):
    done = bench("-n", "2", "--sizes", "32B, 1k,2KB,3KiB", "--sizes", "1m", "--json")
    assert [size for _, size in cells(done)] == [32, 1 << 10, 2 << 10, 3 << 10, 1 << 20]


def test_it_joins_the_job_of_a_launcher(bench, colligo_command):
    done = bench("--sizes", "32", launcher=[colligo_command, "run", "-n", "3"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("float32, 3 ranks")
    assert done.stdout.count("all_reduce") == 1


def test_the_table_has_latency_and_bandwidth(bench):
    done = bench("-n", "2", "--op", "barrier,all_gather", "--sizes", "4M")
    assert done.returncode == 0, done.stderr
    _, header, barrier, all_gather = done.stdout.splitlines()
    assert "latency (us)" in header and "bandwidth (GB/s)" in header
    assert barrier.split()[:3] == ["barrier", "0", "B"]
    op, size, unit, latency, bandwidth = all_gather.split()
    assert (op, size, unit) == ("all_gather", "4", "MiB")
    assert float(bandwidth) == pytest.approx((4 << 20) / float(latency) / 1000, abs=0.02)


def test_rows_appear_while_it_runs(colligo_command):
    command = [colligo_command, "bench", "-n", "2", "--sizes", ",".join(["32"] + ["64M"] * 1000)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        try:
            lines = [job.stdout.readline() for _ in range(3)]
        finally:
            job.terminate()
        later = job.stdout.readlines()
    assert lines[2].split()[:3] == ["all_reduce", "32", "B"]
    assert len(later) < 50, "the first row came only with a buffer full of others"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--op", "allreduce"], ["--op", '"allreduce"', "all_reduce"]),
        (["--op", "pingpong"], ["--op", '"pingpong"', "ping_pong"]),
        (["--op", "stream", "--dtype", "int8"], ["--dtype", "stream takes only float32"]),
        (["--op", "halo", "--sizes", "32,0"], ["--sizes", "halo needs at least one element"]),
        (["--op", ""], ["--op"]),
        (["--dtype", "float"], ["--dtype", '"float"', "float32"]),
        (["--dtype", "bytes"], ["bytes has no sum", "all_reduce"]),
        (["--sizes", "1X"], ["--sizes", '"1X"']),
        (["--sizes", "1.5M"], ["--sizes", '"1.5M"']),
        (["--sizes", "K"], ["--sizes", '"K"']),
        (["--sizes=-4"], ["--sizes", '"-4"']),
        (["--sizes", ""], ["--sizes"]),
        (["--sizes", "32,30"], ["30 is not a whole number of float32"]),
        (["--sizes", "17179869184G"], ["do not fit"]),
        (["--sizes", "9" * 30], ["do not fit"]),
    ],
)
def test_bad_flags_are_refused_once_before_any_rank_starts(bench, flags, words):
    done = bench("-n", "2", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1
    assert all(word in done.stderr for word in words), done.stderr
