"""Compares the libraries on one case.

Every way's result is checked first. Each library's fastest way is then timed,
interleaved with the others', so that a noisy machine slows them all alike.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from statistics import median
from typing import TypeVar

import numpy as np

from .cases import Case
from .jobs import Job
from .options import Options
from .workers import Failure, Library

T = TypeVar("T")

LIMITS = "limits"
# The rounds spent on choosing a library's fastest way.
SELECTION_ROUNDS = 2


@dataclass
class Reading:
    """A library's fastest way, and its median time in each round."""

    way: str
    rounds_ms: list[float]
    # The largest error among the library's ways, against the first library's result.
    error: float | None

    @property
    def ms(self) -> float:
        return median(self.rounds_ms)


@dataclass
class Comparison:
    """The readings of every library on one case."""

    case: Case
    readings: dict[str, Reading] = field(default_factory=dict)
    disagreements: list[str] = field(default_factory=list)

    def ms(self, library: str) -> float | None:
        return self.readings[library].ms if library in self.readings else None

    def ratio(self, library: str, others: Sequence[str]) -> float | None:
        """The library's time over that of the fastest of `others` that ran."""
        times = [self.readings[name].ms for name in others if name in self.readings]
        if library not in self.readings or not times:
            return None
        return self.readings[library].ms / min(times)

    def share(self, library: str) -> float | None:
        """How much of the machine's limit the library reaches."""
        return self.ratio(LIMITS, [library])


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    """The largest error, relative to the element's magnitude plus the reference's RMS."""
    if result.size != reference.size or not result.size:
        return inf
    scale = np.abs(reference) + np.sqrt(np.mean(np.square(reference)))
    worst = float(np.max(np.abs(result - reference) / scale))
    return inf if np.isnan(worst) else worst


def in_output_order(reference: np.ndarray, job: Job, way: str) -> np.ndarray:
    """Permutes the reference into the axis order that this way's ONNX graph returns."""
    axes = next((file.axes for file in job.onnx if file.way == way), None)
    if not axes or job.subset:
        return reference
    batch, channels, height, _ = next(iter(job.case.shapes.values()))
    height = (height - 1) // job.case.settings.get("stride", 1) + 1
    return reference.reshape(batch, channels, height, -1).transpose(axes).ravel()


class Checker:
    """Takes the first result as the reference, and compares each later one with it."""

    def __init__(self, job: Job):
        self.job = job
        self.reference: tuple[str, np.ndarray] | None = None
        self.disagreements: list[str] = []

    def check(self, library: Library, way: str) -> float:
        return self.compare(library.name, way, library.result(way))

    def compare(self, library: str, way: str, result: np.ndarray) -> float:
        name, case = f"{library} ({way})", self.job.case
        self.reference = self.reference or (name, result)
        error = relative_error(
            result, in_output_order(self.reference[1], self.job, way)
        )
        if error > case.tolerance:
            self.disagreements.append(
                f"{case.title}: {name} is {error:.1e} from {self.reference[0]}, "
                f"and may be {case.tolerance:.0e}"
            )
        return error


def interleave(turns: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """Calls every function once a round, and returns the results of each.

    The order rotates from round to round, so that no function always runs first.
    """
    results: list[list[T]] = [[] for _ in turns]
    for first in range(rounds):
        for step in range(len(turns)):
            number = (first + step) % len(turns)
            results[number].append(turns[number]())
    return results


def timer(library: Library, way: str, seconds: float) -> Callable[[], float]:
    return lambda: library.time(way, seconds).median_ms


def fastest_way(library: Library, ways: list[str], seconds: float) -> str:
    if len(ways) == 1:
        return ways[0]
    times = interleave([timer(library, way, seconds) for way in ways], SELECTION_ROUNDS)
    return min(zip(map(min, times), ways, strict=True))[1]


def compare(job: Job, libraries: Sequence[Library], options: Options) -> Comparison:
    """Checks and times a job. The first library that can run it gives the reference."""
    print(f"  {job.case.title}", file=sys.stderr)
    checker, readings, turns = Checker(job), {}, []
    try:
        for library in libraries:
            if ways := library.load(job):
                checked = [] if library.name == LIMITS else ways
                error = max((checker.check(library, x) for x in checked), default=None)
                way = fastest_way(library, ways, options.seconds / 3)
                readings[library.name] = Reading(way, [], error)
                turns.append(timer(library, way, options.seconds))
        times = interleave(turns, options.rounds)
    except Failure as failure:
        raise Failure(f"{job.case.title}: {failure}") from failure
    for reading, rounds_ms in zip(readings.values(), times, strict=True):
        reading.rounds_ms = rounds_ms
    return Comparison(job.case, readings, checker.disagreements)
