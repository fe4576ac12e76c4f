"""Writes the cases for the `node_cases` test: `make_cases.py FOLDER`, then set WGTENSOR_TEST_ONNX_NODE to FOLDER.

They are ONNX's own node cases for the operators of docs/onnx.md, and seeded ones for older opsets, other dtypes and
combinations of attributes, whose answers come from ONNX Runtime or from `onnx.reference`.
It needs onnx 1.22, the last release that ships its cases, and onnxruntime. CI runs it with Debian 12's Python 3.11.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import microsoft_cases
import numpy as np
import onnxruntime
from onnx.reference import ReferenceEvaluator
from seeded_cases import Array, Case, all_cases

import onnx
from onnx import TensorProto, helper, numpy_helper

# BF16 is left out, since an npy file cannot hold it.
DTYPES = {
    getattr(TensorProto, name)
    for name in [
        "FLOAT",
        "FLOAT16",
        "DOUBLE",
        "INT32",
        "UINT32",
        "INT64",
        "UINT8",
        "INT8",
        "BOOL",
    ]
}
# Their answers are one draw of NumPy's random numbers.
RANDOM = re.compile(r"test_training_dropout(?!_zero_ratio)|test_bernoulli")


def write(
    folder: Path, model: onnx.ModelProto, inputs: list[Array], outputs: list[Array]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for stem, arrays in [("input", inputs), ("output", outputs)]:
        for index, array in enumerate(arrays):
            np.save(folder / f"{stem}_{index}.npy", array)


def nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def is_in_scope(model: onnx.ModelProto, operators: set[str]) -> bool:
    graph = model.graph
    dtypes = {
        value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]
    }
    return (
        dtypes <= DTYPES
        and all(node.op_type in operators and not node.domain for node in nodes(graph))
        and all(
            opset.domain or 7 <= opset.version <= 27 for opset in model.opset_import
        )
    )


def write_official(folder: Path) -> None:
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    operators = set(re.findall(r"`(\w+)`", page))
    for source in sorted(
        (Path(onnx.__file__).parent / "backend/test/data/node").iterdir()
    ):
        model = onnx.load(source / "model.onnx")
        if is_in_scope(model, operators) and not RANDOM.match(source.name):
            inputs, outputs = (
                [
                    numpy_helper.to_array(
                        onnx.load_tensor(source / f"test_data_set_0/{stem}_{k}.pb")
                    )
                    for k in range(n)
                ]
                for stem, n in [
                    ("input", len(model.graph.input)),
                    ("output", len(model.graph.output)),
                ]
            )
            write(folder / source.name, model, inputs, outputs)


def described(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def write_seeded(folder: Path, case: Case) -> None:
    names = [
        "" if array is None else f"x{index}" for index, array in enumerate(case.inputs)
    ]
    feeds = {
        name: array
        for name, array in zip(names, case.inputs, strict=True)
        if array is not None
    }
    listed = [
        "" if index in case.omitted_outputs else f"y{index}"
        for index in range(case.outputs)
    ]
    results = [name for name in listed if name]
    domain, _, operator = case.operator.rpartition(".")
    node = helper.make_node(operator, names, listed, domain=domain, **case.attributes)
    opsets = [
        helper.make_opsetid("", case.opset),
        *([helper.make_opsetid(domain, 1)] if domain else []),
    ]

    def model(outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(
            [node], "case", [described(*feed) for feed in feeds.items()], outputs
        )
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    untyped = model([helper.make_empty_tensor_value_info(name) for name in results])
    if case.by_reference:
        answers = ReferenceEvaluator(untyped).run(None, feeds)
    else:
        answers = onnxruntime.InferenceSession(untyped.SerializeToString()).run(
            None, feeds
        )
    outputs = [np.asarray(answer) for answer in answers]
    write(
        folder,
        model(list(map(described, results, outputs))),
        list(feeds.values()),
        outputs,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    onnxruntime.set_default_logger_severity(4)
    write_official(folder)
    counts: Counter[str] = Counter()
    for case in [*all_cases(), *microsoft_cases.all_cases()]:
        stem = f"seeded_{case.operator}_{case.opset}"
        counts[stem] += 1
        write_seeded(folder / f"{stem}_{counts[stem]}", case)


if __name__ == "__main__":
    main()
