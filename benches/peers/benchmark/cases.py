"""The work that is timed: an op or a model, its sizes, and what limits its speed."""

from dataclasses import dataclass, field
from math import prod
from typing import Literal

Shape = tuple[int, ...]

MODELS = ("minilm", "resnet", "decode")
PROMPT_TOKENS = 32
DECODED_TOKENS = 16


@dataclass(frozen=True)
class Limit:
    """The least work that a case needs: floating-point operations, or bytes moved."""

    kind: Literal["fma", "read", "copy"]
    amount: int


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    op: str
    shapes: dict[str, Shape]
    limit: Limit | None = None
    # The inputs that stay the same from call to call, which a library may prepare.
    weights: tuple[str, ...] = ()
    settings: dict[str, int] = field(default_factory=dict)
    model: str = ""
    # The allowed error, relative to the element's magnitude plus the result's root mean
    # square. A product computed in BF16 or TF32 is several times further off.
    tolerance: float = 2e-4
    # NumPy's name for the dtype of the case's floats.
    dtype: Literal["float32", "float16"] = "float32"


def size(*sides: int) -> str:
    return "×".join(map(str, sides))


def product_limit(m: int, k: int, n: int) -> Limit:
    return Limit("read", 4 * k * n) if m == 1 else Limit("fma", 2 * m * k * n)


def matmul(m: int, k: int, n: int) -> Case:
    shapes: dict[str, Shape] = {"x": (m, k), "w": (k, n)}
    title = f"matmul {size(m, k, n)}"
    return Case("matmul", title, "matmul", shapes, product_limit(m, k, n), ("w",))


def linear(m: int, k: int, n: int) -> Case:
    shapes: dict[str, Shape] = {"x": (m, k), "w": (n, k), "b": (n,)}
    title = f"linear with bias {size(m, k, n)}"
    name = "gemv" if m == 1 else "linear"
    return Case(name, title, "linear", shapes, product_limit(m, k, n), ("w", "b"))


