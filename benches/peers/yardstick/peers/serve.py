"""A worker's side of the protocol, as `src/serve.rs` has it for the Rust workers."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median
from time import perf_counter
from typing import Any

import numpy as np

Request = dict[str, Any]

THREADS = int(os.environ["OMP_NUM_THREADS"])
# Shorter work is repeated within a sample, so that the clock's own cost vanishes.
MIN_SAMPLE_SECONDS = 2e-4
MIN_SAMPLES = 2


@dataclass
class Way:
    # Does the work that many times, and gives the seconds that count.
    sample: Callable[[int], float]
    result: Callable[[], np.ndarray]


def repeating(work: Callable[[], object]) -> Callable[[int], float]:
    def sample(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            work()
        return perf_counter() - start

    return sample


def time(way: Way, seconds: float) -> dict[str, float]:
    count, end = 1, perf_counter() + seconds / 4
    while (short := way.sample(count) < MIN_SAMPLE_SECONDS) or perf_counter() < end:
        count *= 2 if short else 1
    samples: list[float] = []
    end = perf_counter() + seconds
    while len(samples) < MIN_SAMPLES or perf_counter() < end:
        samples.append(way.sample(count) / count * 1e3)
    return {"median_ms": median(samples), "mean_ms": fmean(samples)}


def serve(version: str, load: Callable[[Request], dict[str, Way]]) -> None:
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(json.dumps({"version": version, "device": "cpu"}), file=replies, flush=True)
    ways: dict[str, Way] = {}
    for line in sys.stdin:
        request = json.loads(line)
        reply: dict[str, Any] = {}
        if request["do"] == "load":
            ways.clear()
            ways = load(request)
            reply = {"ways": list(ways)}
        elif request["do"] == "result":
            ways[request["way"]].result().tofile(request["file"])
        else:
            reply = time(ways[request["way"]], request["seconds"])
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
