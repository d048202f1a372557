"""Runs the packed device tests and benchmarks, and writes DIR/report.md and DIR/log.txt."""

import argparse
import contextlib
import fnmatch
import json
import math
import os
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from machine import Machine, cores
from plans import PARTS, Pack
from processes import Case, Outcome, Result, run_cases
from reporting import Report, Section

SOURCE = Path(__file__).resolve().parents[2]
SETUP_SECONDS = 120  # The first import of torch can be slow.


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parts = "".join(f"  {name:8}{part.description}\n" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog=f"parts, in the order in which they run:\n{parts}\n"
        "TEST_DEVICE=cuda|hip|xpu names the kind of device; otherwise torch is asked.\n"
        "The exit status is 0 if something ran and all of it passed, 2 for bad arguments, and otherwise 1.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the report and the log")
    add("--filter", action="append", metavar="PATTERN", help="only cases whose name has this; * is a wildcard; repeats")
    add("--simulated", action="store_true", help="rehearse on the simulated driver")
    add("--jobs", type=positive, default=max(1, min(4, cores() // 2)), help="tests at a time (default: %(default)s)")
    add("--seconds", type=positive, default=470, help="the limit of the whole run (default: %(default)s)")
    add("--case-seconds", type=positive, help="the limit of each test or benchmark (default: 45 to 90, by part)")
    options = parser.parse_intermixed_args()

    for name in options.parts:
        if name not in PARTS:
            parser.error(f"there is no part named {name!r}; the parts are {', '.join(PARTS)}")
    options.parts = [name for name in PARTS if name in options.parts or not options.parts]
    options.kind = "simulated-cuda" if options.simulated else os.environ.get("TEST_DEVICE", "")
    if not options.simulated and options.kind not in ("", "cuda", "hip", "xpu"):
        parser.error(f"TEST_DEVICE must be cuda, hip or xpu, not {options.kind!r}")
    if options.out.resolve().is_relative_to(SOURCE):
        parser.error(f"--out must be outside {SOURCE}")
    return options


def read_manifest() -> dict[str, str]:
    path = SOURCE / "manifest.json"
    if not path.exists():
        sys.exit(f"run: {path} is missing; start the `run` in the folder that `./dev pack` builds")
    manifest: dict[str, str] = json.loads(path.read_text())
    if manifest["python"] != (here := sysconfig.get_python_version()):
        sys.exit(f"run: this was packed for Python {manifest['python']}, but {sys.executable} is {here}; set PYTHON")
    return manifest


def copy_pack(scratch: Path) -> Path:
    """Copies the pack into `scratch` and points the environment there, so that all the tests write is removed too."""
    folder = scratch / "pack"
    shutil.copytree(SOURCE, folder)
    for path in [folder, *folder.rglob("*")]:  # The original may be read-only.
        path.chmod(path.stat().st_mode | 0o200)
    (scratch / "tmp").mkdir()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every case might compile torch's modules again.
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(folder / "python"), os.environ.get("PYTHONPATH")])),
        CUPY_CACHE_DIR=str(scratch / "cupy"),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        TMPDIR=str(scratch / "tmp"),
        XDG_CACHE_HOME=str(scratch / "cache"),
    )
    return folder


def matches(name: str, patterns: list[str] | None) -> bool:
    """Whether `name` contains any of `patterns`. Brackets are literal, since pytest's names have them."""
    return not patterns or any(fnmatch.fnmatchcase(name, f"*{each.replace('[', '[[]')}*") for each in patterns)


def record(report: Report, section: Section, result: Result) -> None:
    report.add(section, result)
    if result.bad and result.outcome is not Outcome.NOT_RUN:
        print(f"{result.outcome.value}: {result.case.name}", flush=True)
    if section.measures or (result.bad and section.name == "setup"):
        print(result.output, end="", flush=True)


def set_up(report: Report, section: Section, folder: Path, kind: str, deadline: float) -> Pack:
    """Finds the devices and installs the adapter."""
    start, facts = time.monotonic(), folder / "machine.json"
    probe = Case("find the devices", [sys.executable, "tests/offline/probe.py", str(facts)])
    adapter = Case("install the torch adapter", [sys.executable, "tests/offline/adapter.py", "install", str(folder)])
    for result in run_cases([probe, adapter], folder, 2, SETUP_SECONDS, deadline):
        record(report, section, result)
    failed = [result.case for result in section.failures]
    machine = Machine() if probe in failed else Machine(**json.loads(facts.read_text()))
    machine.kind = kind or machine.kind
    report.facts.update(machine.describe())
    section.seconds, section.finished = time.monotonic() - start, True
    return Pack(folder, machine, adapter not in failed)


def run_part(report: Report, section: Section, pack: Pack, options: argparse.Namespace, deadline: float) -> None:
    part = PARTS[section.name]
    plan = part.plan(pack)
    section.notes += plan.notes
    cases = list(plan.cases)
    listings = [suite.listing for suite in plan.suites]
    listed = {each.case.name: each for each in run_cases(listings, pack.folder, options.jobs, SETUP_SECONDS, deadline)}
    for suite in plan.suites:
        result = listed[suite.listing.name]
        if result.bad:
            record(report, section, result)
        else:
            report.add_to_log(section, result)
            cases += suite.parse(result.output)
    chosen = [case for case in cases if matches(case.name, options.filter)]
    if len(chosen) < len(cases):
        section.notes.append(f"--filter left out {len(cases) - len(chosen)} of {len(cases)}")
    jobs = 1 if part.measures else options.jobs
    results = run_cases(chosen, pack.folder, jobs, options.case_seconds or part.case_seconds, deadline)
    with contextlib.closing(results):
        for result in results:
            record(report, section, result)


def run_parts(report: Report, pack: Pack, options: argparse.Namespace, deadline: float) -> None:
    """Gives each part its share of the time that is left, so what one does not use goes to the later ones."""
    for place, section in enumerate(report.parts):
        start = time.monotonic()
        share = PARTS[section.name].weight / sum(PARTS[each.name].weight for each in report.parts[place:])
        seconds = max(0, deadline - start) * share
        print(f"== {section.name}, for at most {math.ceil(seconds)} s", flush=True)
        run_part(report, section, pack, options, start + seconds)
        section.seconds, section.finished = time.monotonic() - start, True


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + options.seconds
    manifest = read_manifest()
    facts = {
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "pack": f"commit {manifest['commit']}, for Python {manifest['python']} and torch {manifest['torch']}",
    }
    setup = Section("setup")
    try:
        report = Report(options.out, facts, setup, [Section(name, PARTS[name].measures) for name in options.parts])
    except OSError as error:
        sys.exit(f"run: cannot write the report: {error}")

    # The cases are in sessions of their own, so a signal reaches only this process, which must end them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="colligo-", ignore_cleanup_errors=True) as scratch,
    ):
        pack = set_up(report, setup, copy_pack(Path(scratch)), options.kind, deadline)
        if pack.machine.kind:
            run_parts(report, pack, options, deadline)
        else:
            setup.notes.append("found no GPU: set TEST_DEVICE to name one, or rehearse with --simulated")
            for section in report.parts:
                section.finished = True
    report.write()
    print(f"\n{report.summary()}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
