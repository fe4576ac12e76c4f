"""Two busy processes of a library on the same cores, against one alone."""

from functools import partial
from statistics import fmean, median

from .. import cases, jobs, programs
from ..compare import Checker, interleave
from ..jobs import Job
from ..options import Options
from ..report import Report, figure, times, worst
from ..workers import Worker
from .memory import WORKERS

# A fair share of the cores doubles the time.
BOUND = 2.5
# A turn has to span many of the scheduler's time slices.
LONGER = 5
CASES = [
    cases.linear(128, 384, 1536),
    cases.mapping("exp", 230_400),
    cases.minilm(1),
    cases.resnet(18),
]


def together(workers: list[Worker], way: str, seconds: float) -> float:
    """Times the workers at once, and returns their mean time per call.

    A median would hide the calls that waited for a core.
    """
    for worker in workers:
        worker.start_turn(way, seconds)
    return fmean(worker.end_turn().mean_ms for worker in workers)


def alone_and_shared(
    library: str, job: Job, checker: Checker, options: Options
) -> list[float]:
    start = partial(programs.start, WORKERS[library], options)
    with start() as first, start() as second:
        for worker in first, second:
            way = worker.load(job)[0]
            checker.check(worker, way)
        seconds, groups = options.seconds * LONGER, ([first], [first, second])
        turns = [partial(together, workers, way, seconds) for workers in groups]
        return [median(rounds) for rounds in interleave(turns, options.rounds)]


def run(options: Options, report: Report) -> None:
    libraries = [x for x in ("onnxruntime", "wgtensor") if x in options.libraries]
    ratios: dict[str, float | None] = dict.fromkeys(case.name for case in CASES)
    rows = []
    for case in options.picked(CASES):
        job = jobs.write(case, "cpu")
        checker = Checker(job)
        for library in libraries:
            alone, shared = alone_and_shared(library, job, checker, options)
            found = {"library": library, "alone_ms": alone, "shared_ms": shared}
            report.record("sharing", {"case": case.name} | found)
            ratio = shared / alone
            rows.append(
                [case.title, library, figure(alone), figure(shared), times(ratio)]
            )
            if library == "wgtensor":
                ratios[case.name] = ratio
        report.disagreements += checker.disagreements
    head = ["Case", "Library", "Alone", "One of two", "Ratio"]
    report.table("Two processes on the same cores, in ms", head, rows)
    report.targets.append(
        worst("wgtensor: one of two against one alone", BOUND, ratios)
    )
