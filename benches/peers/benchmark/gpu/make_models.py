"""Makes one model's files with random weights, with no network.

`files.py` runs it as `python -m benchmark.gpu.make_models FOLDER SIZES CASE...`.
"""

import json
import sys
import warnings
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..cases import Case
from ..models import made
from . import cases, files, networks

# all-MiniLM-L6-v2's config.json, where it differs from BERT's defaults.
MINILM = {
    "model_type": "bert",
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "num_hidden_layers": 6,
}
OPSET = 17


def random_like(name: str, tensor: Tensor) -> Tensor:
    """Random weights that keep activations near 1, which is well within F16's range.

    A library's own initialisation would leave the biases at 0, so a check would not
    notice one that is ignored.
    """
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    noise = torch.randn(tensor.shape)
    if tensor.ndim > 1:
        return noise * prod(tensor.shape[1:]) ** -0.5
    return noise * 0.1 + name.endswith(("weight", "running_var"))


def config(case: Case, sizes: cases.Sizes) -> dict[str, Any]:
    if case.op == "minilm":
        return MINILM
    layers, vocabulary = sizes.smollm2_layers, sizes.smollm2_vocabulary
    return cases.SMOLLM2 | {"num_hidden_layers": layers, "vocab_size": vocabulary}


def write_checkpoint(case: Case, sizes: cases.Sizes, weights: Path) -> None:
    """Writes a checkpoint that both transformers and wgtensor's examples can load."""
    if case.op == "resnet":
        model = networks.empty_resnet50()
    else:
        import tokenizers
        import transformers

        folder = weights.parent
        (folder / "config.json").write_text(json.dumps(config(case, sizes)))
        # The example loads a tokenizer, though the cases bring their own tokens.
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{folder}/tokenizer.json")
        kind = "AutoModel" if case.op == "minilm" else "AutoModelForCausalLM"
        settings = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            model = getattr(transformers, kind).from_config(settings)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if case.settings.get("bits") == 16 else None
    tensors = {
        name: random_like(name, tensor).to(dtype=dtype)
        for name, tensor in model.state_dict().items()
        # The output weight is tied to the embeddings, so it is not stored.
        if name != "lm_head.weight"
    }
    save_file(tensors, weights, metadata={"format": "pt"})


def export(case: Case, checkpoint: Path, file: Path) -> None:
    """Exports the model to ONNX, with a dynamic batch size.

    Tracing uses a batch of 2, because an axis of 1 could be mistaken for a broadcast.
    """
    shapes = {name: (2, *shape[1:]) for name, shape in case.shapes.items()}
    arrays = files.arrays(replace(case, shapes=shapes))
    network = networks.load(case.op, str(checkpoint), getattr(torch, case.dtype))
    if case.op != "resnet":
        # The exporter gives SDPA an F32 mask, which makes an F16 graph invalid.
        network.model.set_attn_implementation("eager")
    torch.onnx.export(
        network,
        tuple(map(torch.from_numpy, arrays.values())),
        str(file),
        input_names=list(shapes),
        output_names=["out"],
        dynamic_axes={name: {0: "batch"} for name in [*shapes, "out"]},
        opset_version=OPSET,
        dynamo=False,
    )


def main(folder: str, size_name: str, *names: str) -> None:
    sizes = getattr(cases, size_name)
    by_name = {case.name: case for case in cases.in_order(sizes)}
    for case in (by_name[name] for name in names):
        weights = files.weights_file(case, Path(folder))
        made(weights, partial(write_checkpoint, case, sizes))
        if file := files.onnx_file(case, Path(folder)):
            made(file, partial(export, case, weights.parent))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with torch.no_grad():
        main(*sys.argv[1:])
