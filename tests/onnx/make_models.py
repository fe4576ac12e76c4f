"""Writes real ONNX models, with inputs and ONNX Runtime's outputs, for the tests.

Each model gets FOLDER/NAME/model.onnx, and FOLDER/NAME/SIZE/{inputs,outputs}/*.npy for
each size. A model that is already there is skipped. With --stored, the script rewrites
the small MiniLM cases in expected/ instead.

Needs torch, transformers, timm, onnx, onnxscript and onnxruntime. The weights come from
the Hugging Face hub.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

Arrays = dict[str, np.ndarray]

EXPECTED = Path(__file__).parent / "expected"
EXPORTERS = {"torchscript": False, "dynamo": True}
MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_FILES = {
    "minilm": "onnx/model.onnx",
    "minilm-quantized": "onnx/model_quantized.onnx",
}


def tokens(batch: int, length: int) -> Arrays:
    """Seeded token ids. Each row after the first ends in more padding."""
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < length - 2 * np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def sentences(batch: int, length: int) -> Arrays:
    return tokens(batch, length) | {
        "token_type_ids": np.zeros((batch, length), np.int64)
    }


def minilm_cases(name: str, sizes: list[tuple[int, int]]) -> list[Arrays]:
    """The inputs. The quantised model gets more, since its error varies with them."""
    more = [(1, 3), (1, 4), (1, 5)] if name.endswith("quantized") else []
    return [sentences(*size) for size in sizes + more]


def images(batch: int, height: int, width: int) -> Arrays:
    shape = batch, 3, height, width
    return {"pixels": np.random.default_rng(height).standard_normal(shape, np.float32)}


class Logits(torch.nn.Module):
    """Wraps distilgpt2 to take and return plain tensors, as the exporters need."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def export(
    module: torch.nn.Module,
    sample: Arrays,
    axes: dict[int, str],
    dynamo: bool,
    path: Path,
) -> None:
    """Exports with these `axes` of every input dynamic."""
    tensors = tuple(torch.from_numpy(array) for array in sample.values())
    shapes = torch.export.ShapesCollection()
    for tensor in tensors:
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    dynamic: dict[str, Any] = (
        {"dynamic_shapes": shapes.dynamic_shapes(module, tensors)}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(sample, axes)}
    )
    torch.onnx.export(
        module.eval(),
        tensors,
        path,
        input_names=list(sample),
        output_names=["logits"],
        dynamo=dynamo,
        verbose=False,
        **dynamic,
    )


def export_resnet(dynamo: bool, path: Path) -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    axes = {0: "batch", 2: "height", 3: "width"}
    export(model, images(2, 96, 128), axes, dynamo, path)


def export_gpt2(dynamo: bool, path: Path) -> None:
    export(Logits(), tokens(2, 6), {0: "batch", 1: "length"}, dynamo, path)


def download_minilm(file: str, path: Path) -> None:
    shutil.copyfile(hf_hub_download(MINILM, file), path)


def session(model: Path | str, optimize: bool = True) -> onnxruntime.InferenceSession:
    """ONNX Runtime's optimiser fails on many files that its own F16 converter wrote."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if not optimize:
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def write_cases(
    runtime: onnxruntime.InferenceSession, cases: list[Arrays], folder: Path
) -> None:
    names = [output.name for output in runtime.get_outputs()]
    for inputs in cases:
        size = "x".join(map(str, next(iter(inputs.values())).shape))
        outputs = dict(zip(names, runtime.run(names, inputs), strict=True))
        for kind, arrays in {"inputs": inputs, "outputs": outputs}.items():
            (folder / size / kind).mkdir(parents=True, exist_ok=True)
            for name, array in arrays.items():
                np.save(folder / size / kind / f"{name}.npy", array)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A run that is interrupted must not leave what looks like a finished folder."""
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    yield unfinished
    unfinished.rename(folder)


def write_model(
    folder: Path, write: Callable[[Path], None], cases: list[Arrays]
) -> None:
    if folder.exists():
        return
    with new_folder(folder) as unfinished:
        write(unfinished / "model.onnx")
        write_cases(session(unfinished / "model.onnx"), cases, unfinished)


def write_models(root: Path) -> None:
    for name, file in MINILM_FILES.items():
        cases = minilm_cases(name, [(1, 11), (3, 37)])
        write_model(root / name, partial(download_minilm, file), cases)
    for exporter, dynamo in EXPORTERS.items():
        cases = [images(1, 64, 64), images(2, 75, 50)]
        write_model(
            root / f"resnet50-{exporter}", partial(export_resnet, dynamo), cases
        )
        cases = [tokens(1, 5), tokens(3, 12)]
        write_model(
            root / f"distilgpt2-{exporter}", partial(export_gpt2, dynamo), cases
        )


def write_stored() -> None:
    for name, file in MINILM_FILES.items():
        cases = minilm_cases(name, [(1, 7), (2, 5)])
        write_cases(session(hf_hub_download(MINILM, file)), cases, EXPECTED / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("folder", nargs="?", type=Path)
    choice.add_argument("--stored", action="store_true")
    arguments = parser.parse_args()
    if arguments.stored:
        write_stored()
    else:
        write_models(arguments.folder)
