"""PyTorch for the `gpu` part: `pytorch_gpu eager|graph DEVICE`.

Without CUDA the same code runs on the CPU, except for `wait` and `captured`.
"""

import gc
import sys
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..gpu import networks
from . import pytorch
from .pytorch import Works, channels_last
from .serve import THREADS, Request, Way, on_device, serve, subset

IS_GRAPH = sys.argv[1] == "graph"
DEVICE = torch.device(sys.argv[2] if torch.cuda.is_available() else "cpu")
IS_CUDA = DEVICE.type == "cuda"


def wait() -> None:
    if IS_CUDA:
        torch.cuda.synchronize()


def captured(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Replays the work as a CUDA graph, after the warm-up that PyTorch's manual asks for."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    wait()
    with torch.cuda.stream(stream):
        for _ in range(2):
            work()
    wait()
    with torch.cuda.graph(graph, stream=stream):
        output = work()

    # The graph holds only the addresses of the work's tensors, so this keeps them alive.
    def replay(_: object = work) -> Tensor:
        graph.replay()
        return output

    return replay


def tensor(file: str, shape: list[int]) -> Tensor:
    """The file of a large input holds only its first numbers, which are repeated."""
    stored = torch.from_numpy(np.load(file)).to(DEVICE).flatten()
    copies = -(-prod(shape) // len(stored))
    return stored.repeat(copies)[: prod(shape)].view(shape)


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(q, k, v)


def op(request: Request, inputs: dict[str, Tensor]) -> Works:
    operands = list(inputs.values())
    match request["op"], request["dtype"]:
        case "copy", _:
            return {"clone": operands[0].clone}
        case "matmul", _:
            return {"eager": partial(torch.matmul, *operands)}
        case "linear", _:
            return {"eager": partial(functional.linear, *operands)}
        case "conv", _:
            x, w, b = operands
            return pytorch.conv_layouts(x, w, b, request["settings"]["stride"])
        case "attention", "float16":
            flash = {"FlashAttention-2": partial(flash_attention, *operands)}
            return pytorch.works(request, inputs) | flash
        case _:
            return pytorch.works(request, inputs)


def network(request: Request, inputs: dict[str, Tensor]) -> Works:
    from torch.fx.experimental.optimization import fuse

    dtype = getattr(torch, request["dtype"])
    if request["op"] != "resnet":
        model = networks.load(request["op"], request["checkpoint"], dtype).to(DEVICE)
        return {"transformers": partial(model, *inputs.values())}
    # The batch norms are folded in F32, before the weights are rounded.
    model = networks.load("resnet", request["checkpoint"], torch.float32)
    model = fuse(model, inplace=True).to(DEVICE, dtype)
    nhwc = deepcopy(model).to(memory_format=torch.channels_last)
    x = inputs["x"]
    return {"NCHW": partial(model, x), "NHWC": partial(nhwc, channels_last(x))}


def last_token(request: Request, tokens: Tensor) -> Callable[[], Tensor]:
    """A graph has fixed shapes, so it replays only the last step of the decoding."""
    dtype = torch.bfloat16 if request["settings"]["bits"] == 16 else torch.float32
    step = networks.load("decode", request["checkpoint"], dtype).to(DEVICE)
    cache = step.model(tokens[None, :-1], use_cache=True).past_key_values
    past = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    return partial(step, tokens[None, -1:], *past)


def prepare(request: Request, work: Callable[[], Tensor]) -> Way:
    run = captured(work) if IS_GRAPH else work

    def choose() -> object:
        return run().argmax().item()

    def result() -> np.ndarray:
        flat = run().flatten()
        return np.asarray(flat[subset(request, len(flat))].float().cpu().numpy())

    timed = choose if request["op"] == "decode" else run
    return Way(on_device(request, timed, wait), result)


def load(request: Request) -> dict[str, Way]:
    # The other workers share the card's memory, so release what the last job used.
    gc.collect()
    torch.cuda.empty_cache()
    shapes, settings = request["shapes"], request["settings"]
    inputs = {k: tensor(file, shapes[k]) for k, file in request["inputs"].items()}
    if request["op"] != "decode":
        works = (network if request["checkpoint"] else op)(request, inputs)
    elif IS_GRAPH:
        works = {"transformers": last_token(request, inputs["input_ids"])}
    else:
        tokens = inputs["input_ids"]
        return {
            "transformers": pytorch.decode(request["checkpoint"], tokens, **settings)
        }
    return {name: prepare(request, work) for name, work in works.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    # wgtensor keeps F32 as F32 and sums F16 in F32. cuDNN would use TF32 by default.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True
    if IS_CUDA:
        torch.cuda.set_device(DEVICE)
    name = torch.cuda.get_device_name(DEVICE) if IS_CUDA else "cpu"
    with torch.inference_mode():
        serve(torch.__version__, load, name)
