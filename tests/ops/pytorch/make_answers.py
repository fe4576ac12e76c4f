"""Writes answers.jsonl: PyTorch's results where its conventions are subtle.

Each line has an op, its options, the shapes of its inputs and the result. The inputs
come from `ramp`, which mod.rs repeats. Run it with no arguments; it needs torch.
"""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

Case = tuple[str, list[list[int]], dict[str, Any]]
BOTH = [False, True]


def ramp(shape: list[int], operand: int) -> torch.Tensor:
    i = torch.arange(math.prod(shape), dtype=torch.float64)
    return (((i * i * 7 + i * 37 + operand * 11) % 101 - 50) / 32).reshape(shape)


def cases() -> Iterator[Case]:
    for old, new in [([3, 7], [5, 3]), ([9, 2], [1, 5])]:
        image = [[1, 1, *old]]
        yield "interpolate", image, {"size": new, "mode": "nearest"}
        for mode, smooth, align in itertools.product(
            ["bilinear", "bicubic"], BOTH, BOTH
        ):
            flags = {"antialias": smooth, "align_corners": align}
            yield "interpolate", image, {"size": new, "mode": mode, **flags}

    for size, stride, padding in [([2, 3], [2, 2], [1, 1]), ([3, 1], [2, 3], [0, 0])]:
        for ceil_mode in BOTH:
            window = {"kernel_size": size, "stride": stride, "padding": padding}
            pool = {**window, "ceil_mode": ceil_mode}
            yield "max_pool2d", [[1, 1, 5, 6]], pool
            for counts in BOTH:
                yield (
                    "avg_pool2d",
                    [[1, 1, 5, 6]],
                    {**pool, "count_include_pad": counts},
                )

    conv = {"stride": [2, 3], "padding": [1, 2], "dilation": [2, 1], "groups": 2}
    yield "conv2d", [[1, 4, 5, 4], [6, 2, 2, 3], [6]], conv
    transposed = {**conv, "output_padding": [1, 2]}
    yield "conv_transpose2d", [[1, 4, 2, 2], [4, 2, 2, 3], [4]], transposed

    yield "group_norm", [[2, 6, 2], [6], [6]], {"num_groups": 2, "eps": 0.1}
    yield "batch_norm", [[2, 3, 2], [3], [3], [3], [3]], {"eps": 2.0}
    yield "layer_norm", [[2, 5], [5], [5]], {"eps": 0.1}
    yield "rms_norm", [[2, 5], [5]], {"eps": 0.1}
    yield "attention", [[1, 4, 2, 3], [1, 2, 5, 3], [1, 2, 5, 2], [2, 5]], {}
    for border in ["reflect", "replicate"]:
        yield "pad", [[1, 3, 3]], {"pad": [2, 1, 0, 2], "mode": border}


def answer(op: str, x: list[torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
    if op == "group_norm":
        return F.group_norm(x[0], weight=x[1], bias=x[2], **options)
    if op in ("layer_norm", "rms_norm"):
        x_last = [x[0], x[1].shape, *x[1:]]
        return torch.as_tensor(getattr(F, op)(*x_last, **options))
    if op == "attention":
        queries, keys = x[3].shape
        causal = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        mask = x[3].masked_fill(~causal, -math.inf)
        return F.scaled_dot_product_attention(x[0], x[1], x[2], mask, enable_gqa=True)
    return torch.as_tensor(getattr(F, op)(*x, **options))


def main() -> None:
    lines = []
    for op, shapes, options in cases():
        y = answer(op, [ramp(shape, n) for n, shape in enumerate(shapes)], options)
        values = [round(value, 10) for value in y.flatten().tolist()]
        case = {"op": op, "options": options, "inputs": shapes, "shape": list(y.shape)}
        lines.append(json.dumps({**case, "values": values}, separators=(",", ":")))
    Path(__file__).with_name("answers.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
