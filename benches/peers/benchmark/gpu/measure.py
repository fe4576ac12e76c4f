"""One case of the `gpu` part: every result is checked, and then every way is timed."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from ..compare import Checker, Reading, interleave
from ..jobs import Job
from ..workers import Failure, Worker
from .cases import COLD_STARTS
from .findings import EAGER, EAGER_ON_CPU, GRAPH, REFERENCE, Result, without_cublas
from .libraries import Libraries, Library, caches_in, together

Outputs = dict[str, np.ndarray]

# A call slower than this is timed only once: it is far above the noise, and further
# rounds would waste the budget.
SLOW_MS = 50


def outputs(job: Job, worker: Worker) -> Outputs:
    return {way: worker.result(way) for way in worker.load(job)}


def timed_libraries(job: Job, libraries: Libraries) -> list[Library]:
    """The libraries that are timed. Only a matmul is run again without cuBLAS."""
    extra = [without_cublas(card.selector) for card in libraries.findings.cards]
    absent = [REFERENCE, *([] if job.case.op == "matmul" else extra)]
    return [x for x in libraries.running.values() if x.name not in absent]


def check_outputs(
    job: Job, in_f32: Job, found: dict[str, Outputs], libraries: Libraries
) -> Result:
    """Compares every library's outputs with a reference.

    The reference is PyTorch's result. It is ONNX Runtime's on the CPU for an ONNX
    model, or if PyTorch has no result. A peer that differs from the reference counts as
    that peer's failure, and not as wgtensor's.
    """
    checker, result, title = Checker(job), Result(job.case), job.case.title
    findings, reference = libraries.findings, libraries.running.get(REFERENCE)
    names = [name for name in libraries.running if found.get(name)]
    has_pytorch = EAGER in names or EAGER_ON_CPU in names
    if reference and job.onnx and (job.checkpoint or not has_pytorch):
        given = reference.attempt(title, partial(outputs, in_f32)) or {}
        for way, output in given.items():
            checker.compare(REFERENCE, way, output)
    if names and not checker.reference and libraries.running[names[0]].is_ours:
        findings.omissions.append(f"{title}: no peer's result to check it by")
    for name in names:
        result.readings[name] = [
            Reading(way, [], checker.compare(name, way, output))
            for way, output in found[name].items()
        ]
        while checker.disagreements:
            if libraries.running[name].is_ours:
                result.disagreements.append(checker.disagreements.pop(0))
            else:
                findings.fail(checker.disagreements.pop(0), is_ours=False)
    result.reference = checker.reference[0] if checker.reference else ""
    return result


def check_cublas(job: Job, libraries: Libraries) -> None:
    """After a matmul, checks that only the workers meant to use cuBLAS have loaded it."""
    findings = libraries.findings
    for card in (card for card in findings.cards if card.api == "cuda"):
        for name in card.selector, without_cublas(card.selector):
            worker = libraries.running[name].worker
            if worker and worker.has_loaded("libcublas") != (name == card.selector):
                if name == card.selector:
                    findings.omissions.append(
                        f"cuBLAS in {job.case.name}: {name} lacks it"
                    )
                else:
                    findings.fail(
                        f"{job.case.title}: {name} loaded cuBLAS", is_ours=True
                    )


def steady(job: Job, in_f32: Job, libraries: Libraries) -> Result:
    options, title = libraries.clock.options, job.case.title
    found: dict[str, Outputs] = {}

    def prepare(library: Library) -> None:
        found[library.name] = library.attempt(title, partial(outputs, job)) or {}

    # The workers load and compile concurrently. The exception is cuDNN, which autotunes
    # by timing its kernels, and so needs the card to itself.
    everyone = timed_libraries(job, libraries)
    uses_cudnn = job.case.op in ("conv", "resnet")
    alone = [x for x in everyone if uses_cudnn and x.name in (EAGER, GRAPH)]
    for group in *([x] for x in alone), [x for x in everyone if x not in alone]:
        together(partial(prepare, library) for library in group)
    result = check_outputs(job, in_f32, found, libraries)
    if job.case.op == "matmul":
        check_cublas(job, libraries)

    def turn(library: Library, reading: Reading) -> None:
        is_slow = reading.rounds_ms and reading.ms > SLOW_MS
        # A worker that has failed would start again without the job.
        if library.worker and not is_slow:
            timed = library.attempt(
                title, lambda x: x.time(reading.way, options.seconds)
            )
            reading.rounds_ms += [timed.median_ms] if timed else []

    turns = [
        partial(turn, libraries.running[name], reading)
        for name, readings in result.readings.items()
        for reading in readings
    ]
    interleave(turns, options.rounds)
    return result


def cold_start(job: Job, libraries: Libraries, folder: Path) -> Result:
    """Times each library from the start of its process until it has read a result."""
    found: dict[str, Outputs] = {}
    times: dict[str, float] = {}

    def first_output(worker: Worker) -> Outputs:
        ways = worker.load(job)
        if not ways:
            raise Failure(f"{worker.name} has no way to run it")
        return {ways[0]: worker.result(ways[0])}

    for number, library in enumerate(timed_libraries(job, libraries)):
        if library.name == GRAPH:
            continue
        cache = folder / f"cache-of-start-{number}"
        # The first of two starts fills the caches, unless the cold case has done so.
        starts = 2 if job.case.name == COLD_STARTS[1] and not cache.exists() else 1
        environment = library.environment | caches_in(cache)
        fresh = replace(library, worker=None, environment=environment)
        for _ in range(starts):
            start = perf_counter()
            try:
                found[library.name] = fresh.attempt(job.case.title, first_output) or {}
                times[library.name] = (perf_counter() - start) * 1e3
            finally:
                fresh.close()
    result = check_outputs(job, job, found, libraries)
    for name, (reading,) in result.readings.items():
        reading.rounds_ms.append(times[name])
    return result
