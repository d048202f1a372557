"""`COLLIGO_TRACE` and `colligo trace`: real jobs for what is written, and made-up files where times must be exact."""

import json
import random
import re
import resource
import shutil
from collections import defaultdict

import pytest
from observed import act, colligo, held
from waiting import eventually

MS = 1_000_000


def merge(folder):
    """The summary, and each process's slices."""
    result = colligo("trace", folder)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout, slices(folder)


def events(folder):
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


def slices(folder):
    """By the name of the process, less its host and pid. Checks that slices nest, as Perfetto demands."""
    names = {(e["pid"], e.get("tid", 0)): e["args"]["name"] for e in events(folder) if e["name"].endswith("_name")}
    found, open_until = defaultdict(list), defaultdict(list)
    for event in events(folder):
        if event["ph"] == "X":
            begin, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
            stack = open_until[event["tid"]] = [end for end in open_until[event["tid"]] if end > begin]
            assert length >= 0 and all(begin + length <= end for end in stack)
            stack.append(begin + length)
            process = names[event["pid"], 0].partition(" (")[0]
            found[process].append({**event, "track": names[event["pid"], event["tid"]]})
    return found


def calls(rows):
    return [(row["track"], row["name"]) for row in rows if "args" in row]


def blamed(summary):
    return dict(re.findall(r"^    rank (\d+) +(\S+ \S+) +\d+%", summary, re.M))


def write(folder, rank, size, spans, groups=None, clock=lambda time: time, host=0):
    """A timeline of `spans`, which are (verb, begin, end, the fields after the id)."""
    lines = []
    for number, (verb, begin, end, rest) in enumerate(spans, 1):
        lines.append((begin, f"{verb} {clock(begin)} {number} {rest}"))
        if end is not None:
            lines.append((end, f"done {clock(end)} {number} {rest.split()[1] if verb == 'recv' else -1}"))
    head = ["colligo-trace 1", f"process 0 job {rank} {size} {100 + rank} {host} 1700000000000000000 node{host}"]
    head += [f"group {key} {members} g{key}" for key, members in (groups or {1: f"0-{size - 1}"}).items()]
    (folder / f"{rank}.trace").write_text("".join(f"{line}\n" for line in head + [text for _, text in sorted(lines)]))


def test_every_call_of_every_rank_is_on_its_track(tmp_path):
    name = 'a "b"\\n\n\x1b[2J é'
    folder = tmp_path / "made" / "for it"
    scripts = ["sum:5:2 recv:2:9 sub:2:0 sum:7", "sum:5:2", "sum:5:2 send:0:9 sub:2:0 sum:7"]
    assert act(*scripts, COLLIGO_TRACE=folder, NAME=name).returncode == 0
    summary, ranks = merge(folder)
    start = [(name, "forming"), *[(name, "all_reduce int32[5] sum")] * 2]
    pair = [("2,0", "forming"), ("2,0", "all_reduce int32[7] sum")]
    assert calls(ranks["rank 0"]) == [*start, (f"{name} messages", "recv int32[3] from 2, tag 9"), *pair]
    assert calls(ranks["rank 1"]) == start
    assert calls(ranks["rank 2"]) == [*start, (f"{name} messages", "send int32[3] to 0, tag 9"), *pair]
    arrow = {event["ph"]: event for event in events(folder) if event.get("cat") == "message"}
    assert (arrow["s"]["pid"], arrow["f"]["pid"]) == (ranks["rank 2"][0]["pid"], ranks["rank 0"][0]["pid"])
    assert arrow["s"]["id"] == arrow["f"]["id"] and arrow["s"]["ts"] <= arrow["f"]["ts"]
    assert "3 ranks on 1 host" in summary and "finished" not in summary and "pending" not in summary


