"""The command line. It needs only the standard library."""

import argparse
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from .cases import Case

PACKAGE = Path(__file__).resolve().parents[1]
WORK = PACKAGE.parents[1] / "target/peers"

DEFAULT_PARTS = ["cpu", "memory", "wgpu"]
PARTS = [*DEFAULT_PARTS, "scaling", "sweep", "sharing"]
OURS = ["wgtensor", "wgtensor-run"]
PEERS = ["pytorch", "onnxruntime", "openvino", "burn", "candle"]


@dataclass(frozen=True)
class Options:
    parts: list[str]
    cases: list[str]
    libraries: list[str]
    rounds: int
    seconds: float
    threads: int
    adapter: str
    output: Path
    python: Path | None
    worker: Path | None
    wgtensor: Path | None
    rivals: Path | None

    def picked(self, cases: list[Case]) -> list[Case]:
        return [x for x in cases if any(fnmatchcase(x.name, y) for y in self.cases)]


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="run.py", description="Times wgtensor beside its peers."
    )
    add = parser.add_argument
    parts = f"{', '.join(PARTS)} or all (default: {' '.join(DEFAULT_PARTS)})"
    add("parts", nargs="*", metavar="PART", help=parts)
    add("--cases", type=words, default="*", help="names or patterns: exp,resnet*")
    everyone = ",".join(OURS + PEERS)
    add("--libraries", type=words, default=everyone, help=f"some of {everyone}")
    add("--rounds", type=int, default=5, help="turns for each library (default: 5)")
    add("--seconds", type=float, default=0.08, help="of one turn (default: 0.08)")
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=int, default=cores, help="default: every core")
    add("--adapter", default="vulkan:0", help="for wgpu (default: vulkan:0)")
    add("--output", type=Path, default=WORK, help="a folder (default: target/peers)")
    add("--python", type=Path, help="one that has requirements.txt installed")
    add("--worker", type=Path, help="a ready-built `peers` program")
    add("--wgtensor", type=Path, help="a ready-built `wgtensor` program")
    add("--rivals", type=Path, help="a ready-built `rivals` program")
    arguments = parser.parse_args()

    named = arguments.parts or DEFAULT_PARTS
    if unknown := set(named) - {*PARTS, "all"}:
        parser.error(f"there is no part {min(unknown)}; the parts are {parts}")
    if unknown := set(arguments.libraries) - {*OURS, *PEERS}:
        parser.error(f"there is no library {min(unknown)}; there are {everyone}")
    if not all(x > 0 for x in (arguments.rounds, arguments.seconds, arguments.threads)):
        parser.error("--rounds, --seconds and --threads must be above 0")
    arguments.parts = [part for part in PARTS if part in named or "all" in named]
    return Options(**vars(arguments))
