"""What a run of the `gpu` part has found so far."""

import sys
from dataclasses import dataclass, field

from ..cases import Case
from ..compare import Reading
from ..machine import Disturbance

# The names of the libraries. wgtensor's are the selectors of its devices.
EAGER, GRAPH = "PyTorch", "PyTorch in a CUDA graph"
EAGER_ON_CPU = "PyTorch on the CPU"
PLUGIN, REFERENCE = "WebGPU plugin", "ONNX Runtime on the CPU"
# The plugin accumulates some F16 products in F16, whatever its settings say. Such a
# result is reported as inaccurate, but up to this error its time still counts, since
# the lower precision can only make the plugin faster.
PLUGIN_F16_TOLERANCE = 0.1


def without_cublas(selector: str) -> str:
    return f"{selector} without cuBLAS"


@dataclass(frozen=True)
class Card:
    """One of wgtensor's devices, as its worker describes it."""

    selector: str
    name: str
    api: str
    kind: str
    memory: int | None

    @property
    def is_simulated(self) -> bool:
        """Whether it is a software adapter, or a device of the tests' mock driver."""
        is_mock = self.name.lower().startswith("mock")
        return is_mock or self.kind in ("software", "cpu")


@dataclass
class Result:
    case: Case
    # The library and the way whose result the others' were compared with.
    reference: str = ""
    # For each library, one reading for each of its ways.
    readings: dict[str, list[Reading]] = field(default_factory=dict)
    disagreements: list[str] = field(default_factory=list)

    def is_right(self, reading: Reading) -> bool:
        return reading.error is None or reading.error <= self.case.tolerance

    def counts(self, library: str, reading: Reading) -> bool:
        """Whether the reading is accurate enough for its time to be used in a ratio."""
        is_excused = library == PLUGIN and self.case.dtype == "float16"
        is_rough = (reading.error or 0) <= PLUGIN_F16_TOLERANCE
        return self.is_right(reading) or (is_excused and is_rough)

    def best(self, library: str, way: str = "") -> Reading | None:
        """The library's fastest way whose time counts, or failing that its fastest way."""
        timed = [x for x in self.readings.get(library, []) if x.rounds_ms]
        picked = [x for x in timed if way in ("", x.way)]
        return min(
            picked, key=lambda x: (not self.counts(library, x), x.ms), default=None
        )

    def ms(self, library: str, way: str = "") -> float | None:
        best = self.best(library, way)
        return best.ms if best and self.counts(library, best) else None

    def ratio(self, library: str, peer: str, peer_way: str = "") -> float | None:
        ours, theirs = self.ms(library), self.ms(peer, peer_way)
        return ours / theirs if ours and theirs else None

    def rate(self, library: str) -> float | None:
        """The library's rate, in bytes or operations a second."""
        ms = self.ms(library)
        return self.case.limit.amount / ms * 1e3 if ms and self.case.limit else None


@dataclass
class Findings:
    cards: list[Card] = field(default_factory=list)
    is_small: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    # The names of the cases that are still to run.
    pending: list[str] = field(default_factory=list)
    our_failures: list[str] = field(default_factory=list)
    peer_failures: list[str] = field(default_factory=list)
    # What the machine lacks, and what was left out for that or for another reason.
    omissions: list[str] = field(default_factory=list)
    disturbance: Disturbance = field(default_factory=Disturbance)

    @property
    def disagreements(self) -> list[str]:
        return [x for result in self.results.values() for x in result.disagreements]

    @property
    def is_simulated(self) -> bool:
        return any(card.is_simulated for card in self.cards)

    def fail(self, text: str, is_ours: bool) -> None:
        text = " ".join(text.split())
        print(f"    FAILED: {text}", file=sys.stderr)
        (self.our_failures if is_ours else self.peer_failures).append(text)

    def limit(self, name: str) -> tuple[float, str] | None:
        """The best rate in this case on the card, and the library that reached it."""
        if name not in self.results:
            return None
        result = self.results[name]
        names = [x for x in result.readings if x not in (EAGER_ON_CPU, PLUGIN)]
        rates = [(result.rate(library), library) for library in names]
        return max(((rate, x) for rate, x in rates if rate), default=None)

    def share(self, result: Result, library: str) -> float | None:
        """The library's rate as a fraction of the card's bandwidth or peak FLOP/s."""
        case, rate = result.case, result.rate(library)
        if not (rate and case.limit):
            return None
        peak = "matmul-f16" if case.dtype == "float16" else "matmul"
        limit = self.limit(peak if case.limit.kind == "fma" else "copy")
        return rate / limit[0] if limit else None
