"""Each op as ONNX graphs. Where there are several ways to write one, all are tried."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper, save

from .cases import Case
from .jobs import Arrays

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)
# The `Attention` operator needs a later opset than the other graphs use.
OPSET, ATTENTION_OPSET = 20, 23


@dataclass(frozen=True)
class Graph:
    way: str
    nodes: list[NodeProto]
    constants: Arrays = field(default_factory=dict)
    # The axis order of this graph's inputs and of its result, if it is not the case's.
    axes: tuple[int, ...] | None = None
    opset: int = OPSET

    @property
    def is_standard(self) -> bool:
        return not any(node.domain for node in self.nodes)

    def save(self, inputs: Arrays, weights: Arrays, file: str) -> None:
        dtype = helper.np_dtype_to_tensor_dtype(next(iter(inputs.values())).dtype)

        def value(name: str, shape: tuple[int, ...] | None) -> Any:
            return helper.make_tensor_value_info(name, dtype, shape)

        constants = (weights | self.constants).items()
        graph = helper.make_graph(
            self.nodes,
            self.way,
            [value(name, array.shape) for name, array in inputs.items()],
            [value("out", None)],
            [numpy_helper.from_array(array, name) for name, array in constants],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [] if self.is_standard else [helper.make_opsetid("com.microsoft", 1)]
        save(helper.make_model(graph, opset_imports=opsets, ir_version=10), file)


def node(op: str, inputs: str, output: str = "out", **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs.split(), [output], **attributes)


def in_both_layouts(op: str, weights: str, **attributes: Any) -> list[Graph]:
    between_transposes = [
        node("Transpose", "x", "image", perm=CHANNELS_FIRST),
        node(op, f"image {weights}", "result", **attributes),
        node("Transpose", "result", perm=CHANNELS_LAST),
    ]
    return [
        Graph("channels-first", [node(op, f"x {weights}", **attributes)]),
        Graph("channels-last", between_transposes, axes=CHANNELS_LAST),
    ]


def attention(case: Case) -> list[Graph]:
    _, heads, _, width = case.shapes["q"]
    written_out = [
        node("Transpose", "k", "keys", perm=(0, 1, 3, 2)),
        node("Mul", "q scale", "scaled"),
        node("MatMul", "scaled keys", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares v"),
    ]
    own = [node("Reshape", f"{name} joined", f"{name}s") for name in "qkv"]
    own += [
        node("MultiHeadAttention", "qs ks vs", domain="com.microsoft", num_heads=heads)
    ]
    return [
        Graph("written-out", written_out, {"scale": np.array(width**-0.5, case.dtype)}),
        Graph("operator", [node("Attention", "q k v")], opset=ATTENTION_OPSET),
        Graph("multi-head", own, {"joined": np.array([0, 0, -1])}, axes=(0, 2, 1, 3)),
    ]


def repeated(steps: int, ops: list[tuple[str, str]]) -> list[NodeProto]:
    """Chains `ops` `steps` times. Each takes the previous result and its named input."""
    ops = ops * steps
    names = ["x", *(f"t{number}" for number in range(1, len(ops))), "out"]
    return [
        node(op, f"{names[number]} {other}", names[number + 1])
        for number, (op, other) in enumerate(ops)
    ]


def graphs(case: Case) -> list[Graph]:
    match case.op:
        case "matmul":
            nodes = [node("MatMul", "x w")]
        case "linear":
            nodes = [node("Gemm", "x w b", transB=1)]
        case "conv":
            _, per_group, kernel, _ = case.shapes["w"]
            return in_both_layouts(
                "Conv",
                "w b",
                group=case.shapes["x"][1] // per_group,
                pads=[kernel // 2] * 4,
                strides=[case.settings["stride"]] * 2,
            )
        case "max-pool":
            window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
            return in_both_layouts("MaxPool", "", **window)
        case "attention":
            return attention(case)
        case "softmax" | "exp":
            nodes = [node(case.op.title(), "x")]
        case "layer-norm":
            nodes = [node("LayerNormalization", "x w b")]
        case "gelu":
            nodes = repeated(1, [("Add", "b"), ("Gelu", ""), ("Add", "y")])
        case "sum":
            axes = {"axes": np.array([case.settings["axis"]])}
            return [Graph("plain", [node("ReduceSum", "x axes", keepdims=0)], axes)]
        case "transpose":
            flat = [
                node("Transpose", "x", "transposed"),
                node("Reshape", "transposed flat"),
            ]
            return [
                Graph("plain", [node("Transpose", "x")]),
                Graph("flattened", flat, {"flat": np.array([-1])}),
            ]
        case "add":
            nodes = [node("Add", "x y")]
        case "matmuls":
            nodes = repeated(case.settings["steps"], [("MatMul", "w")])
        case "chain":
            nodes = repeated(case.settings["steps"], [("Sub", "y"), ("Abs", "")])
        case _:
            raise ValueError(f"there is no graph for {case.op}")
    return [Graph("plain", nodes)]
