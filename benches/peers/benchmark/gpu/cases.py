"""The cases of the `gpu` part, at sizes that fill a card or suit a software adapter."""

from dataclasses import dataclass, replace
from typing import Literal

from .. import cases
from ..cases import Case, Limit, Shape, size
from ..jobs import FRESH_NUMBERS, Subset

MIB = 1 << 20
# SmolLM2-135M's config.json, without the layer count and the vocabulary size, which
# `Sizes` supplies.
SMOLLM2 = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
# The cases that time a fresh process, with empty caches of kernels and with full ones.
COLD_STARTS = "start-cold", "start-warm"
# Both F16 results that are compared may have been rounded a few times.
F16_OP_TOLERANCE = 5e-3
# At full size, PyTorch's own F16 results are 5e-3 from the F32 ones for MiniLM, and 4e-2
# after SmolLM2's 30 layers.
F16_MODEL_TOLERANCES = {"minilm": 2e-2, "resnet50": 2e-2, "smollm2": 0.1}


@dataclass(frozen=True)
class Sizes:
    # The bytes of one operand of a memory-bound op, and the length of its rows.
    operand: int
    width: int
    matmul: int
    # Heads, keys and head size.
    attention: tuple[int, int, int]
    # Channels and side.
    conv: tuple[int, int]
    batch: int
    tokens: int
    image: int
    smollm2_layers: int
    smollm2_vocabulary: int
    # An op's input file holds at most this many numbers, which the workers repeat. The
    # count is a prime.
    stored_numbers: int
    subset: Subset


# An operand is ten times an H100's L2 cache.
LARGE = Sizes(
    operand=512 * MIB,
    width=4096,
    matmul=8192,
    attention=(32, 4096, 128),
    conv=(128, 56),
    batch=64,
    tokens=128,
    image=224,
    smollm2_layers=30,
    smollm2_vocabulary=49_152,
    stored_numbers=FRESH_NUMBERS,
    subset=Subset(above=4 * MIB, step=61),
)
# The small sizes still repeat inputs and compare subsets, so they exercise the same
# code.
SMALL = Sizes(
    operand=MIB // 4,
    width=256,
    matmul=128,
    attention=(2, 96, 64),
    conv=(16, 14),
    batch=2,
    tokens=8,
    image=32,
    smollm2_layers=1,
    smollm2_vocabulary=20_000,
    stored_numbers=10_007,
    subset=Subset(above=50_000, step=7),
)
# Five workers each hold up to six operands, which must leave half the card free.
OPERANDS_IN_MEMORY = 64
ASSUMED_MEMORY = 16 << 30


def for_card(memory: int | None) -> Sizes:
    operand = LARGE.operand
    while operand * OPERANDS_IN_MEMORY > (memory or ASSUMED_MEMORY):
        operand //= 2
    return replace(LARGE, operand=operand)


