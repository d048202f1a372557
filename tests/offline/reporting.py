"""Writes report.md and log.txt. Both grow with each result, so a run that is killed leaves what it had."""

import collections
import dataclasses
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import speed_targets
from processes import Outcome, Result

FORMAT_VERSION = 1
EXCERPT_LINES = 30


@dataclasses.dataclass
class Section:
    """The results of one part."""

    name: str
    measures: bool = False
    results: list[Result] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0
    finished: bool = False

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.bad]

    @property
    def outcome(self) -> str:
        if not self.finished:
            return "unfinished"
        if self.failures:
            return "failed"
        return "passed" if any(result.outcome is Outcome.PASSED for result in self.results) else "nothing ran"

    @property
    def details(self) -> str:
        counts = collections.Counter(result.outcome for result in self.results)
        tally = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome if counts[outcome])
        return "; ".join(filter(None, [tally, *self.notes]))


class Report:
    def __init__(self, folder: Path, facts: dict[str, str], setup: Section, parts: list[Section]) -> None:
        self.path = folder / "report.md"
        self.log = folder / "log.txt"
        self.facts = facts
        self.parts = parts
        self.sections = [setup, *parts]
        self.start = time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.write()

    @property
    def passed(self) -> bool:
        """Whether nothing failed and something ran."""
        sound = all(section.outcome in ("passed", "nothing ran") for section in self.sections)
        return sound and any(part.outcome == "passed" for part in self.parts)

    def add_to_log(self, section: Section, result: Result) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"==== {section.name}: {result.case.name}: {result.outcome.value}, {result.seconds:.1f} s\n")
            log.write(f"$ {shlex.join(result.case.command)}\n{result.output}\n")

    def add(self, section: Section, result: Result) -> None:
        section.results.append(result)
        self.add_to_log(section, result)
        self.write()

    def verdict(self) -> str:
        return f"{'PASSED' if self.passed else 'NOT PASSED'} in {time.monotonic() - self.start:.0f} s"

    def target_rows(self) -> list[list[str]]:
        results = [result for part in self.parts for result in part.results]
        return [row for each in results if each.case.comparison for row in each.case.comparison.rows(each.output)]

    def write(self) -> None:
        lines = ["# Colligo device report", "", f"Format version: {FORMAT_VERSION}", "", self.verdict()]
        lines += _table("Machine", ["what", "value"], list(self.facts.items()))
        parts = [[each.name, each.outcome, f"{each.seconds:.0f}", each.details] for each in self.sections]
        lines += _table("Parts", ["part", "outcome", "seconds", "cases"], parts)
        if targets := self.target_rows():
            lines += _table("Targets for all_reduce", speed_targets.COLUMNS, targets)
        failures = [(section, result) for section in self.sections for result in section.failures]
        if failures:
            lines += ["", "## Failures", ""]
            lines += [f"- {section.name}: `{each.case.name}` {each.outcome.value}" for section, each in failures]
        figures = [result for part in self.parts if part.measures for result in part.results if result.output]
        if figures:
            lines += ["", "## Figures"]
            for result in figures:
                lines += _quote(result, result.output.splitlines())
        if excerpts := [result for section, result in failures if result.output and not section.measures]:
            lines += ["", "## Last lines of the failures"]
            for result in excerpts:
                lines += _quote(result, result.output.splitlines()[-EXCERPT_LINES:])
        self.path.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def summary(self) -> str:
        lines = [f"{each.name:8}{each.outcome:12}{each.seconds:4.0f} s  {each.details}" for each in self.sections]
        return "\n".join([*lines, f"{self.verdict()}. See {self.path} and {self.log.name} beside it."])


def _table(heading: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", f"## {heading}", "", *(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])]


def _quote(result: Result, lines: list[str]) -> list[str]:
    heading = f"### `{result.case.name}`: {result.outcome.value}, {result.seconds:.0f} s"
    return ["", heading, "", "````text", *lines, "````"]
