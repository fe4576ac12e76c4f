"""Writes the export suite, with inputs and ONNX Runtime's outputs, for exports.rs.

Each network of export_networks.py is exported by both of PyTorch's exporters, with a
fixed and with a free batch size, and each file is converted to F16 as well. A file
gets FOLDER/networks/NETWORK-EXPORTER-BATCH-DTYPE, laid out as by make_models.py. If the
exporter cannot make it, or ONNX Runtime cannot run it, that folder has only the reason,
in not-made.txt. FOLDER/smollm2-f16 gets a real language model, and its greedy tokens.

What is already there is skipped. The script needs what make_models.py does, and
torchvision.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from export_networks import NETWORKS
from make_models import EXPORTERS, Arrays, export, new_folder, session, write_cases
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import AutoModelForCausalLM, AutoTokenizer

import onnx

# The batch sizes that each kind of file is run with. It is exported with 2.
BATCHES = {"fixed": [2], "free": [1, 3]}
# Another input must move some output by this share of the largest one. That is several
# times the tolerance in exports.rs, so a run that ignores its input cannot pass.
LEAST_DEPENDENCE = 0.1
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24


def inputs(name: str, batch: int, seed: int = 0) -> Arrays:
    random = np.random.default_rng([batch, seed])
    return {key: make(random, batch) for key, make in NETWORKS[name].inputs.items()}


def call(module: torch.nn.Module, arrays: Arrays) -> Any:
    return module(*map(torch.from_numpy, arrays.values()))


@cache
def seeded(name: str) -> torch.nn.Module:
    """The network, with weights under which every layer matters to the output.

    The libraries start heads, biases and layer scales at or near zero, which would hide
    a fault in the layers behind them.
    """
    torch.manual_seed(0)
    module = NETWORKS[name].build().eval().requires_grad_(False)
    for key, weight in module.named_parameters():
        if weight.squeeze().dim() > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.normal_(0 if "bias" in key else 1, 0.1)

    # Batch norms take the statistics of one batch, so that deep stacks keep their scale.
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1.0
            # With most values past the activation's bend, rounding errors do not grow
            # from layer to layer, as they do in random networks but not in trained ones.
            layer.bias += 1
    call(module, inputs(name, 16))
    module.eval()

    first, second = (call(module, inputs(name, 2, seed)) for seed in range(2))
    dependence = (first - second).abs().max() / first.abs().max()
    if not dependence >= LEAST_DEPENDENCE:
        raise ValueError(f"another input moves {name}'s output by only {dependence}")
    return module


def convert_to_f16(source: Path, path: Path) -> None:
    if not source.exists():
        raise FileNotFoundError("there is no F32 file to convert")
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def write_file(
    folder: Path, write: Callable[[Path], None], cases: list[Arrays]
) -> None:
    with new_folder(folder) as unfinished:
        model, stage = unfinished / "model.onnx", "it could not be written"
        try:
            write(model)
            stage = "ONNX Runtime cannot run it"
            write_cases(session(model, optimize=False), cases, unfinished)
        except Exception as error:  # noqa: BLE001 - These tools raise many types.
            while error.__cause__ is not None:
                error = error.__cause__
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            (unfinished / "not-made.txt").write_text(f"{stage}: {reason}")


def write_network(root: Path, name: str, exporter: str, batch: str) -> None:
    f32, f16 = (root / f"{name}-{exporter}-{batch}-{bits}" for bits in ["f32", "f16"])
    cases = [inputs(name, size) for size in BATCHES[batch]]
    if not f32.exists():
        axes = {0: "batch"} if batch == "free" else {}
        sample = inputs(name, 2, seed=1)
        write = partial(export, seeded(name), sample, axes, EXPORTERS[exporter])
        write_file(f32, write, cases)
    if not f16.exists():
        write_file(f16, partial(convert_to_f16, f32 / "model.onnx"), cases)


class NextToken(torch.nn.Module):
    """SmolLM2's logits for the token after `ids`."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.model(ids, mask, use_cache=False, logits_to_keep=1).logits


def write_smollm2(folder: Path) -> None:
    def feed(ids: list[int]) -> Arrays:
        row = np.array([ids], np.int64)
        return {"input_ids": row, "attention_mask": np.ones_like(row)}

    prompt = AutoTokenizer.from_pretrained(SMOLLM2).encode("The Eiffel Tower is")
    model = folder / "model.onnx"
    export(NextToken(), feed(prompt), {1: "length"}, False, model)
    convert_to_f16(model, model)
    runtime, ids = session(model, optimize=False), list(prompt)
    for _ in range(NEW_TOKENS):
        ids.append(int(runtime.run(None, feed(ids))[0].argmax()))
    np.save(folder / "prompt.npy", np.array(prompt, np.int64))
    np.save(folder / "tokens.npy", np.array(ids[len(prompt) :], np.int64))


def write_exports(root: Path) -> None:
    for exporter, batch, name in itertools.product(EXPORTERS, BATCHES, NETWORKS):
        write_network(root / "networks", name, exporter, batch)
    if not (root / "smollm2-f16").exists():
        with new_folder(root / "smollm2-f16") as unfinished:
            write_smollm2(unfinished)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_exports(parser.parse_args().folder)
