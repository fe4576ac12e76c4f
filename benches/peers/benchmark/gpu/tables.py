"""The report of the `gpu` part, which is written anew after each case."""

from dataclasses import asdict

from ..options import Options
from ..report import Report, figure, percent, times
from . import targets
from .findings import (
    EAGER,
    EAGER_ON_CPU,
    GRAPH,
    PLUGIN,
    REFERENCE,
    Findings,
    Result,
    without_cublas,
)

PEERS = [EAGER, EAGER_ON_CPU, GRAPH, PLUGIN]
LIMITS = {
    "copy": ("Copy bandwidth, reads and writes", 1e9, "GB/s"),
    "matmul": ("F32 peak, with no TF32", 1e12, "TFLOP/s"),
    "matmul-f16": ("F16 peak", 1e12, "TFLOP/s"),
}


def caveat(findings: Findings) -> str:
    if findings.is_simulated:
        return "these are no GPU figures, but a software adapter's or a mock driver's"
    return "these sizes are too small to fill a GPU" if findings.is_small else ""


def milliseconds(result: Result, library: str) -> str:
    best = result.best(library)
    if not best:
        return ""
    way = f" ({best.way})" if len(result.readings[library]) > 1 else ""
    error = "" if result.is_right(best) else f" OFF BY {best.error:.0e}"
    return figure(best.ms) + way + error


def progress(result: Result) -> str:
    cells = {name: milliseconds(result, name) for name in result.readings}
    return "; ".join(f"{name} {cell}" for name, cell in cells.items() if cell)


def ours(findings: Findings) -> list[str]:
    selectors = [card.selector for card in findings.cards]
    return [name for x in selectors for name in (x, without_cublas(x))]


def time_table(findings: Findings, report: Report) -> None:
    names = ours(findings) + PEERS
    rows = [
        [name, x.case.title, *(milliseconds(x, library) for library in names)]
        for name, x in findings.results.items()
    ]
    report.table("Times, in ms", ["Case", "Work", *names], rows)


def ratio_table(findings: Findings, report: Report, library: str) -> None:
    def row(result: Result) -> list[str]:
        limit, rate = result.case.limit, result.rate(library)
        is_fma = limit and limit.kind == "fma"
        share = percent(findings.share(result, library))
        errors = [x.error or 0 for x in result.readings[library]]
        is_reference = result.reference.startswith(f"{library} (")
        return [
            result.case.name,
            *(times(result.ratio(library, peer)) for peer in PEERS),
            f"{figure(rate / 1e9)} {'GFLOP/s' if is_fma else 'GB/s'}" if rate else "",
            share and f"{share} of the {'peak' if is_fma else 'bandwidth'}",
            "not checked" if is_reference else f"{max(errors):.0e}",
            "" if is_reference else result.reference.partition(" (")[0],
        ]

    head = ["Case", *(f"Over {peer}" for peer in PEERS), "Rate", "Share"]
    rows = [row(x) for x in findings.results.values() if library in x.readings]
    title = f"wgtensor on {library}, as ratios of time"
    report.table(title, [*head, "Error", "Checked against"], rows)


def limit_table(findings: Findings, report: Report) -> None:
    rows = [
        [title, f"{figure(limit[0] / scale)} {unit}", limit[1]]
        for name, (title, scale, unit) in LIMITS.items()
        if (limit := findings.limit(name))
    ]
    report.table("The device's limits, as measured", ["Limit", "Rate", "By"], rows)


def right_models(findings: Findings) -> list[str]:
    """Names the models whose results agreed with ONNX Runtime's on every device."""
    return [
        name
        for name, result in findings.results.items()
        if result.case.model
        and result.reference.partition(" (")[0] == REFERENCE
        and not result.disagreements
        and all(result.readings.get(card.selector) for card in findings.cards)
    ]


def summary(findings: Findings) -> str:
    verdicts = [target.verdict for target in targets.evaluate(findings)]
    met, missed = verdicts.count("met"), verdicts.count("MISSED")
    not_run = len(verdicts) - met - missed
    references = [x.reference.partition(" (")[0] for x in findings.results.values()]
    unchecked = sum(name in ours(findings) for name in references)
    return (
        f"gpu: cases {len(findings.results)} run, {len(findings.pending)} left out, "
        f"{unchecked} with no peer to check them; "
        f"disagreements {len(findings.disagreements)}; "
        f"failures {len(findings.our_failures)} ours, {len(findings.peer_failures)} "
        "the peers'; "
        + (caveat(findings) or f"targets {met} met, {missed} missed, {not_run} not run")
    )


def write(findings: Findings, options: Options, is_final: bool) -> None:
    report = Report(options, findings.versions, disturbance=findings.disturbance)
    report.is_printed = is_final
    if text := caveat(findings):
        report.say(f"**Note: {text}.**")
    limit_table(findings, report)
    time_table(findings, report)
    for library in ours(findings):
        ratio_table(findings, report, library)
    omissions = [*findings.omissions, "GEMV in 4 bits: the benchmark has no such case"]
    if findings.pending:
        state = "not run" if is_final else "not yet run when this was written"
        omissions.append(f"Cases {state}: {', '.join(findings.pending)}")
    lists = {
        "wgtensor's failures": findings.our_failures,
        "The peers' failures": findings.peer_failures,
        "Left out": omissions,
    }
    for title, lines in lists.items():
        if lines:
            report.say("\n".join([f"## {title}\n", *(f"- {line}" for line in lines)]))
    report.targets = targets.evaluate(findings)
    report.disagreements = findings.disagreements
    report.parts = {
        "devices": [
            asdict(x) | {"is_simulated": x.is_simulated} for x in findings.cards
        ],
        "gpu": [asdict(result) for result in findings.results.values()],
        "failures": findings.our_failures,
        "peer_failures": findings.peer_failures,
        "left_out": omissions,
        "right_models": right_models(findings),
    }
    report.finish()
