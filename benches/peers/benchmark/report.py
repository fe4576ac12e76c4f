"""What a run found: its tables, its targets and its disagreements."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from math import floor, log10
from statistics import geometric_mean
from typing import Any

from .compare import Comparison
from .machine import Disturbance, processor
from .options import Options
from .workers import Library


@dataclass(frozen=True)
class Target:
    work: str
    bound: float
    # None unless every case and library that the target depends on has run.
    measured: float | None
    # True if the bound is a share to reach, and False if it is a ratio to stay under.
    is_share: bool = False
    detail: str = ""

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not run"
        above, below = self.measured >= self.bound, self.measured <= self.bound
        return "met" if (above if self.is_share else below) else "MISSED"

    def row(self) -> list[str]:
        show, sign = (percent, "≥") if self.is_share else (times, "≤")
        bound, measured = f"{sign} {show(self.bound)}", show(self.measured)
        return [self.work, bound, measured, self.verdict, self.detail]


def worst(
    work: str, bound: float, ratios: dict[str, float | None], is_share: bool = False
) -> Target:
    """A target that several cases must each meet. The worst case is reported."""
    show, pick = (percent, min) if is_share else (times, max)
    known = {name: ratio for name, ratio in ratios.items() if ratio is not None}
    missed = [
        f"{name} {show(ratio)}"
        for name, ratio in known.items()
        if Target(name, bound, ratio, is_share).verdict != "met"
    ]
    # One case can miss the target, but only all of them can meet it.
    decided = known and (missed or len(known) == len(ratios))
    measured = pick(known.values()) if decided else None
    return Target(work, bound, measured, is_share, ", ".join(missed))


def mean(work: str, bound: float, ratios: Iterable[float | None]) -> Target:
    every = list(ratios)
    known = [ratio for ratio in every if ratio is not None]
    return Target(work, bound, geometric_mean(known) if known == every else None)


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def figure(number: float | None) -> str:
    """Formats a number to three significant digits, with no exponent."""
    if not number:
        return "" if number is None else "0"
    return f"{number:.{max(0, 2 - floor(log10(abs(number))))}f}"


@dataclass
class Report:
    options: Options
    versions: dict[str, str] = field(default_factory=dict)
    parts: dict[str, list[Any]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)
    disturbance: Disturbance = field(default_factory=Disturbance)
    text: str = ""
    # False for an interim report, which is only written to its files.
    is_printed: bool = True

    def say(self, text: str) -> None:
        if self.is_printed:
            print(text, end="\n\n", flush=True)
        self.text += text + "\n\n"

    def table(self, title: str, head: list[str], rows: Sequence[list[str]]) -> None:
        """Adds an aligned Markdown table, leaving out the empty columns."""
        columns = [x for x in zip(head, *rows, strict=True) if any(x[1:])]
        padded = [[cell.ljust(max(map(len, x))) for cell in x] for x in columns]
        lines = [f"| {' | '.join(row)} |" for row in zip(*padded, strict=True)]
        rule = "|" + "".join("-" * (len(x[0]) + 2) + "|" for x in padded)
        if lines:
            self.say("\n".join([f"## {title}", "", lines[0], rule, *lines[1:]]))

    def note_versions(self, libraries: Iterable[Library]) -> None:
        self.versions |= {x.name: x.version for x in libraries if x.version}

    def record(self, part: str, finding: dict[str, Any]) -> None:
        self.parts.setdefault(part, []).append(finding)

    def add(self, part: str, comparisons: Iterable[Comparison]) -> None:
        for comparison in comparisons:
            self.record(part, asdict(comparison))
            self.disagreements += comparison.disagreements

    def finish(self) -> None:
        head = ["Work", "Target", "Measured", "Verdict", "Detail"]
        self.table("Targets", head, [target.row() for target in self.targets])
        options, date = self.options, datetime.now(UTC).date().isoformat()
        disturbance = self.disturbance.share()
        versions = ", ".join(f"{name} {x}" for name, x in self.versions.items())
        self.say(
            f"{processor()}, {options.threads} threads, {options.rounds} rounds "
            f"of {options.seconds} s, on {date}. {versions}. "
            f"Other work took {percent(disturbance)} of the cores' time."
        )
        for disagreement in self.disagreements:
            self.say(f"DISAGREEMENT: {disagreement}")
        findings = {
            "date": date,
            "processor": processor(),
            "threads": options.threads,
            "disturbance": disturbance,
            "versions": self.versions,
            "targets": [asdict(x) | {"verdict": x.verdict} for x in self.targets],
            "disagreements": self.disagreements,
        }
        text = json.dumps(findings | self.parts, indent=1, ensure_ascii=False)
        # JSON has no infinity, which is the error of a result with a NaN.
        (options.output / "results.json").write_text(text.replace("Infinity", "1e999"))
        (options.output / "results.md").write_text(self.text)
