"""Every case on the CPU, against every peer and against the machine's limits."""

from dataclasses import replace

from .. import cases, chart, jobs, programs
from ..compare import LIMITS, Comparison, compare
from ..options import OURS, PEERS, Options
from ..report import Report, Target, figure, mean, percent, times, worst

# The cases that count in the geometric mean.
COUNTED = cases.OPS + cases.NETWORKS
CASES = [*COUNTED, cases.add(16), cases.decode(16), cases.decode(32)]
BANDWIDTH_BOUND = "gemv", "softmax", "layer-norm", "sum-rows", "sum-columns"
RUST_PEERS = ["burn", "candle"]


def run(options: Options, report: Report) -> None:
    names = [name for name in PEERS + OURS if name in options.libraries]
    comparisons = []
    with programs.started([*names, LIMITS], options) as libraries:
        report.note_versions(libraries)
        for case in options.picked(CASES):
            comparisons.append(compare(jobs.write(case, "cpu"), libraries, options))
            report.add("cpu", comparisons[-1:])
    tables(comparisons, report)
    chart.draw(comparisons, options.output / "cpu.svg")
    by_name = {x.case.name: x for x in [*map(Comparison, CASES), *comparisons]}
    for library in OURS:
        if library in names:
            report.targets += targets(by_name, library, set(PEERS) <= set(names))


def limit(comparison: Comparison) -> str:
    if not comparison.case.limit:
        return ""
    kind, amount = comparison.case.limit.kind, comparison.case.limit.amount
    rate = figure(amount / comparison.readings[LIMITS].ms / 1e6)
    way = comparison.readings[LIMITS].way
    return f"{rate} GFLOP/s" if kind == "fma" else f"{rate} GB/s {kind} ({way})"


def tables(comparisons: list[Comparison], report: Report) -> None:
    def milliseconds(comparison: Comparison) -> list[str]:
        return [
            comparison.case.title,
            *(figure(comparison.ms(name)) for name in OURS + PEERS),
        ]

    def ratios(comparison: Comparison) -> list[str]:
        peers = [name for name in PEERS if name in comparison.readings]
        best = min(peers, key=lambda name: comparison.readings[name].ms, default="")
        return [
            comparison.case.title,
            best and f"{best} ({comparison.readings[best].way})",
            *(times(comparison.ratio(name, PEERS)) for name in OURS),
            times(comparison.ratio("wgtensor", RUST_PEERS)),
            limit(comparison),
            *(percent(comparison.share(name)) for name in [*OURS, best]),
        ]

    report.table(
        "CPU, in ms", ["Case", *OURS, *PEERS], [*map(milliseconds, comparisons)]
    )
    head = ["Case", "Fastest peer", "Tensor / it", "run / it", "Tensor / burn, candle"]
    head += ["Limit", "Tensor's share", "run's share", "Peer's share"]
    report.table("CPU, as ratios of time", head, [*map(ratios, comparisons)])


def targets(
    comparisons: dict[str, Comparison], library: str, every_peer: bool
) -> list[Target]:
    def ratios(names: list[str], peers: list[str]) -> dict[str, float | None]:
        return {name: comparisons[name].ratio(library, peers) for name in names}

    def share(name: str, bound: float, of: str) -> Target:
        measured = comparisons[name].share(library)
        return Target(f"{name}, of {of}", bound, measured, is_share=True)

    counted = [case.name for case in COUNTED]
    fastest = ratios(counted, PEERS if every_peer else [])
    networks = ratios([case.name for case in cases.NETWORKS], ["onnxruntime"])
    ops = [case.name for case in cases.OPS]
    found = [
        mean("geometric mean against the fastest peer", 0.9, fastest.values()),
        worst("each case against the fastest peer", 1.25, fastest),
        *(worst(f"each op against {x}", 1.0, ratios(ops, [x])) for x in RUST_PEERS),
        worst("MiniLM and the ResNets against onnxruntime", 1.0, networks),
    ]
    if library == "wgtensor":
        add = comparisons["add"].ratio(library, ["pytorch"])
        decode = comparisons["decode-bf16"].ratio(library, ["pytorch"])
        found += [
            Target("add of 16 against pytorch", 0.3, add),
            Target("SmolLM2 decoding against transformers, in BF16", 0.5, decode),
            share("matmul", 0.85, "the FMA peak"),
            *(share(name, 0.8, "the bandwidth") for name in BANDWIDTH_BOUND),
        ]
    return [replace(target, work=f"{library}: {target.work}") for target in found]
