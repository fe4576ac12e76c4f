"""The three models as PyTorch modules, which are both timed and exported to ONNX."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..peers.pytorch import pretrained


class MiniLm(nn.Module):  # type: ignore[misc]
    """Maps tokens to one vector for each token."""

    def __init__(self, model: Any):
        super().__init__()
        model.pooler = None
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        output = self.model(input_ids=tokens, attention_mask=mask, token_type_ids=types)
        return output.last_hidden_state


class Step(nn.Module):  # type: ignore[misc]
    """Maps a token and the KV cache (keys, values, keys, ... by layer) to the logits."""

    def __init__(self, model: Any):
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, *past: Tensor) -> Tensor:
        from transformers import DynamicCache, DynamicLayer

        # The cache's constructor would copy the past, which a decoding loop never does.
        cache = DynamicCache()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            layer = DynamicLayer()
            layer.keys, layer.values, layer.is_initialized = keys, values, True
            cache.layers.append(layer)
        return self.model(tokens, past_key_values=cache, use_cache=True).logits


def empty_resnet50() -> Any:
    from torchvision.models import resnet50

    with torch.device("meta"):
        return resnet50()


def load(op: str, checkpoint: str, dtype: torch.dtype) -> Any:
    """The model of a case with this op, on the CPU. It takes the case's inputs."""
    if op == "minilm":
        return MiniLm(pretrained("AutoModel", checkpoint, dtype)).eval()
    if op in ("step", "decode"):
        return Step(pretrained("AutoModelForCausalLM", checkpoint, dtype)).eval()
    from safetensors.torch import load_file

    model = empty_resnet50()
    model.load_state_dict(load_file(Path(checkpoint, "model.safetensors")), assign=True)
    return model.to(dtype).eval()
