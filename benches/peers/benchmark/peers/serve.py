"""The Python workers' side of the protocol, which `protocol/src/lib.rs` describes."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median
from time import perf_counter
from typing import Any

import numpy as np

Request = dict[str, Any]
Work = Callable[[], object]

THREADS = int(os.environ["OMP_NUM_THREADS"])
MIN_SAMPLES = 2


@dataclass
class Way:
    # Does the work the given number of times, and returns the measured seconds.
    sample: Callable[[int], float]
    result: Callable[[], np.ndarray]


def repeating(work: Work) -> Callable[[int], float]:
    def sample(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            work()
        return perf_counter() - start

    return sample


def on_device(request: Request, work: Work, wait: Work) -> Callable[[int], float]:
    """Makes a sampler that waits after each call, or for a queued job after the last."""

    def sample(count: int) -> float:
        start = perf_counter()
        for call in range(1, count + 1):
            work()
            if not request["queued"] or call == count:
                wait()
        return perf_counter() - start

    return sample


def subset(request: Request, length: int) -> slice:
    """Selects the values of a result that are compared, always including the last one."""
    step = request["subset"]["step"] if length > request["subset"]["above"] else 1
    return slice((length - 1) % step, None, step)


def time(way: Way, seconds: float, min_sample: float) -> dict[str, float]:
    """Work that takes less than `min_sample` seconds is repeated within a sample."""
    count, end = 1, perf_counter() + seconds / 4
    while (short := way.sample(count) < min_sample) or perf_counter() < end:
        count *= 2 if short else 1
    samples: list[float] = []
    end = perf_counter() + seconds
    while len(samples) < MIN_SAMPLES or perf_counter() < end:
        samples.append(way.sample(count) / count * 1e3)
    return {"median_ms": median(samples), "mean_ms": fmean(samples)}


def serve(
    version: str, load: Callable[[Request], dict[str, Way]], device: str = "cpu"
) -> None:
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(json.dumps({"version": version, "device": device}), file=replies, flush=True)
    ways: dict[str, Way] = {}
    for line in sys.stdin:
        request = json.loads(line)
        reply: dict[str, Any] = {}
        try:
            if request["do"] == "load":
                ways.clear()
                ways = load(request)
                reply = {"ways": list(ways)}
            elif request["do"] == "result":
                ways[request["way"]].result().tofile(request["file"])
            else:
                lengths = request["seconds"], request["min_sample_seconds"]
                reply = time(ways[request["way"]], *lengths)
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


def arrays(files: dict[str, str]) -> dict[str, np.ndarray]:
    return {name: aligned(np.load(file, "r")) for name, file in files.items()}


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as the libraries' own buffers do."""
    spare = np.empty(array.nbytes + 64, np.uint8)
    start = -spare.ctypes.data % 64
    copy = spare[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
