"""Writes each target's first inputs to corpus/TARGET. It needs numpy and onnx.

Usage: make_seeds.py [FOLDER], where FOLDER has ONNX's node cases, as for WGTENSOR_TEST_ONNX_NODE.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "tests/files/fixtures"
LONGEST_SEED = 4096

SELECTORS = ["auto", "cpu:0", "0 1", "gpu:1;vulkan:0,CPU", '"cuda:0", dx12', "metal/106b:0001/0", "\ufeffcpu"]

# These graphs cover what the node cases lack: functions, control flow, and the patterns
# that the loader rewrites.
GRAPHS = [
    """g (float[n, 4] x) => (float[n, 4] y) { y = local.Twice <slope = 0.5> (x) }
    <domain: "local", opset_import: ["": 17]>
    Twice <slope> (a) => (c) { b = LeakyRelu <alpha: float = @slope> (a)  c = Add (b, b) }""",
    """g (float[2] x, bool go) => (float[2] y, float[n, 2] all) <int64 turns = {3}> {
        y, all = Loop (turns, go, x) <body = b (int64 i, bool c, float[2] v) => (bool c, float[2] w, float[2] v) {
            w = If (c) <then_branch = t () => (float[2] p) { p = Neg (v) }, else_branch = e () => (float[2] v) {}>
        }> }""",
    """g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] s = {1, 2}> {
        c = Conv (x, w)  b = BatchNormalization (c, s, s, s, s)  r = Add (b, x)  y = Relu (r) }""",
    """g (float[n, 2] x) => (float[n, 2] y)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, 2}, float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        t = Transpose (w)  p = MatMul (x, t)  s = Add (p, b)  d = Div (s, root)  e = Erf (d)  f = Add (e, one)
        m = Mul (s, f)  h = Mul (m, half)  y = Add (h, x) }""",
    """g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}, float two = {2}, float eps = {0.001}> {
        m = ReduceMean <axes = [-1]> (x)  c = Sub (x, m)  p = Pow (c, two)  v = ReduceMean <axes = [-1]> (p)
        e = Add (v, eps)  r = Sqrt (e)  d = Div (c, r)  s = Mul (d, w)  y = Add (s, w) }""",
    """g (float[1, 2, 3, 4] q, float[1, 2, 5, 4] k, float[1, 2, 5, 4] v, bool[3, 5] seen, float[5] bias)
    => (float[1, 2, 3, 4] y) <float scale = {0.5}, float low = {-1e30}> {
        t = Transpose <perm = [0, 1, 3, 2]> (k)  p = MatMul (q, t)  s = Mul (p, scale)  w = Where (seen, s, low)
        b = Add (w, bias)  a = Softmax <axis = -1> (b)  y = MatMul (a, v) }""",
    """g (float[3, 2] x) => (float[3, 2] y) <int8[2, 2] w = {1, 2, 3, 4}, int8 zero = {1}, float[2] b = {1, 2}> {
        q, scale, z = DynamicQuantizeLinear (x)  p = MatMulInteger (q, w, z, zero)  f = Cast <to = 1> (p)
        s = Mul (f, scale)  y = Add (s, b) }""",
    """g (float[n, 2, 3] x) => (float[n, 6] y) <int64[1] first = {0}, int64[1] rest = {-1}> {
        s = Shape (x)  n = Gather (s, first)  flat = Concat <axis = 0> (n, rest)  y = Reshape (x, flat) }""",
]


def written_models() -> Iterator[onnx.ModelProto]:
    opening = '<ir_version: 8, opset_import: ["": 17, "local": 1]>'
    for graph in GRAPHS:
        yield parser.parse_model(opening + graph)

    model = parser.parse_model(opening + "g () => (float[2, 3] y) { y = Add (sparse, external) }")
    values = numpy_helper.from_array(np.ones(2, np.float32), "sparse")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(2)), [2, 3])
    )
    external = model.graph.initializer.add(name="external", dims=[3], data_type=1, data_location=1)
    for key, value in [("location", "weights.bin"), ("offset", "4"), ("length", "12")]:
        external.external_data.add(key=key, value=value)
    yield model


def node_cases(folder: Path) -> Iterator[onnx.ModelProto]:
    """Yields ONNX's node cases, with their shapes, axes and scales turned into
    constants.

    The fuzz target makes up the values of inputs, and for those operands they would be
    refused.
    """
    for path in sorted(folder.glob("*/model.onnx")):
        model = onnx.load(path)
        for index, declared in reversed(list(enumerate(model.graph.input))):
            array = np.load(path.with_name(f"input_{index}.npy"))
            if index > 0 and (array.dtype == np.int64 or (array.ndim <= 1 and array.size <= 8)):
                model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
                del model.graph.input[index]
        yield model


def write(target: str, seeds: list[bytes]) -> None:
    folder = HERE / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        if len(seed) <= LONGEST_SEED:
            (folder / f"seed-{number}").write_bytes(seed)


def main() -> None:
    write("npy", [path.read_bytes() for path in FIXTURES.glob("*.npy")])
    write("safetensors", [path.read_bytes() for path in FIXTURES.glob("*.safetensors*")])
    write("selector", [text.encode() for text in SELECTORS])
    models = [*written_models(), *(model for folder in sys.argv[1:] for model in node_cases(Path(folder)))]
    write("onnx", [model.SerializeToString() for model in models])


if __name__ == "__main__":
    main()
