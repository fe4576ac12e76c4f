"""The project's targets for a large NVIDIA card, as ratios within one run."""

from collections.abc import Callable
from dataclasses import replace

from ..report import Target, worst
from .findings import EAGER, GRAPH, PLUGIN, Card, Findings, Result, without_cublas

SINGLE = ["minilm", "resnet50", "smollm2"]
DECODING = ["decode-bf16", "decode-f32"]
BATCHES = [
    f"{x}-batch{dtype}" for x in ("minilm", "resnet50") for dtype in ("", "-f16")
]
MEMORY_BOUND = [
    op + dtype
    for op in ("gelu", "softmax", "layer-norm", "sum-rows", "sum-columns", "gemv")
    for dtype in ("", "-f16")
]
# Two processes that make the same call to cuBLAS differ by up to 2%.
LEVEL = 0.98
H100_F16_RATE = 150e12


def of_card(card: Card, findings: Findings) -> list[Target]:
    ours = card.selector

    def target(
        work: str,
        bound: float,
        names: list[str],
        measure: Callable[[Result], float | None],
        is_share: bool = False,
    ) -> Target:
        results = findings.results
        values = {x: measure(results[x]) if x in results else None for x in names}
        found = worst(f"{ours}: {work}", bound, values, is_share)
        absent = [name for name, value in values.items() if value is None]
        details = [found.detail, absent and f"no figure for {', '.join(absent)}"]
        return replace(found, detail="; ".join(str(x) for x in details if x))

    def against(
        work: str, names: list[str], peer: str, bound: float, way: str = ""
    ) -> Target:
        title = f"{work}, against {way or peer}"
        return target(title, bound, names, lambda x: x.ratio(ours, peer, way))

    def of_cublas(name: str, library: str, bound: float) -> Target:
        work = f"{name}{library.removeprefix(ours)}, of PyTorch's rate with cuBLAS"
        return target(work, bound, [name], lambda x: x.ratio(EAGER, library), True)

    def of_bandwidth(bound: float) -> Target:
        work = "memory-bound ops, of the copy bandwidth"
        return target(
            work, bound, MEMORY_BOUND, lambda x: findings.share(x, ours), True
        )

    def of_f16_rate(result: Result) -> float | None:
        rate = result.rate(ours)
        return rate and rate / H100_F16_RATE

    single, batches = "models at batch 1", "models at batch 64"
    if card.api == "cuda":
        found = [
            against(single, SINGLE + DECODING, EAGER, 0.5),
            against(single, SINGLE + DECODING, GRAPH, 1.0),
            against(batches, BATCHES, EAGER, 1.0),
            of_cublas("matmul", ours, LEVEL),
            of_cublas("matmul", without_cublas(ours), 0.85),
            of_cublas("matmul-f16", ours, LEVEL),
            of_cublas("matmul-f16", without_cublas(ours), 0.5),
            against("F16 attention", ["attention-f16"], EAGER, 1.0, "FlashAttention-2"),
            of_bandwidth(0.85),
        ]
    else:
        work = "matmul-f16, of 150 TFLOP/s, if this is an H100"
        found = [
            against(single, SINGLE + DECODING, EAGER, 1.0),
            against(single, SINGLE, PLUGIN, 0.5),
            against(batches, BATCHES, PLUGIN, 0.5),
            of_cublas("matmul", ours, 0.75),
            target(work, 1.0, ["matmul-f16"], of_f16_rate, True),
            against("F16 attention", ["attention-f16"], PLUGIN, 0.5),
            of_bandwidth(0.8),
        ]
    starts = ["start-cold", "start-warm"]
    return [*found, against("start to MiniLM's first result", starts, EAGER, 0.5)]


def evaluate(findings: Findings) -> list[Target]:
    found = [x for card in findings.cards for x in of_card(card, findings)]
    if findings.is_small:
        return [replace(x, measured=None, detail="small sizes") for x in found]
    return found
