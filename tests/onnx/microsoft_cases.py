"""Single nodes of ONNX Runtime's own operators, with seeded inputs. `make_cases.py` takes their answers from it."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from seeded_cases import BOTH, Array, Case, Cases, floats, ints, node, normal, whole


def contrib(operator: str, *inputs: Array | None, **attributes: Any) -> Case:
    return node(f"com.microsoft.{operator}", 17, *inputs, **attributes)


def small(values: Any) -> Array:
    return np.array(values, "i4")


def layers() -> Cases:
    x = normal(2, 3, 8)
    yield from (
        contrib("Gelu", x),
        contrib("BiasGelu", x, normal(8)),
        contrib("QuickGelu", x, alpha=1.0),
    )
    yield from (
        contrib("FastGelu", x),
        contrib("FastGelu", x, normal(8)),
        contrib("QuickGelu", x),
    )
    yield node(
        "SimplifiedLayerNormalization",
        17,
        floats([[1, 7]]),
        floats([1, 2]),
        epsilon=0.0,
    )
    yield node("SimplifiedLayerNormalization", 17, x, normal(3, 8), axis=1, outputs=2)
    for skip, bias in product([normal(2, 3, 8), normal(3, 8)], [None, normal(8)]):
        centred = contrib(
            "SkipLayerNormalization",
            x,
            skip,
            normal(8),
            normal(8),
            bias,
            outputs=4,
            epsilon=0.1,
        )
        simplified = contrib(
            "SkipSimplifiedLayerNormalization", x, skip, normal(8), bias, outputs=4
        )
        yield from (
            replace(case, omitted_outputs=(1, 2)) for case in [centred, simplified]
        )
    tokens, segments = whole(0, 9, 2, 3, dtype="i4"), whole(0, 2, 2, 3, dtype="i4")
    tables, norm = (normal(9, 8), normal(5, 8)), (normal(8), normal(8))
    mask = small([[1, 1, 0], [1, 1, 1]])
    yield contrib(
        "EmbedLayerNormalization",
        tokens,
        segments,
        *tables,
        normal(2, 8),
        *norm,
        mask,
        outputs=3,
    )
    yield contrib(
        "EmbedLayerNormalization",
        tokens,
        None,
        *tables,
        None,
        *norm,
        None,
        small([[4, 0, 2]]),
        outputs=2,
    )
    conv = normal(1, 4, 5, 5), normal(6, 2, 3, 3), normal(6)
    for name, parameters in [
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.1]),
        ("Clip", [0.0, 2.0]),
        ("HardSigmoid", [0.2, 0.4]),
    ]:
        options: dict[str, Any] = {"activation": name} | (
            {"activation_params": parameters} if parameters else {}
        )
        yield contrib(
            "FusedConv", *conv, normal(1, 6, 2, 2), group=2, strides=[2, 2], **options
        )
    for a, b, batch_a, batch_b in product(BOTH, repeat=4):
        flags: dict[str, Any] = {
            "transA": a,
            "transB": b,
            "transBatchA": batch_a,
            "transBatchB": batch_b,
        }
        yield contrib(
            "FusedMatMul",
            normal(3, 3, 3, 3),
            normal(3, 3, 3, 3),
            alpha=0.5 + a / 2,
            **flags,
        )


def attention() -> Cases:
    x, weights, bias = normal(2, 3, 5), normal(5, 24) / 2, normal(24)
    masks = [
        None,
        small([2, 3]),
        small([3, 2, 1, 0]),
        small([[1, 1, 0], [1, 0, 1]]),
        small(np.tril(np.ones((2, 3, 3)))),
    ]
    for mask in masks:
        yield contrib("Attention", x, weights, bias, mask, num_heads=2)
        yield contrib(
            "Attention",
            x,
            weights,
            bias,
            mask,
            None,
            normal(1, 2, 3, 3),
            num_heads=2,
            mask_filter_value=-2.0,
        )
    yield contrib(
        "Attention",
        x,
        normal(5, 22),
        normal(22),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 6],
        scale=0.1,
    )
    for causal in BOTH:
        past = small([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]]), normal(2, 2, 2, 2, 4)
        yield contrib(
            "Attention",
            x,
            weights,
            bias,
            *past,
            num_heads=2,
            unidirectional=causal,
            outputs=2,
        )
        step = (
            normal(2, 3, 8),
            normal(2, 3, 8),
            normal(2, 3, 8),
            bias,
            None,
            None,
            normal(2, 2, 2, 4),
            normal(2, 2, 2, 4),
        )
        yield contrib(
            "MultiHeadAttention", *step, num_heads=2, unidirectional=causal, outputs=3
        )
    q, k, v = normal(2, 3, 8), normal(2, 4, 8), normal(2, 4, 6)
    for mask in [None, small([4, 2]), small([[1, 1, 0, 1], [0, 1, 1, 1]])]:
        yield contrib(
            "MultiHeadAttention",
            q,
            k,
            v,
            normal(22),
            mask,
            normal(2, 1, 3, 4),
            num_heads=2,
            scale=0.7,
        )
    yield contrib(
        "MultiHeadAttention",
        q,
        normal(2, 2, 4, 4),
        normal(2, 2, 4, 4),
        bias,
        num_heads=2,
    )
    for interleaved, ids in product(BOTH, [ints([4]), whole(0, 9, 2, 3)]):
        yield contrib(
            "RotaryEmbedding",
            normal(2, 3, 16),
            ids,
            normal(9, 4),
            normal(9, 4),
            interleaved=interleaved,
        )
        partial: dict[str, Any] = {
            "num_heads": 2,
            "rotary_embedding_dim": 4,
            "interleaved": interleaved,
        }
        yield contrib(
            "RotaryEmbedding",
            normal(2, 2, 3, 8),
            ids,
            normal(9, 2),
            normal(9, 2),
            **partial,
        )


def grouped_query() -> Cases:
    """A prompt, a later token, tokens at unequal lengths in a longer cache, and a second prompt."""
    for tokens, cached, lengths in [
        (4, 0, [4, 4]),
        (1, 5, [6, 6]),
        (1, 9, [3, 7]),
        (3, 4, [7]),
    ]:
        batch, total = len(lengths), max(lengths)
        new = (
            normal(batch, tokens, 64),
            normal(batch, tokens, 32),
            normal(batch, tokens, 32),
        )
        past = normal(batch, 2, cached, 16), normal(batch, 2, cached, 16)
        rest = *past, small(lengths) - 1, small(total)
        heads: dict[str, Any] = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
        variants: list[dict[str, Any]] = [
            {},
            {"local_window_size": 2},
            {"softcap": 1.5},
            {"smooth_softmax": 1},
        ]
        yield from (
            contrib("GroupQueryAttention", *new, *rest, **heads, **variant)
            for variant in variants
        )
        yield contrib(
            "GroupQueryAttention",
            normal(batch, tokens, 128),
            None,
            None,
            *rest,
            scale=0.1,
            **heads,
        )
        angles = normal(12, 8), normal(12, 8)
        for interleaved in BOTH:
            yield contrib(
                "GroupQueryAttention",
                *new,
                *rest,
                *angles,
                do_rotary=1,
                rotary_interleaved=interleaved,
                **heads,
            )
        extras = whole(0, 9, batch, tokens), normal(batch, 1, tokens, total), normal(4)
        yield contrib(
            "GroupQueryAttention", *new, *rest, *angles, *extras, do_rotary=1, **heads
        )


def all_cases() -> Cases:
    for family in [layers, attention, grouped_query]:
        yield from family()
