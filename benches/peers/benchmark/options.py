"""Parses the command line.

`run.py` imports this before anything is installed, so it uses only the standard
library.
"""

import argparse
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path

from .cases import Case

PACKAGE = Path(__file__).resolve().parents[1]
WORK = PACKAGE.parent.parent / "target/peers"

DEFAULT_PARTS = ["cpu", "memory", "wgpu"]
PARTS = [*DEFAULT_PARTS, "scaling", "sweep", "sharing"]
# This part has a time budget and a report of its own, so it runs alone.
GPU = "gpu"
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
    devices: list[str]
    budget: float
    timeout: float
    small: bool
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
    parts = f"{', '.join(PARTS)} or all, or {GPU} alone"
    add("parts", nargs="*", metavar="PART", help=f"{parts} (default: the first three)")
    add("--cases", type=words, default="*", help="names or patterns: exp,resnet*")
    everyone = ",".join(OURS + PEERS)
    add("--libraries", type=words, default=everyone, help=f"some of {everyone}")
    add("--rounds", type=int, help="turns for each library (default: 5; 3 in gpu)")
    add("--seconds", type=float, help="of one turn (default: 0.08; 0.04 in gpu)")
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=int, default=cores, help="default: every core")
    add("--adapter", default="vulkan:0", help="for wgpu (default: vulkan:0)")
    devices = "cuda:0,vulkan:0"
    add("--devices", type=words, default=devices, help=f"for gpu (default: {devices})")
    add("--budget", type=float, default=600, help="seconds for gpu (default: 600)")
    timeout = "seconds after which a silent worker in gpu has hung (default: 60)"
    add("--timeout", type=float, default=60, help=timeout)
    add("--small", action="store_true", help="gpu at sizes for a software adapter")
    add("--output", type=Path, default=WORK, help="a folder (default: target/peers)")
    add("--python", type=Path, help="one that has requirements.txt installed")
    add("--worker", type=Path, help="a ready-built `peers` program")
    add("--wgtensor", type=Path, help="a ready-built `wgtensor` program")
    add("--rivals", type=Path, help="a ready-built `rivals` program")
    arguments = parser.parse_args()

    named = arguments.parts or DEFAULT_PARTS
    if unknown := set(named) - {*PARTS, GPU, "all"}:
        parser.error(f"there is no part {min(unknown)}; the parts are {parts}")
    if unknown := set(arguments.libraries) - {*OURS, *PEERS}:
        parser.error(f"there is no library {min(unknown)}; there are {everyone}")
    if GPU in named and len(named) > 1:
        parser.error(f"{GPU} runs alone, with no other part")
    if arguments.rounds is None:
        arguments.rounds = 3 if GPU in named else 5
    if arguments.seconds is None:
        arguments.seconds = 0.04 if GPU in named else 0.08
    for flag in "rounds", "seconds", "threads", "budget", "timeout":
        if not 0 < getattr(arguments, flag) < inf:
            parser.error(f"--{flag} must be a number above 0")
    arguments.parts = (
        PARTS if "all" in named else [x for x in [*PARTS, GPU] if x in named]
    )
    return Options(**vars(arguments))
