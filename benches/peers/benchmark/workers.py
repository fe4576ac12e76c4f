"""Controls a library under test: a worker process, or the `wgtensor` command."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, Protocol, Self

import numpy as np

from .jobs import Job

# `wgtensor run` packs weights during its first runs. With this many repeats the median
# comes from the later ones.
MIN_REPEATS = 5
# Shorter work is repeated within a sample, so that reading the clock is negligible.
MIN_SAMPLE_SECONDS = 2e-4
# A sample of queued calls ends with one wait for the device, so it is made longer.
MIN_QUEUE_SECONDS = 8e-3
# A process that is stuck in a GPU's driver may not exit even when it is killed.
EXIT_SECONDS = 3


class Failure(Exception):
    """An error that ends the run with a message, and without a traceback."""


class Timeout(Failure):
    """A worker's reply did not come in time."""


@dataclass(frozen=True)
class Turn:
    median_ms: float
    mean_ms: float


class Library(Protocol):
    name: str
    version: str

    def load(self, job: Job) -> list[str]:
        """Replaces the loaded job, and returns the names of the ways to run it, if any."""

    def result(self, way: str) -> np.ndarray:
        """Runs the job in this way, and returns the result as flat F32 values."""

    def time(self, way: str, seconds: float) -> Turn:
        """Warms up, and then repeats the work for about this long."""


class Worker:
    """A process that answers one request at a time.

    If `pauses` is set, the process is stopped between requests, so that its threads
    cannot spin during another library's turn. `reply_timeout` returns the seconds to wait
    for the next reply.
    """

    def __init__(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        pauses: bool = True,
        reply_timeout: Callable[[], float | None] = lambda: None,
    ):
        self.name, self.pauses, self.reply_timeout = name, pauses, reply_timeout
        pipe = subprocess.PIPE
        try:
            self.process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=environment, text=True
            )
        except OSError as error:
            raise Failure(f"cannot start {name}: {error}") from error
        self.replies: SimpleQueue[str] = SimpleQueue()
        Thread(target=self.listen, daemon=True).start()
        try:
            self.greeting = self.receive()
        except BaseException:
            self.kill()
            raise
        self.version: str = self.greeting["version"]
        self.device: str = self.greeting["device"]
        self.idle_bytes = self.status("VmRSS")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.close()

    def close(self) -> int | None:
        """Closes the worker's stdin, and returns its exit status, or None if it hangs."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            return self.process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return None

    def listen(self) -> None:
        """Queues each reply, and an empty string once the worker's stdout closes.

        A line that is not JSON, such as a GPU driver's message, is passed to stderr.
        """
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("{"):
                    self.replies.put(line)
                else:
                    print(line, end="", file=sys.stderr)
        self.replies.put("")

    def send(self, **request: Any) -> None:
        assert self.process.stdin
        if self.pauses:
            self.process.send_signal(signal.SIGCONT)
        # If the worker has died, `receive` says so.
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        seconds = self.reply_timeout()
        try:
            line = self.replies.get(timeout=seconds)
        except Empty:
            raise Timeout(f"{self.name} gave no reply in {seconds:.0f} s") from None
        if not line:
            raise Failure(f"{self.name} ended with status {self.close()}")
        if self.pauses:
            self.process.send_signal(signal.SIGSTOP)
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise Failure(f"{self.name}: {reply['error']}")
        return reply

    def load(self, job: Job) -> list[str]:
        self.folder = job.folder
        self.min_sample = MIN_QUEUE_SECONDS if job.is_queued else MIN_SAMPLE_SECONDS
        self.send(do="load", **job.request())
        return list(self.receive()["ways"])

    def result(self, way: str) -> np.ndarray:
        file = self.folder / f"result-{self.process.pid}.f32"
        self.send(do="result", way=way, file=str(file))
        self.receive()
        numbers = np.fromfile(file, np.float32)
        file.unlink()
        return numbers

    def start_turn(self, way: str, seconds: float) -> None:
        self.send(
            do="time", way=way, seconds=seconds, min_sample_seconds=self.min_sample
        )

    def end_turn(self) -> Turn:
        return Turn(**self.receive())

    def time(self, way: str, seconds: float) -> Turn:
        self.start_turn(way, seconds)
        return self.end_turn()

    def peak_bytes(self) -> int:
        """The worker's peak resident memory, less what it held before its first job."""
        return self.status("VmHWM") - self.idle_bytes

    def status(self, key: str) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        # A process that has just ended has no such line.
        return next((int(x.split()[1]) * 1024 for x in lines if x.startswith(key)), 0)

    def has_loaded(self, library: str) -> bool:
        """Whether the worker has mapped a file whose path contains `library`."""
        return library in Path(f"/proc/{self.process.pid}/maps").read_text()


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
