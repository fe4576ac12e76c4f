"""What ten times the elements, the batch or the graph's nodes costs in time and memory."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from statistics import median

from .. import cases, jobs, programs
from ..compare import Checker, interleave, timer
from ..jobs import Job
from ..options import OURS, Options
from ..report import Report, figure, times, worst
from .memory import MIB, WORKERS

BOUND = 12
# The smaller of each pair of ops moves 128 MB, which is past most CPUs' caches.
PAIRS = [
    (cases.mapping("softmax", 16_000, 1000), cases.mapping("softmax", 160_000, 1000)),
    (cases.total("column", 32_000, 1000), cases.total("column", 320_000, 1000)),
    (cases.gelu(10_700, 1000), cases.gelu(107_000, 1000)),
    (cases.minilm(2), cases.minilm(20)),
    (cases.resnet(18, 1), cases.resnet(18, 10)),
    # Eight of these products return their input, which would hide skipped work. So
    # neither count is a multiple of 8.
    (cases.matmuls(2001), cases.matmuls(20_010)),
    (cases.chain(1000), cases.chain(10_000)),
]
CASES = [small for small, _ in PAIRS]


@dataclass
class Growth:
    """Each list has the smaller case's figure, and then the larger one's."""

    case: str
    library: str
    ms: list[float]
    peak_bytes: list[int]

    def of_time(self) -> float:
        return self.ms[1] / self.ms[0]

    def of_memory(self) -> float:
        return self.peak_bytes[1] / self.peak_bytes[0]


def grow(library: str, checkers: list[Checker], options: Options) -> Growth:
    """Times the two sizes interleaved, each in a fresh process of its own."""
    with ExitStack() as stack:
        loaded = []
        for checker in checkers:
            worker = stack.enter_context(programs.start(WORKERS[library], options))
            loaded.append((worker, worker.load(checker.job)[0]))
        turns = [timer(worker, way, options.seconds) for worker, way in loaded]
        ms = [median(rounds) for rounds in interleave(turns, options.rounds)]
        peaks = [worker.peak_bytes() for worker, _ in loaded]
        for checker, (worker, way) in zip(checkers, loaded, strict=True):
            checker.check(worker, way)
    return Growth(checkers[0].job.case.name, library, ms, peaks)


def onnx_runtime_checker(job: Job, options: Options) -> Checker:
    checker = Checker(job)
    if "onnxruntime" in options.libraries:
        with programs.start("onnxruntime", options) as worker:
            checker.check(worker, worker.load(replace(job, onnx=job.onnx[:1]))[0])
    return checker


def run(options: Options, report: Report) -> None:
    ours = [library for library in OURS if library in options.libraries]
    found, rows = {}, []
    for small, large in PAIRS:
        if not options.picked([small]):
            continue
        with jobs.temporary(small) as first, jobs.temporary(large) as second:
            checkers = [onnx_runtime_checker(job, options) for job in (first, second)]
            for library in ours:
                found[library, small.name] = growth = grow(library, checkers, options)
                report.record("scaling", asdict(growth))
                ms = " to ".join(map(figure, growth.ms))
                mib = " to ".join(figure(x / MIB) for x in growth.peak_bytes)
                of_time, of_memory = times(growth.of_time()), times(growth.of_memory())
                rows.append([small.title, library, ms, of_time, mib, of_memory])
        report.disagreements += [line for x in checkers for line in x.disagreements]
    head = ["Ten times this", "Library", "ms", "Time", "MiB", "Memory"]
    report.table("Scaling", head, rows)
    for library in ours:
        growths = {case.name: found.get((library, case.name)) for case in CASES}
        for cost, of in {"time": Growth.of_time, "memory": Growth.of_memory}.items():
            ratios = {name: of(x) if x else None for name, x in growths.items()}
            work = f"{library}: {cost} of ten times the work"
            report.targets.append(worst(work, BOUND, ratios))
