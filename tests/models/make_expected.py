"""Writes PyTorch's answers for the model tests into expected/.

Needs torch, transformers, timm and pillow. The models come from the Hugging Face hub.
"""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.data.transforms_factory import create_transform
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

EXPECTED = Path(__file__).parent / "expected"

SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "Hi",
    (
        "The compiler rejected the program because a borrowed value did not live long "
        "enough, so she moved the vector into the closure and built it again."
    ),
    "Crème brûlée costs €7.50 in Zürich; 東京 is dearer.",
]
PROMPT = "Explain why the sky is blue."
NEW_TOKENS = 32
# The files keep every 64th logit and every 13th row and column, so that they stay
# small. The Rust tests have the same numbers.
LOGIT_STEP = 64
PIXEL_STEP = 13


def write_json(name: str, contents: dict[str, Any]) -> None:
    lines = [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in contents.items()]
    (EXPECTED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_minilm() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(name).eval()(**batch).last_hidden_state
    mask = batch["attention_mask"].unsqueeze(-1)
    embeddings = torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))
    write_json("minilm.json", {"sentences": SENTENCES})
    save_file({"embeddings": embeddings}, EXPECTED / "minilm.safetensors")


def pattern(height: int, width: int) -> torch.Tensor:
    """Rings, ramps and sharp edges, as [height, width, 3] bytes. See resnet.rs."""
    axes = torch.arange(height), torch.arange(width), torch.arange(3)
    y, x, channel = torch.meshgrid(*axes, indexing="ij")
    value = (x * x + 2 * y * y) // (48 + 16 * channel) + (x // 20 + y // 30) % 2 * 90
    return (value % 256).to(torch.uint8)


def write_resnet() -> None:
    model: Any = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    pixels = pattern(224, 224).permute(2, 0, 1).unsqueeze(0)
    tensors = {"logits": model((pixels.float() - 128) / 64)}
    keys = "input_size", "interpolation", "crop_pct", "mean", "std"
    transform = create_transform(**{key: model.pretrained_cfg[key] for key in keys})
    for name, size in {"landscape": (375, 500), "small_portrait": (150, 97)}.items():
        prepared = transform(Image.fromarray(pattern(*size).numpy()))
        tensors[name] = prepared[None, :, ::PIXEL_STEP, ::PIXEL_STEP].contiguous()
    save_file(tensors, EXPECTED / "resnet.safetensors")


def write_smollm2() -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": PROMPT}]
    batch = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(
        **batch,
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt_tokens = batch["input_ids"][0].tolist()
    tokens = output.sequences[0, len(prompt_tokens) :].tolist()
    assert len(tokens) == NEW_TOKENS, "the reply ended early"
    logits = torch.cat(output.logits)
    best = logits.topk(2).values
    assert (best[:, 0] - best[:, 1]).min() > 0.01, "rounding could break a near tie"
    contents = {"prompt": PROMPT, "prompt_tokens": prompt_tokens, "tokens": tokens}
    write_json("smollm2.json", contents)
    first_two = logits[:2, ::LOGIT_STEP].contiguous()
    save_file({"logits": first_two}, EXPECTED / "smollm2.safetensors")


if __name__ == "__main__":
    EXPECTED.mkdir(exist_ok=True)
    with torch.no_grad():
        write_minilm()
        write_resnet()
        write_smollm2()
