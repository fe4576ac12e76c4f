"""Odd sizes of each family of ops, to find where the speed falls off a cliff."""

from dataclasses import replace

from .. import cases, jobs, programs
from ..cases import Case
from ..compare import Comparison, compare
from ..options import Options
from ..report import Report, figure, times

OURS, PEER = "wgtensor", "onnxruntime"
# A cliff is a rate below this share of the slower neighbour's.
CLIFF = 0.7
BEHIND = 1.25
# There are many sizes, so each gets this share of a turn.
SHORTER = 1 / 8

ELEMENTS = 1 << 20
WIDTHS = 3, 7, 15, 17, 33, 100, 255, 256, 257, 1000, 1024, 1025, 4099, 50_257, 333_333
MATRICES = [(ELEMENTS // width, width) for width in WIDTHS]
SIDES = 31, 33, 63, 65, 100, 127, 128, 129, 255, 257, 383, 511, 512, 513, 777
ROWS = 2, 3, 4, 5, 7, 9, 13, 17, 25, 33, 65
IMAGES = (
    (16, 97),
    (24, 75),
    (33, 57),
    (64, 29),
    (100, 23),
    (128, 15),
    (257, 13),
    (512, 7),
)

# In each series the work changes gradually, so that neighbours should be alike.
SERIES: dict[str, list[Case]] = {
    "matmul": [cases.matmul(side, side, side) for side in SIDES],
    "linear-rows": [cases.linear(rows, 769, 1031) for rows in ROWS],
    "linear-outputs": [cases.linear(515, 769, outputs) for outputs in ROWS],
    "linear-inputs": [cases.linear(515, inputs, 769) for inputs in ROWS],
    "gemv": [cases.linear(1, width, rows) for rows, width in MATRICES[3:-1]],
    "conv": [cases.conv(*image) for image in IMAGES],
    "conv-strided": [cases.conv(*image, stride=2) for image in IMAGES],
    "conv-pointwise": [cases.conv(*image, kernel=1) for image in IMAGES],
    "depthwise": [cases.depthwise(*image) for image in IMAGES],
    "max-pool": [cases.max_pool(*image) for image in IMAGES],
    "attention": [cases.attention(6, side, side, 64) for side in SIDES[:-3]],
    "attention-widths": [
        cases.attention(6, 197, 197, x) for x in (24, 32, 40, 72, 80, 128)
    ],
    "attention-queries": [cases.attention(6, x, 1001, 64) for x in (1, *ROWS)],
    "softmax": [cases.mapping("softmax", *shape) for shape in MATRICES],
    "layer-norm": [cases.layer_norm(*shape) for shape in MATRICES[1:]],
    "gelu": [cases.gelu(*shape) for shape in MATRICES],
    "exp": [cases.mapping("exp", 3**power) for power in range(6, 14)],
    "sum-rows": [cases.total("row", *shape) for shape in MATRICES],
    "sum-columns": [cases.total("column", *shape) for shape in MATRICES],
    "transpose": [cases.mapping("transpose", *shape) for shape in MATRICES],
}
CASES = [replace(series[0], name=name) for name, series in SERIES.items()]


def rate(comparison: Comparison, library: str) -> float | None:
    """The library's rate, in GFLOP/s or GB/s."""
    ms, limit = comparison.ms(library), comparison.case.limit
    return limit.amount / ms / 1e6 if ms and limit else None


def cliffs(comparisons: list[Comparison]) -> list[bool]:
    """Flags each size whose rate is well below both its neighbours'.

    The two ends of a series have only one neighbour, and are never flagged.
    """
    rates = [0.0, *(rate(comparison, OURS) or 0 for comparison in comparisons), 0.0]
    threes = zip(rates, rates[1:], rates[2:], strict=False)
    return [own < CLIFF * min(before, after) for before, own, after in threes]


def run(options: Options, report: Report) -> None:
    short = replace(options, seconds=options.seconds * SHORTER)
    names = [name for name in (PEER, OURS) if name in options.libraries]
    if OURS not in names:
        return
    dips, behind = [], []
    with programs.started(names, options) as libraries:
        report.note_versions(libraries)
        for name in (case.name for case in options.picked(CASES)):
            comparisons, rows = [], []
            for case in SERIES[name]:
                with jobs.temporary(case) as job:
                    comparisons.append(compare(job, libraries, short))
            report.add("sweep", comparisons)
            for each, is_cliff in zip(comparisons, cliffs(comparisons), strict=True):
                title, ratio = each.case.title, each.ratio(OURS, [PEER])
                is_behind = ratio is not None and ratio > BEHIND
                dips += [title] * is_cliff
                behind += [title] * is_behind
                flags = ", ".join(["CLIFF"] * is_cliff + ["behind"] * is_behind)
                rates = [figure(rate(each, library)) for library in (OURS, PEER)]
                rows.append([title, *rates, times(ratio), flags])
            limit = comparisons[0].case.limit
            unit = "GFLOP/s" if limit and limit.kind == "fma" else "GB/s"
            head = ["Case", OURS, PEER, "Ratio of time", "Flags"]
            report.table(f"Sweep of {name}, in {unit}", head, rows)
    summary = f"Of {len(report.parts['sweep'])} sizes, {len(dips)} are cliffs"
    if PEER in names:
        summary += f", and {len(behind)} take over {BEHIND}× {PEER}'s time"
    report.say(f"{summary}. {'; '.join(dips)}".strip())
