"""wgtensor beside burn's wgpu backend, on one adapter."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter

from .. import cases, jobs, programs
from ..compare import Checker, Comparison, Reading, compare, interleave
from ..jobs import Job
from ..options import Options
from ..report import Report, Target, figure, mean, times
from ..workers import Failure

OURS, BURN = "wgtensor-wgpu", "burn-wgpu"
BOUND = 0.8
# These sizes are small enough for a software adapter, where burn autotunes for seconds.
COUNTED = [
    cases.matmul(256, 256, 256),
    cases.linear(1, 1024, 1024),
    cases.conv(32, 28),
    cases.attention(4, 128, 128, 64),
    cases.mapping("softmax", 1024, 1024),
    cases.layer_norm(1024, 768),
    cases.gelu(1024, 1024),
    cases.total("row", 1024, 1024),
    cases.add(16),
]
LAUNCHES = replace(cases.matmuls(100), name="launches")
FIRST = replace(cases.add(16), name="first", title="first result of a fresh process")
CASES = [*COUNTED, LAUNCHES, FIRST]


def first_result(job: Job, names: list[str], options: Options) -> Comparison:
    """Times each library from the start of its process until it has read a result."""
    checker, readings = Checker(job), {}

    def milliseconds(name: str) -> float:
        start = perf_counter()
        with programs.start(name, options) as worker:
            way = worker.load(job)[0]
            readings[name] = Reading(way, [], checker.check(worker, way))
            return (perf_counter() - start) * 1e3

    turns = [partial(milliseconds, name) for name in names]
    # This round fills the driver's shader cache and the system's file cache.
    interleave(turns, 1)
    for name, rounds_ms in zip(names, interleave(turns, options.rounds), strict=True):
        readings[name].rounds_ms = rounds_ms
    return Comparison(job.case, readings, checker.disagreements)


def run(options: Options, report: Report) -> None:
    names = [x for x in (BURN, OURS) if x.removesuffix("-wgpu") in options.libraries]
    if not names:
        return
    comparisons = {}
    with ExitStack() as stack:
        workers = [stack.enter_context(programs.start(x, options)) for x in names]
        adapter = workers[0].device
        if adapter != workers[-1].device:
            raise Failure(
                f"burn opened {adapter}, and wgtensor {workers[-1].device}; make them "
                "agree with --adapter or CUBECL_WGPU_DEFAULT_DEVICE"
            )
        report.versions["adapter"] = adapter
        for case in options.picked([*COUNTED, LAUNCHES]):
            comparisons[case.name] = compare(jobs.write(case, "wgpu"), workers, options)
            report.add("wgpu", [comparisons[case.name]])
    if options.picked([FIRST]):
        comparisons[FIRST.name] = first_result(
            jobs.write(FIRST, "wgpu"), names, options
        )
        report.add("wgpu", [comparisons[FIRST.name]])

    def ratio(case: cases.Case) -> float | None:
        return (
            comparisons[case.name].ratio(OURS, [BURN])
            if case.name in comparisons
            else None
        )

    rows = [
        [
            x.case.title,
            *(figure(x.ms(name)) for name in (OURS, BURN)),
            times(ratio(x.case)),
        ]
        for x in comparisons.values()
    ]
    report.table(
        f"wgpu on {adapter}, in ms", ["Case", "wgtensor", "burn", "Ratio"], rows
    )
    report.targets += [
        mean("wgpu: geometric mean against burn", BOUND, map(ratio, COUNTED)),
        Target("wgpu: launch cost against burn", BOUND, ratio(LAUNCHES)),
        Target("wgpu: time to the first result against burn", BOUND, ratio(FIRST)),
    ]
