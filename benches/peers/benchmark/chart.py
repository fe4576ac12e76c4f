"""Draws each library's time over the fastest peer's, as dots on a logarithmic axis."""

from html import escape
from math import log2
from pathlib import Path

from .compare import Comparison
from .options import OURS, PEERS

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = {
    "wgtensor": "#d55e00",
    "wgtensor-run": "#e69f00",
    "pytorch": "#cc79a7",
    "onnxruntime": "#0072b2",
    "openvino": "#56b4e9",
    "burn": "#009e73",
    "candle": "#666",
}
TICKS = [2.0**power for power in range(-2, 5)]
LEFT, TOP, STEP, ROW = 260, 84, 80, 20
WIDTH = LEFT + STEP * (len(TICKS) - 1) + 30


def x_of(ratio: float) -> float:
    return LEFT + STEP * log2(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0])


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'


def mark(library: str, x: float, y: float) -> str:
    """Draws a diamond for wgtensor, and a circle for a peer."""
    fill = f'fill="{COLOURS[library]}" stroke="#fff"'
    if library in OURS:
        return f'<path d="M{x:.0f} {y - 7:g}l7 7-7 7-7-7z" {fill}/>'
    return f'<circle cx="{x:.0f}" cy="{y:g}" r="4.5" {fill}/>'


def draw(comparisons: list[Comparison], path: Path) -> None:
    bottom = TOP + ROW * len(comparisons) - ROW // 2
    title = "Time on the CPU over that of the fastest peer; further left is faster"
    shapes = [text(12, 20, title)]
    x = 18
    for library in COLOURS:
        shapes += [mark(library, x, 40), text(x + 11, 44, library)]
        x += 34 + 7 * len(library)
    for tick in TICKS:
        colour = "#000" if tick == 1 else "#ddd"
        bound = {TICKS[0]: "≤ ", TICKS[-1]: "≥ "}.get(tick, "")
        shapes += [
            f'<path d="M{x_of(tick):g} {TOP - 10}V{bottom}" stroke="{colour}"/>',
            text(x_of(tick), TOP - 16, f"{bound}{tick:g}×", "middle"),
        ]
    for number, comparison in enumerate(comparisons):
        y = TOP + ROW * number
        shapes += [
            text(LEFT - 14, y + 4, comparison.case.title, "end"),
            f'<path d="M{LEFT} {y}H{x_of(TICKS[-1]):g}" stroke="#eee"/>',
        ]
        ratios = {name: comparison.ratio(name, PEERS) for name in reversed(COLOURS)}
        shapes += [mark(name, x_of(r), y) for name, r in ratios.items() if r]
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 12}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