def test_inits_and_jobs_share_a_folder(tmp_path):
    assert act("barrier init sum:1", "barrier init sum:1", COLLIGO_TRACE=tmp_path).returncode == 0
    assert act("sum:2", COLLIGO_TRACE=tmp_path, NAME="\udcff").returncode == 0
    summary, ranks = merge(tmp_path)
    first, second, third = re.findall(r"^job (\w+):", summary, re.M)
    assert {process: calls(rows)[-1] for process, rows in ranks.items()} == {
        **{f"job {first}, rank {rank}": ("world", "barrier") for rank in (0, 1)},
        **{f"job {second}, rank {rank}": ("world", "all_reduce int32[1] sum") for rank in (0, 1)},
        f"job {third}, rank 0": ("\ufffd", "all_reduce int32[2] sum"),
    }


def test_a_hang_shows_while_it_lasts_and_is_charged_afterwards(tmp_path):
    waiter = "barrier post:1:4 post:1:5 sum:8"
    with held(tmp_path, waiter, "barrier gate sum:8", waiter, COLLIGO_TRACE=tmp_path):
        hang = 'group "world", call 2\n      ranks 0, 2: still in all_reduce int32[8] sum\n'
        hang += "      rank 1: had not entered the call\n"
        summary = eventually(lambda: colligo("trace", tmp_path).stdout, lambda text: hang in text)
        assert 'group "world", rank 2: recv int32[3] from 1, tag 5\n' in summary
        assert calls(slices(tmp_path)["rank 0"])[-1] == ("world", "all_reduce int32[8] sum (unfinished)")
    summary, ranks = merge(tmp_path)
    assert "1" in blamed(summary) and "still in" not in summary
    assert ranks["rank 0"][-1]["name"] == "waits for rank 1"


def test_a_killed_rank_leaves_all_its_calls(tmp_path):
    assert act("sum:1:3 barrier", "sum:1:3 kill", COLLIGO_TRACE=tmp_path).returncode != 0
    summary, ranks = merge(tmp_path)
    assert calls(ranks["rank 1"])[1:] == [("world", "all_reduce int32[1] sum")] * 3
    assert "call 4\n      rank 0: failed in barrier\n      rank 1: had not entered the call\n" in summary


def test_a_long_timeline_keeps_its_end_in_two_files(tmp_path):
    limit = 8 << 20  # Shared memory counts as a file too.
    script = "send:0 recv:0 sum:1:200000 barrier"
    result = act(
        script, COLLIGO_TRACE=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert [file.stat().st_size <= limit for file in tmp_path.iterdir()] == [True, True]
    result = colligo("trace", tmp_path)
    assert "the earliest calls are no longer on file" in result.stdout and "finished" not in result.stdout
    numbers = list(map(int, re.findall(r'"call":(\d+)', (tmp_path / "trace.json").read_text())))
    assert numbers[0] > 1 and numbers == list(range(numbers[0], 200_002))
    assert "cut short" not in result.stdout
    max(tmp_path.glob("*.trace")).unlink()
    assert "rank 0 is cut short" in colligo("trace", tmp_path).stdout


@pytest.mark.parametrize("folder", ["file/below", "/proc"])
def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, folder):
    (tmp_path / "file").touch()
    result = act("sum:3 send:0 recv:0", cwd=tmp_path, COLLIGO_TRACE=folder)
    assert result.returncode == 0
    assert re.fullmatch(rf'colligo: cannot write to COLLIGO_TRACE="{folder}": .+ without a timeline\n', result.stderr)


def test_the_rank_at_the_end_of_a_chain_of_waits_is_charged(tmp_path):
    """0 waits for 1 in one group, while 1 waits for 2 in another, while 2 waits for a message from 3."""
    groups = {1: "0-3", 2: "1,0", 3: "1-2"}
    write(tmp_path, 0, 4, [("call", 0, 100 * MS, "2 1 barrier")], groups)
    write(
        tmp_path, 1, 4, [("call", 0, 80 * MS, "3 1 barrier"), ("call", 100 * MS, 100 * MS + 1, "2 1 barrier")], groups
    )
    write(tmp_path, 2, 4, [("recv", 0, 70 * MS, "1 3 0 1 recv"), ("call", 75 * MS, 80 * MS, "3 1 barrier")], groups)
    write(tmp_path, 3, 4, [("send", 70 * MS, 71 * MS, "1 2 0 1 send")], groups)
    assert list(blamed(merge(tmp_path)[0]).items()) == [("3", "70.0 ms"), ("1", "25.0 ms"), ("2", "5.0 ms")]