def conv(channels: int, side: int, kernel: int = 3, stride: int = 1) -> Case:
    w = channels, channels, kernel, kernel
    shapes: dict[str, Shape] = {"x": (1, channels, side, side), "w": w, "b": w[:1]}
    title = f"conv {size(kernel, kernel)}, {size(channels, side, side)}"
    title += f", stride {stride}" if stride > 1 else ""
    limit = Limit("fma", 2 * prod(w) * ((side - 1) // stride + 1) ** 2)
    return Case("conv", title, "conv", shapes, limit, ("w", "b"), {"stride": stride})


def depthwise(channels: int, side: int) -> Case:
    x = 1, channels, side, side
    shapes: dict[str, Shape] = {"x": x, "w": (channels, 1, 3, 3), "b": (channels,)}
    title, limit = f"depthwise 3×3, {size(*x[1:])}", Limit("copy", 8 * prod(x))
    return Case("depthwise", title, "conv", shapes, limit, ("w", "b"), {"stride": 1})


def max_pool(channels: int, side: int) -> Case:
    x = 1, channels, side, side
    title = f"max pool 3×3, {size(*x[1:])}, stride 2"
    limit = Limit("read", 4 * prod(x))
    return Case("max-pool", title, "max-pool", {"x": x}, limit, (), {"stride": 2})


def attention(heads: int, queries: int, keys: int, width: int) -> Case:
    q, k = (1, heads, queries, width), (1, heads, keys, width)
    title = f"attention {size(heads, queries, width)}"
    title += f", {keys} keys" if keys != queries else ""
    limit = Limit("fma", 4 * prod(q) * keys)
    return Case("attention", title, "attention", {"q": q, "k": k, "v": k}, limit)


def mapping(op: str, *shape: int) -> Case:
    """An op whose result is as large as its one input."""
    limit = Limit("copy", 8 * prod(shape))
    return Case(op, f"{op} {size(*shape)}", op, {"x": shape}, limit)


def total(of: Literal["row", "column"], *shape: int) -> Case:
    title, limit = f"sum of each {of} {size(*shape)}", Limit("read", 4 * prod(shape))
    settings = {"axis": int(of == "row")}
    return Case(f"sum-{of}s", title, "sum", {"x": shape}, limit, (), settings)


def layer_norm(rows: int, width: int) -> Case:
    shapes: dict[str, Shape] = {"x": (rows, width), "w": (width,), "b": (width,)}
    title, limit = f"layer norm {size(rows, width)}", Limit("copy", 8 * rows * width)
    return Case("layer-norm", title, "layer-norm", shapes, limit, ("w", "b"))


def gelu(rows: int, width: int) -> Case:
    shapes: dict[str, Shape] = {"x": (rows, width), "b": (width,), "y": (rows, width)}
    title = f"gelu(x + bias) + residual {size(rows, width)}"
    return Case("gelu", title, "gelu", shapes, Limit("copy", 12 * rows * width), ("b",))


def add(count: int) -> Case:
    return Case("add", f"add of {count}", "add", {"x": (count,), "y": (count,)})


def matmuls(steps: int) -> Case:
    """A chain of tiny dependent products, which no library fuses."""
    shapes: dict[str, Shape] = {"x": (4, 4), "w": (4, 4)}
    title = f"{steps} matmuls of 4×4"
    return Case("matmuls", title, "matmuls", shapes, None, ("w",), {"steps": steps})


def chain(steps: int) -> Case:
    """Repeats `x = abs(x - y)` for the given number of steps."""
    shapes: dict[str, Shape] = {"x": (256,), "y": (256,)}
    title = f"{2 * steps} elementwise ops"
    return Case("chain", title, "chain", shapes, None, (), {"steps": steps})


def minilm(batch: int, length: int = 128) -> Case:
    layers, hidden, wide = 6, 384, 1536
    per_token = layers * 2 * hidden * (4 * hidden + 2 * wide + 2 * length)
    names = "input_ids", "attention_mask", "token_type_ids"
    return Case(
        f"minilm-{batch}",
        f"MiniLM-L6, {size(batch, length)} tokens",
        "minilm",
        dict.fromkeys(names, (batch, length)),
        Limit("fma", batch * length * per_token),
        model="sentence-transformers/all-MiniLM-L6-v2",
        tolerance=1e-3,
    )


def resnet(depth: Literal[18, 50], batch: int = 1, side: int = 224) -> Case:
    multiplies = {18: 1_814_000_000, 50: 4_089_000_000}[depth] * side**2 // 224**2
    return Case(
        f"resnet{depth}",
        f"ResNet-{depth}, {size(batch, 3, side, side)}",
        "resnet",
        {"x": (batch, 3, side, side)},
        Limit("fma", 2 * batch * multiplies),
        model=f"timm/resnet{depth}.a1_in1k",
        tolerance=1e-3,
    )


def decode(bits: Literal[16, 32]) -> Case:
    """Decoding with SmolLM2. The reported time is per token."""
    dtype = {16: "bf16", 32: "f32"}[bits]
    return Case(
        f"decode-{dtype}",
        f"SmolLM2-135M, a token, {dtype.upper()} weights",
        "decode",
        {"input_ids": (PROMPT_TOKENS + DECODED_TOKENS,)},
        Limit("read", 134_515_008 * bits // 8),
        settings={"prompt": PROMPT_TOKENS, "bits": bits},
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        # With BF16 weights, transformers rounds every activation to BF16 too.
        tolerance={16: 0.2, 32: 1e-3}[bits],
    )


OPS = [
    matmul(1024, 1024, 1024),
    linear(128, 384, 1536),
    linear(1, 4096, 4096),
    conv(64, 56),
    depthwise(96, 112),
    attention(12, 512, 512, 64),
    mapping("softmax", 4096, 1024),
    layer_norm(4096, 768),
    gelu(4096, 1024),
    mapping("exp", 230_400),
    total("row", 4096, 1024),
    total("column", 4096, 1024),
    mapping("transpose", 2048, 2048),
]
NETWORKS = [minilm(1), minilm(8), resnet(18), resnet(50)]
