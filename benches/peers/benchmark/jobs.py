"""Turns a case into a job, by writing the files that every library then reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from . import models
from .cases import MODELS, Case
from .options import WORK

Arrays = dict[str, np.ndarray]

# A larger input repeats this many random numbers. The count is a prime, so that the
# repeats do not line up with the rows.
FRESH_NUMBERS = 1_000_003


@dataclass(frozen=True)
class OnnxFile:
    way: str
    file: str
    inputs: dict[str, str]
    is_standard: bool = True
    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Subset:
    """Of a result longer than `above`, only every `step`th number is compared."""

    above: int
    step: int


@dataclass(frozen=True)
class Job:
    case: Case
    folder: Path
    inputs: dict[str, str]
    onnx: list[OnnxFile]
    checkpoint: str = ""
    # When a subset is set, a worker returns its result in the case's own axis order.
    subset: Subset | None = None
    # Whether calls follow each other with no wait for the device between them.
    is_queued: bool = False

    def request(self) -> dict[str, Any]:
        return {
            "op": self.case.op,
            "settings": self.case.settings,
            "limit": self.case.limit and vars(self.case.limit),
            "dtype": self.case.dtype,
            "shapes": self.case.shapes,
            "inputs": self.inputs,
            "subset": self.subset and vars(self.subset),
            "queued": self.is_queued,
            "checkpoint": self.checkpoint,
            "onnx": [vars(file) for file in self.onnx],
        }


def values(case: Case, name: str, random: np.random.Generator) -> np.ndarray:
    shape = case.shapes[name]
    if name == "input_ids":
        return random.integers(1000, 20000, shape)
    if name in ("attention_mask", "token_type_ids"):
        return np.full(shape, name == "attention_mask", np.int64)
    if (case.op, name) == ("matmuls", "w"):
        # A signed permutation matrix, so the result is exact after any number of steps.
        return np.roll(np.diag(np.array([1, -1, 1, 1], np.float32)), 1, axis=0)
    fresh = random.standard_normal(min(prod(shape), FRESH_NUMBERS), np.float32)
    return np.resize(fresh, shape)


def save(arrays: Arrays, folder: Path, prefix: str = "") -> dict[str, str]:
    files = {name: str(folder / f"{prefix}{name}.npy") for name in arrays}
    for name, array in arrays.items():
        np.save(files[name], np.ascontiguousarray(array))
    return files


def op_files(case: Case, arrays: Arrays, job: Job) -> Iterator[OnnxFile]:
    # The `gpu` part also runs on a machine that lacks the `onnx` package.
    from .graphs import graphs

    weights = {name: arrays[name] for name in case.weights}
    for graph in graphs(case):
        inputs = {name: arrays[name] for name in arrays if name not in weights}
        files = {name: job.inputs[name] for name in inputs}
        if graph.axes:
            inputs = {name: x.transpose(graph.axes) for name, x in inputs.items()}
            files = save(inputs, job.folder, f"{graph.way}-")
        file = str(job.folder / f"{graph.way}.onnx")
        graph.save(inputs, weights, file)
        yield OnnxFile(graph.way, file, files, graph.is_standard, graph.axes)


def model_files(case: Case, job: Job) -> Iterator[OnnxFile]:
    if case.op != "decode":
        plain = models.onnx_file(case)
        yield OnnxFile("plain", str(plain), job.inputs)
    if case.op == "minilm":
        fused = str(models.fused_minilm(plain))
        yield OnnxFile("fused", fused, job.inputs, is_standard=False)


def write(case: Case, part: str) -> Job:
    folder = WORK / "cases" / part / case.name
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    arrays = {name: values(case, name, random) for name in case.shapes}
    checkpoint = str(models.checkpoint(case)) if case.op in MODELS else ""
    job = Job(case, folder, save(arrays, folder), [], checkpoint)
    job.onnx.extend(
        model_files(case, job) if checkpoint else op_files(case, arrays, job)
    )
    return job


@contextmanager
def temporary(case: Case) -> Iterator[Job]:
    (WORK / "cases").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=WORK / "cases") as folder:
        yield write(case, Path(folder).name)
