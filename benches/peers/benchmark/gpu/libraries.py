"""The workers of the `gpu` part, which may crash or hang without ending the run."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from time import monotonic
from typing import Self, TypeVar

from .. import programs
from ..options import Options
from ..workers import Failure, Timeout, Worker
from .files import lacking
from .findings import (
    EAGER,
    EAGER_ON_CPU,
    GRAPH,
    PLUGIN,
    REFERENCE,
    Card,
    Findings,
    without_cublas,
)

T = TypeVar("T")

# The end of the budget is kept for closing the workers and writing the report.
CLOSING_SECONDS = 4
# A library whose failures have taken this share of the budget is not started again.
MOST_LOST = 0.2


class Clock:
    def __init__(self, options: Options):
        self.start, self.options = monotonic(), options

    def elapsed(self) -> float:
        return monotonic() - self.start

    def left(self) -> float:
        return max(0, self.options.budget - CLOSING_SECONDS - self.elapsed())

    def reply_timeout(self) -> float:
        return min(self.options.timeout, self.left())


def together(calls: Iterable[Callable[[], object]]) -> None:
    """Runs the calls concurrently, and raises the first error.

    It uses daemon threads, because a thread pool would block the exit if a call hangs.
    """
    errors: list[Exception] = []

    def guarded(call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:  # noqa: BLE001
            errors.append(error)

    threads = [Thread(target=guarded, args=[call], daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def caches_in(folder: Path) -> dict[str, str]:
    """The variables that move wgtensor's and the drivers' caches of kernels."""
    folder.mkdir(exist_ok=True)
    names = ["XDG_CACHE_HOME", "WGTENSOR_CACHE_DIR", "CUDA_CACHE_PATH"]
    names += ["__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"]
    return dict.fromkeys(names, str(folder))


@dataclass
class Library:
    """A library's worker, which is started again after each failure."""

    name: str
    command: list[str]
    environment: dict[str, str]
    is_ours: bool
    clock: Clock
    findings: Findings
    worker: Worker | None = None
    lost_seconds: float = 0

    @property
    def is_retired(self) -> bool:
        return self.lost_seconds > MOST_LOST * self.clock.options.budget

    def attempt(self, doing: str, action: Callable[[Worker], T]) -> T | None:
        """Runs `action` on the worker, starting the worker first if need be.

        If the worker fails or the budget ends, this records the reason and returns
        None.
        """
        if self.is_retired or not self.clock.left():
            return None
        start = monotonic()
        try:
            self.worker = self.worker or Worker(
                self.name,
                self.command,
                self.environment,
                # A stopped process could hold a lock on a cache that the drivers share.
                pauses=False,
                reply_timeout=self.clock.reply_timeout,
            )
            return action(self.worker)
        except Failure as failure:
            if isinstance(failure, Timeout) and not self.clock.left():
                waited = f"{monotonic() - start:.0f} s"
                omission = (
                    f"{doing} on {self.name}: the budget ended after {waited} of it"
                )
                self.findings.omissions.append(omission)
            else:
                self.findings.fail(f"{doing}: {failure}", self.is_ours)
                self.lost_seconds += monotonic() - start
                if self.is_retired:
                    omission = f"{self.name} after {doing}: its failures took too long"
                    self.findings.omissions.append(omission)
            if self.worker:
                self.worker.kill()
            self.worker = None
            return None

    def start(self) -> None:
        self.attempt("the start", lambda _: None)

    def close(self) -> None:
        """Ends the worker. A crash at exit is a failure, since users would meet it too."""
        worker, self.worker = self.worker, None
        status = worker.close() if worker else 0
        if status and self.is_ours:
            self.findings.fail(f"{self.name} exited with status {status}", is_ours=True)


