"""The files of the `gpu` part's jobs. Its models are made while the first ops run."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Self

import numpy as np

from .. import jobs
from ..cases import Case
from ..jobs import Arrays, Job, OnnxFile
from .cases import SMALL, Sizes
from .findings import Findings

# A few threads make a model quickly enough, and leave the timed workers their cores.
MAKER_THREADS = "2"


def lacking(*packages: str) -> list[str]:
    return [package for package in packages if not find_spec(package)]


def weights_file(case: Case, folder: Path) -> Path:
    ending = "-bf16" if case.settings.get("bits") == 16 else ""
    return folder / "models" / f"{case.model}{ending}" / "model.safetensors"


def onnx_file(case: Case, folder: Path) -> Path | None:
    file = weights_file(case, folder).with_name(f"{case.dtype}.onnx")
    return None if case.op == "decode" else file


def in_f32(case: Case) -> Case:
    """The case whose result is the reference for a model in F16."""
    return replace(case, name=case.name.removesuffix("-f16"), dtype="float32")


def arrays(case: Case) -> Arrays:
    random = np.random.default_rng(0)
    found = {name: jobs.values(case, name, random) for name in case.shapes}
    return {
        k: v.astype(case.dtype) if v.dtype.kind == "f" else v for k, v in found.items()
    }


def is_useful(way: str, case: Case, sizes: Sizes) -> bool:
    """Written-out attention holds all its scores. `flattened` is the plain work again."""
    if way == "written-out":
        scores = prod(case.shapes["q"][:3]) * case.shapes["k"][2]
        return scores * np.dtype(case.dtype).itemsize <= 2 * sizes.operand
    return way != "flattened"


def op_files(job: Job, stored: Arrays, sizes: Sizes) -> list[OnnxFile]:
    """A weight that is stored in part becomes an input, so every graph is small."""
    case = job.case
    if case.op == "copy" or lacking("onnx"):
        return []
    from ..graphs import graphs

    weights = {x: stored[x] for x in case.weights if stored[x].shape == case.shapes[x]}
    inputs = {name: file for name, file in job.inputs.items() if name not in weights}
    files = []
    for graph in graphs(case):
        if is_useful(graph.way, case, sizes):
            zero = np.zeros((), case.dtype)
            shaped = {name: np.broadcast_to(zero, case.shapes[name]) for name in inputs}
            if graph.axes:
                shaped = {k: v.transpose(graph.axes) for k, v in shaped.items()}
            file = str(job.folder / f"{graph.way}.onnx")
            graph.save(shaped, weights, file)
            files.append(
                OnnxFile(graph.way, file, inputs, graph.is_standard, graph.axes)
            )
    return files


def write(case: Case, sizes: Sizes, root: Path, folder: Path) -> Job:
    """The job's own files go in `folder`, and its model is under `root`."""
    folder.mkdir(parents=True, exist_ok=True)
    if case.model:
        inputs, file = jobs.save(arrays(case), folder), onnx_file(case, root)
        onnx = [OnnxFile("ONNX", str(file), inputs)] if file else []
        checkpoint = str(weights_file(case, root).parent)
        return Job(case, folder, inputs, onnx, checkpoint, sizes.subset)
    most = sizes.stored_numbers
    shapes = {k: (most,) if prod(v) > most else v for k, v in case.shapes.items()}
    stored = arrays(replace(case, shapes=shapes))
    job = Job(case, folder, jobs.save(stored, folder), [], "", sizes.subset, True)
    return replace(job, onnx=op_files(job, stored, sizes))


class Makers:
    """One background process for each model, which makes its files in the cases' order."""

    def __init__(
        self, cases: list[Case], sizes: Sizes, root: Path, environment: dict[str, str]
    ):
        self.root = root
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.lacks: dict[str, list[str]] = {}
        self.shown_logs: set[str] = set()
        environment = environment | {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": MAKER_THREADS,
            "MKL_NUM_THREADS": MAKER_THREADS,
        }
        command = [sys.executable, "-m", "yardstick.gpu.make_models", str(root)]
        command.append("SMALL" if sizes == SMALL else "LARGE")
        for model in dict.fromkeys(case.model for case in cases if case.model):
            source = "torchvision" if model == "resnet50" else "transformers"
            self.lacks[model] = lacking("torch", "safetensors", "onnx", source)
            if not self.lacks[model]:
                own = [case for case in cases if case.model == model]
                names = [x.name for case in own for x in (in_f32(case), case)]
                with self.log(model).open("w") as log:
                    self.processes[model] = subprocess.Popen(
                        command + names, env=environment, stdout=log, stderr=log
                    )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()

    def log(self, model: str) -> Path:
        return self.root / f"{model}.log"

    def is_made(self, case: Case) -> bool:
        """A case's reference in F32 is made before it, so the last file tells."""
        last = onnx_file(case, self.root) or weights_file(case, self.root)
        return not case.model or last.exists()

    def is_making(self, case: Case) -> bool:
        process = self.processes.get(case.model)
        return bool(process and process.poll() is None and not self.is_made(case))

    def note_absence(self, case: Case, findings: Findings) -> None:
        """Says why a model that is no longer being made is not there."""
        doing = f"{case.name}: making its model"
        if lacks := self.lacks[case.model]:
            findings.omissions.append(f"{doing} needs {', '.join(lacks)}")
            return
        log = self.log(case.model).read_text()
        if case.model not in self.shown_logs:
            self.shown_logs.add(case.model)
            print(log, file=sys.stderr)
        status, last = self.processes[case.model].returncode, log.splitlines()[-1:]
        text = " ".join([f"{doing} ended with status {status}.", *last])
        # The model goes unchecked though the machine has all that it needs.
        findings.fail(text, is_ours=True)
