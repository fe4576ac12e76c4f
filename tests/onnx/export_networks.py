"""The networks of the export suite: one tiny configuration of each family.

make_exports.py replaces their weights, so nothing is downloaded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
import transformers
from timm.models.mlp_mixer import SpatialGatingBlock
from torchvision import models
from torchvision.models import convnext, mobilenetv3, regnet, swin_transformer
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import deeplabv3, lraspp
from torchvision.models.video import resnet as video

# Makes one input from a source of random numbers and a batch size.
Input = Callable[[np.random.Generator, int], np.ndarray]

VOCABULARY = 64
LENGTH = 10


@dataclass
class Network:
    build: Callable[[], torch.nn.Module]
    inputs: dict[str, Input]


def floats(*shape: int) -> Input:
    """Noise, with a gain for each sample and an offset for each of its channels.

    Pooling would average plain noise to nearly the same output for every input.
    """

    def make(random: np.random.Generator, batch: int) -> np.ndarray:
        ones = (1,) * (len(shape) - 1)
        gain = random.uniform(0.5, 1.5, (batch, 1, *ones))
        offset = random.standard_normal((batch, shape[0], *ones))
        noise = random.standard_normal((batch, *shape))
        return (gain * noise + offset / 2).astype(np.float32)

    return make


def ids(length: int) -> Input:
    return lambda random, batch: random.integers(3, VOCABULARY, (batch, length))


def mask(_: np.random.Generator, batch: int) -> np.ndarray:
    """An attention mask in which each row ends in more padding than the one before."""
    return (np.arange(LENGTH) < LENGTH - np.arange(batch)[:, None] % 4).astype(np.int64)


TEXT: dict[str, Input] = {"input_ids": ids(LENGTH), "attention_mask": mask}


class FirstOutput(torch.nn.Module):
    """Wraps a transformers model so that it takes and returns plain tensors."""

    def __init__(self, model: torch.nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *tensors: torch.Tensor) -> Any:
        outputs = self.model(**dict(zip(self.keywords, tensors, strict=True)))
        return next(iter(outputs.values()))


def vision(build: Callable[..., torch.nn.Module], size: int = 32) -> Network:
    return Network(partial(build, num_classes=10), {"pixels": floats(3, size, size)})


def from_timm(name: str, size: int = 32, **options: Any) -> Network:
    return vision(partial(timm.create_model, name, **options), size)


def from_transformers(name: str, inputs: dict[str, Input], **options: Any) -> Network:
    def build() -> torch.nn.Module:
        model = getattr(transformers, name)
        config = model.config_class(**options)
        config.use_cache = False
        return FirstOutput(model(config), list(inputs))

    return Network(build, inputs)


LAYER: dict[str, Any] = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TOKENS: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER_DECODER: dict[str, Any] = TOKENS | {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
}


def text(name: str, **options: Any) -> Network:
    options = LAYER | TOKENS | {"max_position_embeddings": 32} | options
    return from_transformers(name, TEXT, **options)


def image(name: str, size: int = 32, **options: Any) -> Network:
    inputs = {"pixel_values": floats(3, size, size)}
    return from_transformers(name, inputs, image_size=size, **options)


def mobilenet_v3(num_classes: int) -> torch.nn.Module:
    block = partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [block(16, 3, 16, 16, True, "RE", 2), block(16, 5, 48, 16, True, "HS", 1)]
    return models.MobileNetV3(blocks, 32, num_classes=num_classes)


def deeplab(num_classes: int) -> torch.nn.Module:
    backbone = IntermediateLayerGetter(mobilenet_v3(1).features, {"1": "out"})
    head = deeplabv3.ASPP(16, [2, 4], num_classes)
    return FirstOutput(deeplabv3.DeepLabV3(backbone, head), ["x"])


def lr_aspp(num_classes: int) -> torch.nn.Module:
    layers = {"0": "low", "2": "high"}
    backbone = IntermediateLayerGetter(mobilenet_v3(1).features, layers)
    return FirstOutput(lraspp.LRASPP(backbone, 16, 16, num_classes, 16), ["input"])


def r2plus1d() -> torch.nn.Module:
    block = video.BasicBlock(64, 64, video.Conv2Plus1D)
    return torch.nn.Sequential(video.R2Plus1dStem(), block)


# An image of 40 pixels has 10 patches a side, so the windows of 4 need padding.
swin = partial(models.SwinTransformer, [4, 4], 16, window_size=[4, 4])
CONVNEXT = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
REGNET = regnet.BlockParams([1, 1], [16, 32], [8, 8], [1.0, 1.0], [2, 2], 0.25)

TORCHVISION = {
    "swin": vision(partial(swin, [2, 1], [2, 2]), 40),
    "swin_v2": vision(
        partial(swin, [2], [2], block=swin_transformer.SwinTransformerBlockV2), 40
    ),
    "vit": vision(partial(models.VisionTransformer, 32, 8, 1, 2, 32, 48)),
    "maxvit": vision(partial(models.MaxVit, (32, 32), 8, 4, [16], [1], 8, 0.0)),
    "convnext": vision(partial(models.ConvNeXt, CONVNEXT)),
    "mobilenet_v3": vision(mobilenet_v3),
    "shufflenet_v2": vision(
        partial(models.ShuffleNetV2, [2, 1, 1], [8, 16, 32, 32, 32]), 64
    ),
    "squeezenet": Network(
        lambda: models.squeezenet1_1().features[:6], {"pixels": floats(3, 30, 30)}
    ),
    "densenet": vision(partial(models.DenseNet, 8, (2, 1), 16)),
    "regnet": vision(partial(models.RegNet, REGNET, stem_width=8)),
    "deeplab_v3": vision(deeplab, 30),
    "lr_aspp": vision(lr_aspp, 30),
    "r2plus1d": Network(r2plus1d, {"frames": floats(3, 3, 12, 12)}),
}

PATCHES: dict[str, Any] = {"img_size": 32, "patch_size": 8, "embed_dim": 32}
BLOCK: dict[str, Any] = PATCHES | {"depth": 1, "num_heads": 2}
mixer = partial(timm.models.MlpMixer, num_blocks=1, **PATCHES)

TIMM = {
    "tf_efficientnet_lite0": from_timm("tf_efficientnet_lite0", 64),
    "resnet": from_timm("test_resnet", 64),
    "resnest": from_timm("resnest14d", 64, channels=(8, 8, 16, 16)),
    "nfnet": from_timm("test_nfnet", 64),
    "beit": from_timm("beit_base_patch16_224", **BLOCK),
    "eva02": from_timm("eva02_tiny_patch14_224", **BLOCK),
    "xcit": from_timm("xcit_nano_12_p8_224", cls_attn_layers=1, **BLOCK),
    "cait": from_timm("cait_xxs24_224", depth_token_only=1, **BLOCK),
    "mlp_mixer": vision(mixer),
    "gmlp": vision(
        partial(
            mixer,
            mlp_ratio=2,
            block_layer=SpatialGatingBlock,
            mlp_layer=timm.layers.GatedMlp,
        )
    ),
    "poolformer": vision(partial(timm.models.MetaFormer, depths=[1, 1], dims=[8, 16])),
    "convmixer": vision(partial(timm.models.ConvMixer, 16, 2, 4, 4)),
    "focalnet": vision(partial(timm.models.FocalNet, embed_dim=16, depths=(1,))),
}

DECODED: dict[str, Input] = {"decoder_input_ids": ids(5)}

TRANSFORMERS = {
    "mobilenet_v2": image("MobileNetV2Model", 64, depth_multiplier=0.25),
    "dinov2": image("Dinov2Model", patch_size=8, **LAYER),
    "clip": image("CLIPVisionModel", patch_size=8, **LAYER),
    "segformer": image(
        "SegformerForSemanticSegmentation",
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
    ),
    "bert": text("BertModel"),
    "roberta": text("RobertaModel"),
    "mpnet": text("MPNetModel"),
    "deberta_v2": text(
        "DebertaV2Model",
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    "modernbert": text(
        "ModernBertModel",
        num_hidden_layers=2,
        local_attention=4,
        cls_token_id=1,
        sep_token_id=2,
    ),
    "convbert": text("ConvBertModel", embedding_size=32, conv_kernel_size=3),
    "gpt2": text("GPT2LMHeadModel"),
    "gpt_neox": text("GPTNeoXForCausalLM"),
    "llama": text("LlamaForCausalLM", num_key_value_heads=2),
    "qwen3": text("Qwen3ForCausalLM", num_key_value_heads=2, head_dim=8),
    "gemma2": text(
        "Gemma2ForCausalLM", num_key_value_heads=2, head_dim=8, sliding_window=4
    ),
    "opt": text("OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=32),
    "bloom": text("BloomForCausalLM"),
    "t5": from_transformers(
        "T5Model",
        TEXT | DECODED,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=2,
        **TOKENS,
    ),
    "bart": from_transformers(
        "BartModel", TEXT | DECODED, max_position_embeddings=32, **ENCODER_DECODER
    ),
    "whisper": from_transformers(
        "WhisperModel",
        {"input_features": floats(8, 24)} | DECODED,
        num_mel_bins=8,
        max_source_positions=12,
        max_target_positions=16,
        **ENCODER_DECODER,
    ),
    "wav2vec2": from_transformers(
        "Wav2Vec2Model",
        {"input_values": floats(200)},
        conv_dim=(16, 16),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        **LAYER,
    ),
}

LIBRARIES = {"torchvision": TORCHVISION, "timm": TIMM, "transformers": TRANSFORMERS}
NETWORKS = {
    f"{library}_{name}": network
    for library, networks in LIBRARIES.items()
    for name, network in networks.items()
}