def test_a_recv_with_any_tag_is_paired_by_the_tag_that_it_got(tmp_path):
    assert act("send:1:5 send:1:-6", "any:0 any:0", COLLIGO_TRACE=tmp_path).returncode == 0
    rows = [row for row in merge(tmp_path)[1]["rank 1"] if row["name"].startswith("recv")]
    assert [(row["name"], row["args"]["tag"]) for row in rows] == [
        ("recv int32[3] from 0, any tag", t) for t in (5, -6)
    ]


def test_only_a_call_that_blocks_counts_as_waiting(tmp_path):
    early_recv, short_send = ("recv", 0, 50 * MS, "1 1 0 0 recv"), ("send", 1 * MS, 2 * MS, "1 1 1 1 send")
    write(tmp_path, 0, 2, [early_recv, short_send, ("send", 60 * MS, 95 * MS, "1 1 2 1 long send")])
    late = [("send", 49, 50, "1 0 0 1 send"), ("recv", 55, 56, "1 0 1 1 recv"), ("recv", 90, 95, "1 0 2 1 recv")]
    write(tmp_path, 1, 2, [(verb, begin * MS, end * MS, rest) for verb, begin, end, rest in late])
    assert blamed(merge(tmp_path)[0]) == {"1": "30.0 ms"}


