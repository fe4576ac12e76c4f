"""Fetches the models' weights and ONNX files, once."""

import warnings
from collections.abc import Callable
from pathlib import Path

from .cases import Case
from .options import WORK


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Creates `path` with `make` if it is absent. It appears only once it is complete."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_stem("unfinished")
        unfinished.unlink(missing_ok=True)
        make(unfinished)
        unfinished.rename(path)
    return path


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file)).resolve()


def fetch(repository: str, file: str, folder: Path) -> Path:
    def link(path: Path) -> None:
        path.symlink_to(download(repository, file))

    return made(folder / Path(file).name, link)


def checkpoint(case: Case) -> Path:
    """The folder that transformers, timm and wgtensor's examples all load."""
    widened = case.settings.get("bits") == 32
    folder = WORK / "models" / (Path(case.model).name + "-f32" * widened)
    fetch(case.model, "config.json", folder)
    if case.op != "resnet":
        fetch(case.model, "tokenizer.json", folder)
    if widened:
        made(folder / "model.safetensors", lambda path: widen(case.model, path))
    else:
        fetch(case.model, "model.safetensors", folder)
    return folder


def widen(repository: str, path: Path) -> None:
    from safetensors.torch import load_file, save_file

    weights = load_file(download(repository, "model.safetensors"))
    save_file({name: weight.float() for name, weight in weights.items()}, path)


def onnx_file(case: Case) -> Path:
    folder = checkpoint(case)
    if case.op == "minilm":
        return fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", folder)
    return made(folder / "model.onnx", lambda path: export_resnet(folder, path))


def export_resnet(folder: Path, path: Path) -> None:
    import timm
    import torch

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(1, 3, 224, 224),),
            str(path),
            input_names=["x"],
            output_names=["out"],
            dynamic_axes={"x": {0: "batch"}, "out": {0: "batch"}},
            dynamo=False,
        )


def fused_minilm(plain: Path) -> Path:
    """The model as ONNX Runtime's tool for transformers rewrites it."""

    def fuse(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(str(plain), "bert", num_heads=12, hidden_size=384)
        model.save_model_to_file(str(path))

    return made(plain.with_name("fused.onnx"), fuse)