@dataclass
class Libraries:
    """The libraries that this machine has, by name. Results are checked in this order."""

    clock: Clock
    findings: Findings
    root: Path
    running: dict[str, Library] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for library in self.running.values():
            if kind and (worker := library.worker):
                worker.process.kill()
        if not kind:
            together(library.close for library in self.running.values())

    def environment(self) -> dict[str, str]:
        caches = caches_in(self.root / "cache")
        fixed = {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
        # The peers leave files of their own in the temporary folder.
        fixed["TMPDIR"] = str(self.root)
        return caches | programs.environment(self.clock.options) | fixed

    def add(
        self, name: str, command: list[str], ours: bool, **variables: str
    ) -> Library:
        environment = self.environment() | variables
        library = Library(name, command, environment, ours, self.clock, self.findings)
        self.running[name] = library
        return library

    def start(self, libraries: list[Library]) -> None:
        together(library.start for library in libraries)
        for library in libraries:
            if not library.worker:
                del self.running[library.name]

    def drop(self, name: str, reason: str) -> None:
        self.running.pop(name).close()
        self.findings.omissions.append(f"{name}: {reason}")

    def start_ours(self, program: Path) -> None:
        """Starts wgtensor's workers, and picks the small sizes if no device is a real
        GPU.
        """
        findings, options = self.findings, self.clock.options
        command = [str(program.absolute()), "wgtensor-gpu"]
        selectors = dict.fromkeys(options.devices)
        self.start([self.add(x, [*command, x], ours=True) for x in selectors])
        for name, library in self.running.items():
            assert library.worker
            says = library.worker.greeting
            card = Card(name, says["device"], says["api"], says["kind"], says["memory"])
            findings.cards.append(card)
            findings.versions[name] = f"on {card.name} ({library.worker.version})"
        real = [card for card in findings.cards if not card.is_simulated]
        findings.is_small = options.small or not real
        if not findings.is_small:
            for card in findings.cards:
                if card.is_simulated:
                    self.drop(card.selector, f"{card.name} is no GPU")
            findings.cards = real
        for card in findings.cards:
            if card.api == "cuda":
                name = without_cublas(card.selector)
                self.add(name, [*command, card.selector], True, WGTENSOR_CUBLAS="0")

    def start_peers(self) -> None:
        findings, wanted = self.findings, self.clock.options.libraries
        peers: list[Library] = []

        def add(name: str, module: str, packages: list[str], **variables: str) -> None:
            command = [sys.executable, "-m", *f"benchmark.peers.{module}".split()]
            if missing := lacking(*packages):
                findings.omissions.append(f"{name}: this Python lacks {missing[0]}")
            else:
                peers.append(self.add(name, command, ours=False, **variables))

        if "onnxruntime" in wanted:
            add(REFERENCE, "ort_gpu cpu", ["onnxruntime", "onnx"])
        if "pytorch" in wanted:
            cuda = [
                x.selector for x in findings.cards if x.selector.startswith("cuda:")
            ]
            device = "cpu" if findings.is_simulated else next(iter(cuda), "cuda:0")
            # The mock driver lacks calls that PyTorch makes just to list the devices.
            hidden = {"CUDA_VISIBLE_DEVICES": ""} if findings.is_simulated else {}
            add(EAGER, f"pytorch_gpu eager {device}", ["torch"], **hidden)
            if findings.is_simulated:
                findings.omissions.append(f"{GRAPH}: PyTorch has no CUDA here")
            else:
                add(GRAPH, f"pytorch_gpu graph {device}", ["torch"])
        if "onnxruntime" in wanted and any(x.api != "cuda" for x in findings.cards):
            # In a virtual machine the plugin may see no GPU, although the Vulkan driver
            # has one. This variable makes it ask the driver anyway, and take the best
            # adapter.
            allowed = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
            packages = ["onnxruntime", "onnx", "onnxruntime_ep_webgpu"]
            add(PLUGIN, "ort_gpu webgpu", packages, **allowed)
        self.start(peers)
        for peer in peers:
            if peer.worker and peer.name == GRAPH and peer.worker.device == "cpu":
                self.drop(GRAPH, "PyTorch has no CUDA here")
            elif peer.worker:
                if peer.name == EAGER and peer.worker.device == "cpu":
                    peer.name = peer.worker.name = EAGER_ON_CPU
                findings.versions[peer.name] = peer.worker.version
        findings.versions.pop(GRAPH, None)
        ordered = sorted(self.running.values(), key=lambda library: library.is_ours)
        self.running = {library.name: library for library in ordered}
