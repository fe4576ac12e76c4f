"""Builds the Rust programs when they are first needed, and starts the workers."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from .options import PACKAGE, Options
from .workers import Command, Failure, Library, Worker

PYTHON_WORKERS = {"pytorch": "pytorch", "onnxruntime": "ort", "openvino": "vino"}
THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"
# Tells glibc to keep freed memory. Otherwise a peer that allocates each result would
# pay for page faults in every call.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
ALLOCATING_PEERS = "pytorch", "burn", "candle"


@cache
def build(package: Path, *targets: str) -> Path:
    """Builds the package in release mode, and returns the folder of its programs."""
    target = package / "target"
    command = ["cargo", "build", "--release", f"--target-dir={target}", *targets]
    if subprocess.run(command, cwd=package, check=False).returncode:
        raise Failure(f"cannot build {package}")
    return target / "release"


def ours(name: str) -> Path:
    return build(PACKAGE, "--package=peers", "--package=wgtensor", "--bins") / name


def command(name: str, options: Options) -> list[str]:
    if name in PYTHON_WORKERS:
        return [sys.executable, "-m", f"benchmark.peers.{PYTHON_WORKERS[name]}"]
    if name.startswith(("burn", "candle")):
        rivals = options.rivals or build(PACKAGE / "rivals") / "rivals"
        return [str(rivals.absolute()), name]
    worker = str((options.worker or ours("peers")).absolute())
    if name == "wgtensor-wgpu":
        return [worker, "wgtensor", options.adapter]
    return [worker, name]


def environment(options: Options) -> dict[str, str]:
    threads = dict.fromkeys(THREAD_VARIABLES, str(options.threads))
    # Mesa's device-select layer prints an error on machines with no desktop.
    return {"NODEVICE_SELECT": "1"} | os.environ | threads


def start(name: str, options: Options) -> Worker:
    more = KEEP_FREED_MEMORY if name in ALLOCATING_PEERS else {}
    return Worker(name, command(name, options), environment(options) | more)


@contextmanager
def started(names: list[str], options: Options) -> Iterator[list[Library]]:
    with ExitStack() as workers:
        libraries: list[Library] = []
        for name in names:
            if name == Command.name:
                program = options.wgtensor or ours("wgtensor")
                libraries.append(Command(program.absolute(), options.threads))
            else:
                libraries.append(workers.enter_context(start(name, options)))
        yield libraries
