"""Peak memory of the models, beside ONNX Runtime's, in a fresh process each."""

from dataclasses import replace

from .. import cases, jobs, programs
from ..compare import Checker
from ..jobs import Job
from ..options import OURS, Options
from ..report import Report, figure, times, worst

CASES = cases.NETWORKS
MIB = 1 << 20
# `wgtensor run` ends before it can be measured, so a worker runs its ONNX file instead.
WORKERS = {
    "onnxruntime": "onnxruntime",
    "wgtensor": "wgtensor",
    "wgtensor-run": "wgtensor-onnx",
}


def peak_bytes(library: str, job: Job, checker: Checker, options: Options) -> int:
    with programs.start(WORKERS[library], options) as worker:
        way = worker.load(job)[0]
        worker.time(way, options.seconds)
        peak = worker.peak_bytes()
        checker.check(worker, way)
        return peak


def measure(job: Job, checker: Checker, options: Options) -> dict[str, int]:
    peaks = {}
    for library in WORKERS:
        if library in options.libraries:
            files = job.onnx if library == "onnxruntime" else job.onnx[:1]
            each = [replace(job, onnx=[file]) for file in files]
            peaks[library] = min(peak_bytes(library, x, checker, options) for x in each)
    return peaks


def run(options: Options, report: Report) -> None:
    ours = [library for library in OURS if library in options.libraries]
    names = [case.name for case in CASES]
    ratios: dict[str, dict[str, float | None]] = {x: dict.fromkeys(names) for x in ours}
    rows = []
    for case in options.picked(CASES):
        job = jobs.write(case, "cpu")
        checker = Checker(job)
        peaks = measure(job, checker, options)
        report.record("memory", {"case": case.name, "peak_bytes": peaks})
        report.disagreements += checker.disagreements
        if "onnxruntime" in peaks:
            for library in ours:
                ratios[library][case.name] = peaks[library] / peaks["onnxruntime"]
        sizes = [figure(peaks[x] / MIB) if x in peaks else "" for x in WORKERS]
        rows.append([case.title, *sizes, *(times(ratios[x][case.name]) for x in ours)])
    head = ["Case", *WORKERS, *(f"{library} / onnxruntime" for library in ours)]
    report.table("Peak memory, in MiB", head, rows)
    for library in ours:
        work = f"{library}: peak memory against onnxruntime"
        report.targets.append(worst(work, 1.0, ratios[library]))
