"""The driver's side of a library: a worker process, or the `wgtensor` command."""

import json
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from .jobs import Job

# `wgtensor run` packs weights in its first runs, and the median must lie after them.
MIN_REPEATS = 5


class Failure(Exception):
    """It ends the run with a message, and no traceback."""


@dataclass(frozen=True)
class Turn:
    median_ms: float
    mean_ms: float


class Library(Protocol):
    name: str
    version: str

    def load(self, job: Job) -> list[str]:
        """Drops the last job, and names its ways to do this one, which may be none."""

    def result(self, way: str) -> np.ndarray:
        """The F32 numbers that this way gives."""

    def time(self, way: str, seconds: float) -> Turn:
        """Warms up, and then repeats the work for about this long."""


class Worker:
    """It is stopped between requests, so that its threads cannot spin in another's turn."""

    def __init__(self, name: str, command: list[str], environment: dict[str, str]):
        self.name = name
        pipe = subprocess.PIPE
        try:
            self.process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=environment, text=True
            )
        except OSError as error:
            raise Failure(f"cannot start {name}: {error}") from error
        greeting = self.receive()
        self.version: str = greeting["version"]
        self.device: str = greeting["device"]
        self.idle_bytes = self.status("VmRSS")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()

    def send(self, **request: Any) -> None:
        assert self.process.stdin
        self.process.send_signal(signal.SIGCONT)
        # If the worker has died, `receive` says so.
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise Failure(f"{self.name} ended with status {self.process.wait()}")
        self.process.send_signal(signal.SIGSTOP)
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise Failure(f"{self.name}: {reply['error']}")
        return reply

    def load(self, job: Job) -> list[str]:
        self.folder = job.folder
        self.send(do="load", **job.request())
        return list(self.receive()["ways"])

    def result(self, way: str) -> np.ndarray:
        file = self.folder / "result.f32"
        self.send(do="result", way=way, file=str(file))
        self.receive()
        numbers = np.fromfile(file, np.float32)
        file.unlink()
        return numbers

    def start_turn(self, way: str, seconds: float) -> None:
        self.send(do="time", way=way, seconds=seconds)

    def end_turn(self) -> Turn:
        return Turn(**self.receive())

    def time(self, way: str, seconds: float) -> Turn:
        self.start_turn(way, seconds)
        return self.end_turn()

    def peak_bytes(self) -> int:
        """The most resident memory so far, beyond what it had before its first job."""
        return self.status("VmHWM") - self.idle_bytes

    def status(self, key: str) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(x.split()[1]) * 1024 for x in lines if x.startswith(key))


class Command:
    """`wgtensor run`, which is a fresh process in each turn and times itself."""

    name = "wgtensor-run"

    def __init__(self, program: Path, threads: int):
        self.program, self.threads = program, threads
        self.version = self.call("--version").split()[-1]

    def call(self, *arguments: str) -> str:
        try:
            command = [str(self.program), *arguments]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        except OSError as error:
            raise Failure(f"cannot start {self.name}: {error}") from error
        if done.returncode:
            raise Failure(f"{self.name}: {done.stderr.strip()}")
        return done.stdout

    def run(self, way: str, repeat: int, *more: str) -> dict[str, Any]:
        file = self.files[way]
        inputs = [f"--input={name}={path}" for name, path in file.inputs.items()]
        options = f"--json --device=cpu --threads={self.threads} --repeat={repeat}"
        report = json.loads(
            self.call("run", file.file, *inputs, *options.split(), *more)
        )
        self.last_ms[way] = report["median_ms"]
        return dict(report)

    def load(self, job: Job) -> list[str]:
        self.files = {file.way: file for file in job.onnx if file.is_standard}
        self.last_ms: dict[str, float] = {}
        self.results = {}
        for way in self.files:
            report = self.run(way, 1, f"--output-dir={job.folder}")
            output = Path(report["outputs"][0]["file"])
            # A lone Transpose gives a view, which is not the work that the peers do.
            if report["launches"]:
                self.results[way] = np.load(output).ravel()
            output.unlink()
        return list(self.results)

    def result(self, way: str) -> np.ndarray:
        return np.asarray(self.results[way])

    def time(self, way: str, seconds: float) -> Turn:
        repeat = max(MIN_REPEATS, int(1250 * seconds / self.last_ms[way]))
        median_ms = self.run(way, repeat)["median_ms"]
        return Turn(median_ms, median_ms)