def test_clocks_that_differ_and_drift_are_aligned(tmp_path):
    """Hosts 0 and 2 share no collective. Over these 100 s their clocks drift by far more than rank 1 is ever late."""
    dice = random.Random(5)
    clocks = [lambda t: t, lambda t: t + 86_400_000 * MS + t // 10_000, lambda t: t + 777 * MS - t // 20_000]
    spans, truth = defaultdict(list), defaultdict(list)
    for number in range(1, 1001):
        for key, other in ((1, 0), (2, 2)):
            start = number * 100 * MS + key * 40 * MS
            late = start + (MS if number % 2 else 0)
            for rank, begin in ((other, start), (1, late)):
                spans[rank].append(("call", begin, late + dice.randrange(20_000, 40_000), f"{key} {number} barrier"))
                truth[rank].append(begin)
    for rank, clock in enumerate(clocks):
        write(tmp_path, rank, 3, spans[rank], {1: "0-1", 2: "1-2"}, clock, host=rank)
    summary, ranks = merge(tmp_path)
    for rank in range(3):
        seen = [row["ts"] * 1000 + truth[0][0] for row in ranks[f"rank {rank}"] if "args" in row]
        assert max(abs(got - expected) for got, expected in zip(seen, truth[rank], strict=True)) < 80_000
    assert next(iter(blamed(summary).items())) in [("1", "1.0 s"), *(("1", f"{n / 10} ms") for n in range(9700, 10001))]


def test_a_file_reads_as_far_as_it_goes_and_its_rank_is_not_blamed_for_the_rest(tmp_path):
    spans = [("call", n * MS, n * MS + 10, f"1 {n} barrier") for n in (1, 2, 3)]
    write(tmp_path, 0, 3, spans)
    write(tmp_path, 1, 3, spans)
    whole = (tmp_path / "1.trace").read_text()
    for length in range(0, len(whole), 7):
        (tmp_path / "1.trace").write_text(whole[:length])
        result = colligo("trace", tmp_path)
        assert result.returncode == 0 and "come" not in result.stdout
        assert re.search("no timeline of (ranks 1-2|rank 2)\n", result.stdout)
        assert len(slices(tmp_path)["rank 1"]) == len(re.findall("^call .*\n", whole[:length], re.M))


def test_damaged_files_are_named_and_never_crash_it(tmp_path):
    assert act("sum:1 send:1 sub:1:0 barrier", "sum:1 recv:-1 sub:1:0 barrier", COLLIGO_TRACE=tmp_path).returncode == 0
    victim = min(tmp_path.iterdir())
    words = re.split(r"([ \n])", victim.read_text())
    dice = random.Random(1)
    for _ in range(60):
        damaged = list(words)
        for _ in range(2):
            damaged[dice.randrange(len(words))] = dice.choice(["", "-1", "0", "7", "9" * 18, "9" * 30, "0-99999", "\0"])
        victim.write_text("".join(damaged))
        result = colligo("trace", tmp_path)
        assert result.returncode == 0 and (not result.stderr or victim.name in result.stderr), damaged
        assert events(tmp_path)
    victim.write_text("colligo-trace 2\n")
    assert "version 2 of the format" in colligo("trace", tmp_path).stderr
    victim.write_text("x" * 10**6)
    assert "line 1 is damaged" in colligo("trace", tmp_path).stderr


def test_bad_arguments_are_refused(tmp_path):
    def refusal(*arguments):
        result = colligo("trace", *arguments)
        assert result.returncode != 0
        return result.stderr

    assert "holds no timeline" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent")
    write(tmp_path, 0, 1, [("call", 1, 2, "1 1 barrier")])
    assert "named like a timeline" in refusal(tmp_path, "-o", tmp_path / "0.trace")
    assert "No space left" in refusal(tmp_path, "-o", "/dev/full")
    assert colligo("trace", tmp_path, "--output", tmp_path / "other.json").returncode == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0.trace", "other.json"]


@pytest.mark.parametrize("whole_lines", [False, True])
def test_a_file_that_was_cut_anywhere_is_named_and_shifts_no_blame(tmp_path, whole_lines):
    """Rank 2 holds up the last barrier. Without its last line, rank 1 would seem to do so too."""
    traces, copy = tmp_path / "traces", tmp_path / "copy"
    with held(tmp_path, *["barrier barrier"] * 2, "barrier gate barrier", COLLIGO_TRACE=traces):
        eventually(lambda: "ranks 0-1: still in barrier" in colligo("trace", traces).stdout)
        shutil.copytree(traces, copy)
    assert "cut short" not in merge(copy)[0]
    [victim] = copy.glob("*-1-*.trace")
    whole = victim.read_text()
    ends = [match.end() for match in re.finditer("\n", whole)][1:]
    for length in ends if whole_lines else [end - 3 for end in ends[1:]]:
        victim.write_text(whole[:length])
        summary = merge(copy)[0]
        assert "the timeline of rank 1 is cut short" in summary
        assert "\n      rank 2: had not entered the call\n" in summary and "1: still" not in summary


def test_a_file_without_an_end_mark_is_found_to_be_short_by_the_calls_of_others(tmp_path):
    """Rank 1 is late for call 1, and rank 2 for call 3, which is after rank 1's file ends."""
    for rank, first, third in [(0, 0, 20), (2, 0, 90)]:
        spans = [(first, 5, "1 1"), (10, 11, "1 2"), (third, 91, "2 1")]
        spans = [("call", begin * MS, end * MS, f"{call} barrier") for begin, end, call in spans]
        write(tmp_path, rank, 3, spans, {1: "0-2", 2: "0,2"})
    write(tmp_path, 1, 3, [("call", 4 * MS, 5 * MS, "1 1 barrier")], {1: "0-2"})
    summary = merge(tmp_path)[0]
    assert "the timeline of rank 1 is cut short, so waits count only for the first 5.0 ms" in summary
    assert blamed(summary) == {"1": "4.0 ms"}
