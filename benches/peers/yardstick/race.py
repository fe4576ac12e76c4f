"""One case: every way's result is checked, and then the libraries take turns."""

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
HEAT_ROUNDS = 2


@dataclass
class Reading:
    """A library's fastest way, and its median time in each round."""

    way: str
    rounds_ms: list[float]
    # The worst of all its ways. The first library gives the reference.
    error: float | None

    @property
    def ms(self) -> float:
        return median(self.rounds_ms)


@dataclass
class Race:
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


def distance(result: np.ndarray, reference: np.ndarray) -> float:
    """The worst element's, over its size plus the root mean square of them all."""
    if result.size != reference.size or not result.size:
        return inf
    scale = np.abs(reference) + np.sqrt(np.mean(np.square(reference)))
    worst = float(np.max(np.abs(result - reference) / scale))
    return inf if np.isnan(worst) else worst


def as_given(reference: np.ndarray, job: Job, way: str) -> np.ndarray:
    """An ONNX graph that takes its axes in another order gives them so too."""
    axes = next((file.axes for file in job.onnx if file.way == way), None)
    if not axes or job.subset:
        return reference
    batch, channels, height, _ = next(iter(job.case.shapes.values()))
    height = (height - 1) // job.case.settings.get("stride", 1) + 1
    return reference.reshape(batch, channels, height, -1).transpose(axes).ravel()


class Judge:
    """Compares each result with the first that it is given."""

    def __init__(self, job: Job):
        self.job = job
        self.reference: tuple[str, np.ndarray] | None = None
        self.disagreements: list[str] = []

    def check(self, library: Library, way: str) -> float:
        return self.compare(library.name, way, library.result(way))

    def compare(self, library: str, way: str, result: np.ndarray) -> float:
        name, case = f"{library} ({way})", self.job.case
        self.reference = self.reference or (name, result)
        error = distance(result, as_given(self.reference[1], self.job, way))
        if error > case.tolerance:
            self.disagreements.append(
                f"{case.title}: {name} is {error:.1e} from {self.reference[0]}, "
                f"and may be {case.tolerance:.0e}"
            )
        return error


def take_turns(turns: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """What each gave in each round. Each round starts with the next one."""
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
    times = take_turns([timer(library, way, seconds) for way in ways], HEAT_ROUNDS)
    return min(zip(map(min, times), ways, strict=True))[1]


def race(job: Job, libraries: Sequence[Library], options: Options) -> Race:
    """The first of `libraries` that can do the job gives the reference."""
    print(f"  {job.case.title}", file=sys.stderr)
    judge, readings, turns = Judge(job), {}, []
    try:
        for library in libraries:
            if ways := library.load(job):
                checked = [] if library.name == LIMITS else ways
                error = max((judge.check(library, x) for x in checked), default=None)
                way = fastest_way(library, ways, options.seconds / 3)
                readings[library.name] = Reading(way, [], error)
                turns.append(timer(library, way, options.seconds))
        times = take_turns(turns, options.rounds)
    except Failure as failure:
        raise Failure(f"{job.case.title}: {failure}") from failure
    for reading, rounds_ms in zip(readings.values(), times, strict=True):
        reading.rounds_ms = rounds_ms
    return Race(job.case, readings, judge.disagreements)
