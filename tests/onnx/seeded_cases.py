"""Single nodes with seeded inputs, for what ONNX's own cases leave out. `make_cases.py` finds their answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx import TensorProto, numpy_helper

Array = NDArray[Any]
Cases = Iterator["Case"]

RANDOM = np.random.default_rng(6)
BOTH = (0, 1)


@dataclass
class Case:
    operator: str
    opset: int
    inputs: tuple[Array | None, ...]
    attributes: dict[str, Any]
    outputs: int
    # Whether `onnx.reference` gives the answer, because ONNX Runtime has no kernel for the case.
    by_reference: bool = False
    omitted_outputs: tuple[int, ...] = ()


def node(
    operator: str,
    opset: int,
    *inputs: Array | None,
    outputs: int = 1,
    **attributes: Any,
) -> Case:
    return Case(operator, opset, inputs, attributes, outputs)


def by_reference(case: Case) -> Case:
    return replace(case, by_reference=True)


def normal(*shape: int, dtype: str = "f4") -> Array:
    return np.asarray(RANDOM.standard_normal(shape)).astype(dtype)


def whole(low: int, high: int, *shape: int, dtype: str = "i8") -> Array:
    return np.asarray(RANDOM.integers(low, high, shape)).astype(dtype)


def ints(values: Any) -> Array:
    return np.array(values, "i8")


def floats(values: Any) -> Array:
    return np.array(values, "f4")


def elementwise() -> Cases:
    edges = floats(
        [
            0,
            -0.0,
            1e-20,
            -1e-6,
            0.5,
            -1,
            1,
            1.0001,
            3,
            -30,
            1e10,
            -3e38,
            3e38,
            np.inf,
            -np.inf,
            np.nan,
        ]
    )
    for operator in ["Asinh", "Acosh", "Atanh"]:
        yield from (node(operator, 9, edges), node(operator, 22, normal(9, dtype="f2")))
    for operator in [
        "Elu",
        "Selu",
        "Celu",
        "Softsign",
        "HardSigmoid",
        "HardSwish",
        "Mish",
        "Softplus",
    ]:
        yield node(operator, 18, floats([0, 1e-6, -1e-6, 2, -2, 100, -100]))
    for dtype, fmod in product(["i4", "i8", "i1", "u1"], BOTH):
        divisor = whole(1, 9, 4, 9) * RANDOM.choice([-1, 1], (4, 9))
        yield node(
            "Mod", 13, whole(-99, 99, 9, dtype=dtype), divisor.astype(dtype), fmod=fmod
        )
    for base, power in product(["i4", "i8", "f4"], ["i4", "i8", "f4", "f8"]):
        yield node(
            "Pow", 15, whole(-9, 9, 8, dtype=base), whole(0, 9, 3, 1, dtype=power)
        )
    yield node("Pow", 15, ints([4, 9, 10, 2**40 + 1]), floats([0.5, 0.5, 0.5, 1]))
    yield from (node("Pow", 15, edges, floats(power)) for power in [2, 3, 0.5, -1])
    yield from (
        node("Clip", 7, normal(9), min=-0.5),
        node("Clip", 10, normal(9), min=-0.1, max=0.2),
    )
    yield node("Clip", 13, ints([-(2**62), 5, 2**62]), None, ints(2**61 + 1))
    yield node("Mean", 8, normal(2, 3), normal(3), normal(2, 1))
    yield node("PRelu", 9, normal(2, 3, 4), normal(3, 1))
    yield by_reference(
        node("PRelu", 16, whole(-5, 5, 9, dtype="i4"), whole(-5, 5, 9, dtype="i4"))
    )
    yield node("IsInf", 10, edges, detect_negative=0, detect_positive=0)
    yield node("Cast", 9, floats([-1.9, 0, 0.4, 7]), to=TensorProto.BOOL)


def shapes() -> Cases:
    x = normal(3, 4, 5)
    yield node("Slice", 9, x, starts=[1, -3], ends=[99, -1], axes=[0, 2])
    for start, end, step in product(
        [-99, -2, 0, 3, 99], [-(2**63), -2, 0, 99], [-3, -1, 2]
    ):
        yield node("Slice", 13, x, ints([start]), ints([end]), ints([-1]), ints([step]))
    yield from (
        node("Squeeze", 11, normal(1, 3, 1), axes=[-1]),
        node("Squeeze", 13, normal(1, 3, 1)),
    )
    yield from (
        node("Unsqueeze", 11, x, axes=[-1, 0]),
        node("Flatten", 9, x, axis=3),
        node("Flatten", 13, normal(0, 2)),
    )
    yield from (
        node("Split", 11, x, outputs=2, axis=-1, split=[1, 4]),
        node("Split", 7, x, outputs=2, axis=1),
    )
    yield node("Squeeze", 13, normal(1, 3, 1), ints([]))
    yield node("Concat", 13, normal(3, 0, 5), x, x, axis=-2)
    yield node("Split", 18, x, outputs=3, axis=2, num_outputs=3)
    yield from (
        node("Expand", 8, normal(3, 1), ints([2, 1, 0])),
        node("Tile", 7, x, ints([1, 0, 2])),
    )
    yield node("Pad", 10, x, pads=[0, 1, -1, 2, -1, 1], value=1.5)
    for mode in ["constant", "reflect", "edge", "wrap"]:
        yield node("Pad", 19, x, ints([2, -1, -1, 1]), None, ints([-1, 1]), mode=mode)
        yield by_reference(
            node(
                "Pad", 19, whole(0, 9, 2, 3, dtype="u1"), ints([0, 7, 3, 5]), mode=mode
            )
        )
    yield from (
        node("DepthToSpace", 7, normal(2, 18, 2, 3), blocksize=3),
        node("EyeLike", 9, normal(3, 5), k=-1),
    )
    yield node(
        "ConstantOfShape", 9, ints([]), value=numpy_helper.from_array(ints([2**60 + 1]))
    )
    yield node("Range", 11, floats(0), floats(1), floats(0.1))
    yield node("Range", 11, ints(5), ints(1), ints(2))
    yield node("OneHot", 11, ints([[-4, -3], [2, 3]]), ints(3), floats([2, 7]), axis=0)
    yield from (
        node("NonZero", 13, array)
        for array in [floats([[0, np.nan], [-0.0, 2]]), normal(0, 2)]
    )


def indexing() -> Cases:
    x = normal(3, 4, 5)
    yield from (
        node("Gather", 7, x, ints(-1), axis=1),
        node("Gather", 13, x, whole(0, 3, 0, 2, dtype="i4")),
    )
    for batch, depth in [(0, 1), (0, 3), (1, 1), (1, 2), (2, 1)]:
        yield node(
            "GatherND",
            13,
            x,
            whole(-3, 3, *x.shape[:batch], 2, 3, depth),
            batch_dims=batch,
        )
    for reduction, dtype in product(["add", "mul", "min", "max"], ["f4", "i8"]):
        data, updates = (
            whole(-9, 9, 3, 4, dtype=dtype),
            RANDOM.choice([-1, 1, 1, 2], (3, 90)).astype(dtype),
        )
        yield node(
            "ScatterElements",
            18,
            data,
            whole(-1, 1, 3, 90),
            updates,
            axis=-1,
            reduction=reduction,
        )
        yield node(
            "ScatterND", 18, data, whole(-3, 3, 3, 90, 2), updates, reduction=reduction
        )
    yield node("ScatterND", 11, x, ints([[[2, -1]], [[0, 1]]]), normal(2, 1, 5))
    yield from (
        node("TopK", 9, x, outputs=2, k=2, axis=1),
        node("TopK", 10, x, ints([0]), outputs=2),
    )
    yield node("TopK", 11, whole(0, 3, 2, 40), ints([20]), outputs=2, largest=0)
    for reverse, exclusive in product(BOTH, BOTH):
        yield node(
            "CumSum",
            14,
            whole(-9, 9, 3, 4),
            ints(-2),
            reverse=reverse,
            exclusive=exclusive,
        )
    for centred in BOTH:
        limits = ints([9]), floats([0.2]), floats([0.1])
        boxes = np.abs(normal(2, 60, 4)) if centred else normal(2, 60, 4)
        yield node(
            "NonMaxSuppression",
            11,
            boxes,
            normal(2, 3, 60),
            *limits,
            center_point_box=centred,
        )
    yield node("NonMaxSuppression", 10, normal(1, 6, 4), normal(1, 1, 6))


def reductions() -> Cases:
    for name in [
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    ]:
        operator, x = f"Reduce{name}", np.abs(normal(3, 4, 5))
        yield from (
            node(operator, 7, x, axes=[2, 0], keepdims=0),
            node(operator, 11, x),
            node(operator, 18, floats(2)),
        )
        yield node(
            operator,
            18,
            x if name == "LogSum" else -x,
            ints([]),
            noop_with_empty_axes=1,
        )
        yield node(
            operator,
            18,
            (x * 9).astype("f2") if name != "Prod" else x.astype("f2"),
            ints([1]),
        )
        if "Log" not in name:
            yield node(operator, 18, whole(-9, 9, 3, 4, dtype="i4"), ints([-1]))
    for operator, dtype in product(["ReduceMax", "ReduceMin"], ["i4", "u1", "f4"]):
        yield by_reference(
            node(operator, 20, whole(0, 1, 2, 0, dtype=dtype), ints([1]))
        )
    yield node(
        "ArgMin", 12, whole(0, 2, 4, 9, dtype="i4"), axis=-1, select_last_index=1
    )
    for operator, opset, axis in product(
        ["Softmax", "LogSoftmax"], [7, 11, 13], [0, 1, 2]
    ):
        yield node(operator, opset, normal(2, 3, 4), axis=axis)


def norms() -> Cases:
    x, channel = normal(2, 6, 3, 2), [np.abs(normal(6)) for _ in range(4)]
    yield from (
        node("BatchNormalization", opset, x, *channel, epsilon=0.1)
        for opset in [7, 9, 15]
    )
    yield node(
        "BatchNormalization",
        7,
        x,
        *(np.abs(normal(6, 3, 2)) for _ in range(4)),
        spatial=0,
    )
    yield by_reference(node("BatchNormalization", 15, x.astype("f2"), *channel))
    yield node("InstanceNormalization", 7, normal(2, 6, 5), *channel[:2])
    yield node("GroupNormalization", 21, x, *channel[:2], num_groups=3)
    yield node("LayerNormalization", 17, x, normal(2), normal(3, 1), axis=1, outputs=3)
    yield node(
        "LayerNormalization",
        17,
        (x * 300).astype("f2"),
        normal(2, dtype="f2"),
        outputs=3,
    )
    yield node("RMSNormalization", 23, x, normal(3, 1), axis=-2)
    yield from (
        node("LRN", 7, x, size=size, alpha=0.5, beta=0.6, bias=2.0)
        for size in [1, 3, 9]
    )
    yield from (node("LpNormalization", 7, x, p=p, axis=1) for p in [1, 2])


def products() -> Cases:
    for c in [(), (5,), (1, 5), (3, 1), (3, 5)]:
        yield node("Gemm", 7, normal(3, 4), normal(5, 4), normal(*c), transB=1)
        yield node(
            "Gemm",
            11,
            normal(4, 3),
            normal(4, 5),
            normal(*c),
            transA=1,
            alpha=0.5,
            beta=-2.0,
        )
    yield node("Gemm", 13, normal(3, 0), normal(0, 5), normal(5))
    yield by_reference(
        node(
            "Gemm",
            13,
            *(whole(-9, 9, 3, 3, dtype="i4") for _ in range(3)),
            alpha=2.0,
            beta=0.5,
        )
    )
    yield from (
        node("MatMul", 9, whole(-9, 9, 2, 1, 3, 4), whole(-9, 9, *b))
        for b in [(4,), (5, 4, 2)]
    )
    a, b = (
        whole(200, 256, 2, 3, 1500, dtype="u1"),
        whole(-128, -90, 1500, 5, dtype="i1"),
    )
    yield by_reference(
        node(
            "MatMulInteger",
            10,
            a,
            b,
            whole(0, 9, 2, 3, 1, dtype="u1"),
            whole(99, 128, 5, dtype="i1"),
        )
    )
    for weight, group in [((4, 40, 3, 3), 2), ((2, 80, 17, 17), 1)]:
        x, w = (
            whole(200, 256, 1, 80, 17, 17, dtype="u1"),
            whole(200, 256, *weight, dtype="u1"),
        )
        yield node(
            "ConvInteger",
            10,
            x,
            w,
            whole(1, 9, dtype="u1"),
            whole(1, 9, dtype="u1"),
            group=group,
            pads=[1] * 4,
        )
    for dtype, (axis, block, scale) in product(
        ["u1", "i1"], [(0, 0, ()), (-1, 0, (7,)), (1, 3, (2, 3)), (0, 1, (2, 7))]
    ):
        parameters = (
            floats(np.abs(normal(*scale)) / 50),
            whole(0, 99, *scale, dtype=dtype),
        )
        yield node(
            "QuantizeLinear", 21, normal(2, 7), *parameters, axis=axis, block_size=block
        )
        yield node(
            "DequantizeLinear",
            21,
            whole(0, 256, 2, 7, dtype=dtype),
            *parameters,
            axis=axis,
            block_size=block,
        )
    yield node(
        "QuantizeLinear",
        21,
        floats([-999, -2.5, 0.5, 1.5, 999]),
        floats(1),
        output_dtype=TensorProto.INT8,
    )
    yield node(
        "DequantizeLinear", 10, whole(-(2**30), 2**30, 5, dtype="i4"), floats([0.25])
    )
    yield node("DynamicQuantizeLinear", 11, normal(40, 50), outputs=3)
    yield node("DynamicQuantizeLinear", 11, normal(0), outputs=3)


def windows() -> Cases:
    for axes, padding in product(
        [1, 2, 3], ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
    ):
        x, kernel = normal(2, 4, *[7, 6, 5][:axes]), [3, 2, 2][:axes]
        plain: dict[str, Any] = {"strides": [2, 1, 2][:axes], "auto_pad": padding}
        if padding == "NOTSET":
            plain["pads"] = [2, 0, 1][:axes] + [0, 1, 1][:axes]
        dilated = (
            plain if "SAME" in padding else plain | {"dilations": [2, 3, 1][:axes]}
        )
        yield node("Conv", 11, x, normal(6, 2, *kernel), normal(6), group=2, **dilated)
        yield node(
            "ConvTranspose", 11, x, normal(4, 3, *kernel), normal(6), group=2, **dilated
        )
        for flag in BOTH:
            ceil = flag if padding == "NOTSET" else 0
            options = dilated | {"kernel_shape": kernel, "ceil_mode": ceil}
            yield node(
                "MaxPool", 12, x.round(), outputs=2, storage_order=flag, **options
            )
            yield node("AveragePool", 19, x, count_include_pad=1 - flag, **options)
    x, w = normal(1, 2, 4, 3), normal(2, 3, 3, 3)
    yield from (
        node("ConvTranspose", 11, x, w, strides=[2, 2], output_shape=size)
        for size in [[8, 4], [10, 8]]
    )
    yield node(
        "ConvTranspose",
        11,
        x,
        w,
        strides=[3, 2],
        output_padding=[2, 1],
        pads=[1, 0, 0, 2],
    )
    yield from (
        node(f"Global{kind}Pool", 7, normal(2, 3, 4)) for kind in ["Max", "Average"]
    )


def resampling() -> Cases:
    x = normal(2, 2, 5, 8)
    filters: list[dict[str, Any]] = [
        {"mode": "linear"},
        {"mode": "cubic", "cubic_coeff_a": -0.5},
    ]
    filters += [
        each | {"antialias": 1, "exclude_outside": flag}
        for each in filters
        for flag in BOTH
    ]
    filters += [
        {"nearest_mode": mode}
        for mode in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    ]
    transforms = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ]
    for each, transform in product(filters, [*transforms, "tf_crop_and_resize"]):
        roi = floats([-0.25, 0.125, 0.75, 1.25]) if "crop" in transform else None
        options = each | {
            "coordinate_transformation_mode": transform,
            "axes": [3, 2],
            "extrapolation_value": 9.0,
        }
        # The reference and ONNX Runtime crop differently where a scale gives no whole size.
        scales = floats([0.4375, 1.75] if roi is None else [0.5, 2])
        # The reference does not align the corners there.
        scaled = node("Resize", 19, x, roi, scales, **options)
        yield scaled if transform == "align_corners" else by_reference(scaled)
        yield by_reference(node("Resize", 19, x, roi, None, ints([16, 3]), **options))
    empty = floats([])
    yield node(
        "Resize",
        11,
        x,
        empty,
        empty,
        ints([2, 2, 7, 3]),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )
    yield node(
        "Resize", 13, whole(0, 256, 1, 2, 3, 4, dtype="u1"), None, floats([1, 1, 2, 3])
    )
    yield node(
        "Resize",
        13,
        normal(1, 2, 3, 4, 5),
        None,
        None,
        ints([1, 2, 5, 1, 7]),
        mode="linear",
    )
    for rows, columns in product([6, 10, 13], [3, 12, 26]):
        pytorch = {
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        }
        yield node(
            "Resize",
            13,
            normal(1, 1, 14, 6),
            None,
            None,
            ints([1, 1, rows, columns]),
            **pytorch,
        )
    for mode in ["nearest", "linear"]:
        yield from (
            node("Resize", 10, x, floats([1, 1, scale, 2]), mode=mode)
            for scale in [0.6, 1.4]
        )
        yield node("Upsample", 7, x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    for mode, padding, corners in product(
        ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], BOTH
    ):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield node("GridSample", 20, x, normal(2, 3, 4, 2) * 2, **options)
        yield by_reference(
            node(
                "GridSample",
                20,
                normal(1, 2, 3, 4, 2),
                normal(1, 2, 1, 3, 3) / 2,
                **options,
            )
        )
    yield node("GridSample", 16, x, normal(2, 3, 4, 2), mode="bicubic")


def sequences() -> Cases:
    for (operator, gates), direction in product(
        [("LSTM", 4), ("GRU", 3)], ["forward", "reverse", "bidirectional"]
    ):
        ways, is_lstm = 1 + (direction == "bidirectional"), operator == "LSTM"
        weights = (
            normal(5, 3, 2),
            normal(ways, gates * 4, 2),
            normal(ways, gates * 4, 4),
            normal(ways, gates * 8),
        )
        states = [
            normal(ways, 3, 4),
            *([normal(ways, 3, 4), normal(ways, 12)] if is_lstm else []),
        ]
        options: dict[str, Any] = {
            "hidden_size": 4,
            "direction": direction,
            "outputs": gates - 1,
        }
        variant: dict[str, Any] = {
            "input_forget" if is_lstm else "linear_before_reset": 1
        }
        for lengths in [None, np.array([5, 2, 0], "i4")]:
            yield node(operator, 14, *weights, lengths, *states, **options)
            yield node(
                operator, 7, *weights, lengths, *states, clip=0.7, **options, **variant
            )
        names = ["HardSigmoid", "LeakyRelu", "Softsign"][: gates - 1] * ways
        parameters: dict[str, Any] = {
            "activation_alpha": [0.3, 0.1] * ways,
            "activation_beta": [0.4] * ways,
        }
        yield node(operator, 14, *weights, activations=names, **parameters, **options)
    q, k, v = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)
    for causal, mask in product(BOTH, [None, normal(3, 7), normal(2, 1, 3, 7) > -1.5]):
        past = normal(2, 2, 2, 8), normal(2, 2, 2, 6)
        yield node("Attention", 23, q, k, v, mask, *past, outputs=3, is_causal=causal)
        yield node(
            "Attention",
            23,
            q,
            k,
            v,
            mask,
            *past,
            outputs=3,
            is_causal=causal,
            softcap=1.5,
        )
    yield by_reference(
        node("Attention", 24, q, k, v, normal(2, 4, 3, 4), None, None, ints([4, 2]))
    )


def regions_and_patches() -> Cases:
    images = normal(2, 3, 9, 11)
    boxes = floats(
        [
            [0, 0, 10, 8],
            [2.5, 1.25, 4, 7.5],
            [-4, -3, 6, 20],
            [3, 3, 3, 3],
            [30, 30, 34, 36],
            [1, 2, 9, 3],
        ]
    )
    owners = ints([1, 0, 0, 1, 1, 0])
    for mode, ratio, scale in product(["avg", "max"], [0, 2], [1.0, 0.5]):
        options: dict[str, Any] = {
            "mode": mode,
            "sampling_ratio": ratio,
            "spatial_scale": scale,
        }
        yield node(
            "RoiAlign",
            16,
            images,
            boxes,
            owners,
            output_height=2,
            output_width=3,
            **options,
        )
    for scale in [1.0, 0.6]:
        numbered = np.concatenate([floats(owners[:, None]), boxes], axis=1)
        yield node(
            "MaxRoiPool", 7, images, numbered, pooled_shape=[2, 3], spatial_scale=scale
        )
    geometry: dict[str, Any] = {
        "strides": [2, 1],
        "pads": [1, 0, 2, 1],
        "dilations": [1, 2],
    }
    yield node(
        "Col2Im",
        18,
        normal(2, 12, 15),
        ints([6, 6]),
        ints([3, 2]),
        **geometry | {"pads": [1, 0, 1, 1]},
    )
    offsets, mask = 2 * normal(2, 24, 4, 5), normal(2, 12, 4, 5)
    deformed = normal(2, 4, 6, 6), normal(6, 2, 3, 2), offsets, normal(6), mask
    yield by_reference(
        node("DeformConv", 19, *deformed, group=2, offset_group=2, **geometry)
    )
    for p, ceil in product([1, 3], BOTH):
        yield node(
            "LpPool",
            18,
            images,
            p=p,
            kernel_shape=[2, 4],
            strides=[2, 3],
            pads=[1, 0, 0, 1],
            ceil_mode=ceil,
        )
        yield node("GlobalLpPool", 7, images, p=p)
    indices = ints([[[[0, 3], [16, 12]], [[31, 27], [35, 43]]]])
    yield node(
        "MaxUnpool",
        11,
        normal(1, 2, 2, 2),
        indices,
        ints([1, 2, 5, 5]),
        kernel_shape=[2, 2],
        strides=[2, 2],
    )
    for aligned in BOTH:
        yield node(
            "AffineGrid",
            20,
            normal(2, 2, 3),
            ints([2, 3, 1 + aligned, 4]),
            align_corners=aligned,
        )


def others() -> Cases:
    singular = floats([[0, 1, 2], [0, 3, 4], [0, 5, 6]])
    yield from (
        node("Det", 11, x)
        for x in [normal(3, 2, 7, 7), singular, floats(np.eye(4)[[2, 0, 3, 1]])]
    )
    yield by_reference(node("CumProd", 26, floats(1 + normal(2, 5000) / 100), ints(1)))
    yield by_reference(
        node("CumProd", 26, whole(-3, 4, 20, 3), ints(0), exclusive=1, reverse=1)
    )
    yield from (
        node("Hardmax", opset, floats(whole(0, 3, 2, 3, 4)), axis=1)
        for opset in [11, 13]
    )
    yield node("Shrink", 9, whole(-9, 9, 20, dtype="i4"), lambd=2.5, bias=1.5)
    yield node(
        "ReverseSequence",
        10,
        normal(3, 4, 2),
        ints([0, 4, 2]),
        batch_axis=0,
        time_axis=1,
    )
    for axis in [{}, {"axis": 0}, {"axis": -1}]:
        yield node("Compress", 11, normal(4, 3), np.array([True, False, True]), **axis)
        yield from (
            node("Unique", 11, whole(-1, 1, 9, 2, 3), outputs=4, sorted=order, **axis)
            for order in BOTH
        )
    for direction, ways in [("reverse", 1), ("bidirectional", 2)]:
        layer = (
            normal(5, 3, 2),
            normal(ways, 4, 2),
            normal(ways, 4, 4),
            normal(ways, 8),
            np.array([5, 2, 1], "i4"),
        )
        yield node(
            "RNN",
            14,
            *layer,
            hidden_size=4,
            direction=direction,
            activations=["Relu", "Tanh"],
            outputs=2,
        )
    # Each scale is a power of two, so that no rounding is left to the runtime.
    image = whole(0, 256, 2, 4, 5, 5, dtype="u1"), floats(0.5), np.array(100, "u1")
    filters = (
        whole(-60, 60, 6, 2, 3, 3, dtype="i1"),
        floats(2.0 ** whole(-6, -3, 6)),
        np.zeros(6, "i1"),
    )
    result = floats(8), np.array(128, "u1"), whole(-999, 999, 6, dtype="i4")
    yield node("QLinearConv", 10, *image, *filters, *result, group=2, pads=[1, 1, 0, 1])


def transforms() -> Cases:
    for parts, inverse, length in product([1, 2], BOTH, [None, ints(5), ints(12)]):
        yield by_reference(
            node("DFT", 20, normal(2, 9, 3, parts), length, ints(1), inverse=inverse)
        )
        yield by_reference(
            node(
                "DFT",
                17,
                normal(2, 3, 9, parts),
                length,
                axis=2,
                inverse=inverse,
                onesided=1,
            )
        )
    yield node("STFT", 17, floats(np.arange(9)[None]), ints(3), floats(np.ones(6)))
    for parts, one_sided in [(1, 0), (1, 1), (2, 0)]:
        yield node(
            "STFT", 17, normal(1, 40, parts), ints(7), normal(11), onesided=one_sided
        )
        yield by_reference(
            node(
                "STFT",
                17,
                normal(2, 40, parts),
                ints(3),
                None,
                ints(8),
                onesided=one_sided,
            )
        )


def all_cases() -> Cases:
    families = [
        elementwise,
        shapes,
        indexing,
        reductions,
        norms,
        products,
        windows,
        resampling,
        sequences,
    ]
    for family in [*families, regions_and_patches, others, transforms]:
        yield from family()