def in_f16(case: Case) -> Case:
    limit = case.limit
    if limit and limit.kind != "fma":
        limit = Limit(limit.kind, limit.amount // 2)
    return replace(
        case,
        name=f"{case.name}-f16",
        title=f"{case.title}, F16",
        limit=limit,
        tolerance=F16_MODEL_TOLERANCES.get(case.model, F16_OP_TOLERANCE),
        dtype="float16",
    )


def batched(case: Case, batch: int) -> Case:
    """Turns a convolution of one image into one of `batch` images."""
    assert case.limit
    return replace(
        case,
        title=f"{case.title}, batch {batch}",
        shapes=case.shapes | {"x": (batch, *case.shapes["x"][1:])},
        limit=Limit(case.limit.kind, case.limit.amount * batch),
    )


def ops(sizes: Sizes, element_bytes: int) -> list[Case]:
    width, side = sizes.width, sizes.matmul
    rows = sizes.operand // element_bytes // width
    heads, keys, head_size = sizes.attention
    channels, image = sizes.conv
    images = max(1, rows * width // (channels * (2 * image) ** 2))
    return [
        cases.mapping("copy", rows, width),
        cases.matmul(side, side, side),
        cases.attention(heads, keys, keys, head_size),
        cases.linear(1, width, rows),
        cases.gelu(rows, width),
        cases.mapping("softmax", rows, width),
        cases.layer_norm(rows, width),
        cases.total("row", rows, width),
        batched(cases.conv(channels, image), sizes.batch),
        cases.linear(2 * side, side // 8, side // 2),
        cases.total("column", rows, width),
        cases.mapping("exp", rows, width),
        cases.mapping("transpose", rows, width),
        batched(cases.depthwise(channels, 2 * image), images),
    ]


def smollm2_title(sizes: Sizes) -> str:
    is_whole = sizes.smollm2_layers == LARGE.smollm2_layers
    return "SmolLM2-135M" if is_whole else "SmolLM2, cut down"


def smollm2_weights(sizes: Sizes) -> int:
    hidden, wide, key_width = 576, 1536, 192
    layer = hidden * (2 * hidden + 2 * key_width + 3 * wide + 2)
    return sizes.smollm2_layers * layer + (sizes.smollm2_vocabulary + 1) * hidden


def step(sizes: Sizes, batch: int) -> Case:
    """One decoding step for each sequence, with the KV cache passed as inputs."""
    past = batch, 3, sizes.tokens, 64
    shapes: dict[str, Shape] = {"input_ids": (batch, 1)}
    for layer in range(sizes.smollm2_layers):
        shapes |= {f"keys_{layer}": past, f"values_{layer}": past}
    weights = smollm2_weights(sizes)
    return Case(
        "smollm2",
        f"{smollm2_title(sizes)}, {batch}×1 tokens after {sizes.tokens}",
        "step",
        shapes,
        Limit("read", 4 * weights) if batch == 1 else Limit("fma", 2 * batch * weights),
        model="smollm2",
        tolerance=1e-3,
    )


def decode(sizes: Sizes, bits: Literal[16, 32]) -> Case:
    case = cases.decode(bits)
    title = case.title.replace("SmolLM2-135M", smollm2_title(sizes))
    limit = Limit("read", smollm2_weights(sizes) * bits // 8)
    if sizes == SMALL:
        settings = {"prompt": sizes.tokens, "bits": bits}
        case = replace(
            case, shapes={"input_ids": (sizes.tokens + 2,)}, settings=settings
        )
    return replace(case, title=title, limit=limit, model="smollm2")


def networks(sizes: Sizes, batch: int) -> list[Case]:
    found = {
        "minilm": cases.minilm(batch, sizes.tokens),
        "resnet50": cases.resnet(50, batch, sizes.image),
        "smollm2": step(sizes, batch),
    }
    ending = "-batch" if batch > 1 else ""
    return [replace(x, name=name + ending, model=name) for name, x in found.items()]


def cold_starts(sizes: Sizes) -> list[Case]:
    title = f"start to MiniLM's first result, {size(1, sizes.tokens)} tokens"
    # With `once`, a worker prepares nothing that pays only in later calls.
    minilm = replace(networks(sizes, 1)[0], limit=None, settings={"once": 1})
    return [
        replace(minilm, name=name, title=f"{title}, {caches} caches")
        for name, caches in zip(COLD_STARTS, ["empty", "full"], strict=True)
    ]


# The order in which cases run, in case the budget ends early. Those that measure the
# card's limits come first, since every share is relative to them. Then each kind of
# target gets one case before any gets a second. Cases that are not named here follow.
FIRST = """
    copy matmul matmul-f16 minilm resnet50 decode-bf16 attention-f16 minilm-batch-f16
    resnet50-batch-f16 gelu gemv start-cold minilm-batch resnet50-batch softmax
    layer-norm sum-rows smollm2 gelu-f16 gemv-f16 softmax-f16 layer-norm-f16
    sum-rows-f16 sum-columns sum-columns-f16 decode-f32 start-warm conv conv-f16
    attention smollm2-batch-f16 smollm2-batch
""".split()  # noqa: SIM905


def in_order(sizes: Sizes) -> list[Case]:
    """Every case, in the order in which they run."""
    models = networks(sizes, 1) + networks(sizes, sizes.batch)
    # A copy of F16 is the same work as one of F32.
    halves = [*models, *(case for case in ops(sizes, 2) if case.op != "copy")]
    every = [*ops(sizes, 4), *map(in_f16, halves), *models, *cold_starts(sizes)]
    by_name = {x.name: x for x in [*every, decode(sizes, 16), decode(sizes, 32)]}
    return [by_name[name] for name in dict.fromkeys([*FIRST, *by_name])]
