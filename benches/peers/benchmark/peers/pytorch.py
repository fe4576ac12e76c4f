"""PyTorch, with timm and transformers for the models, in inference mode."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.mkldnn import to_mkldnn

from .serve import THREADS, Request, Way, arrays, repeating, serve

Works = dict[str, Callable[[], Tensor]]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def linear(x: Tensor, w: Tensor, b: Tensor | None) -> Works:
    layer = nn.Linear(1, 1, bias=b is not None)
    layer.weight = nn.Parameter(w.contiguous())
    if b is not None:
        layer.bias = nn.Parameter(b)
    return {
        "weight by rows": partial(functional.linear, x, w.contiguous(), b),
        "weight by columns": partial(functional.linear, x, w.t().contiguous().t(), b),
        "oneDNN": partial(to_mkldnn(layer), x),
    }


def conv_layouts(x: Tensor, w: Tensor, b: Tensor, stride: int) -> Works:
    padding, groups = w.shape[3] // 2, x.shape[1] // w.shape[1]
    run = partial(functional.conv2d, stride=stride, padding=padding, groups=groups)
    return {
        "NCHW": partial(run, x, w, b),
        "NHWC": partial(run, channels_last(x), channels_last(w), b),
    }


def conv(x: Tensor, w: Tensor, b: Tensor, stride: int) -> Works:
    kernel, groups = w.shape[3], x.shape[1] // w.shape[1]
    layer = nn.Conv2d(x.shape[1], len(w), kernel, stride, kernel // 2, groups=groups)
    layer.weight, layer.bias = nn.Parameter(w), nn.Parameter(b)
    packed = partial(to_mkldnn(layer), x.to_mkldnn())
    return conv_layouts(x, w, b, stride) | {"oneDNN": packed}


def frozen(model: nn.Module, *inputs: Tensor) -> Callable[[], Any]:
    """Freezes the model: constant weights, folded batch norms and oneDNN's layouts."""
    traced = torch.jit.trace(model, inputs, check_trace=False, strict=False)
    return partial(torch.jit.optimize_for_inference(traced), *inputs)


def resnet(checkpoint: str, x: Tensor) -> Works:
    import timm
    from torch.fx.experimental.optimization import fuse

    model = timm.create_model(f"local-dir:{checkpoint}", pretrained=True).eval()
    folded: Any = fuse(model)
    folded = folded.to(memory_format=torch.channels_last)
    return {"NHWC": partial(folded, channels_last(x)), "frozen": frozen(model, x)}


def pretrained(kind: str, checkpoint: str, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = getattr(transformers, kind).from_pretrained
    return load(checkpoint, dtype=dtype, attn_implementation="sdpa").eval()


def minilm(checkpoint: str, inputs: dict[str, Tensor]) -> Works:
    plain = pretrained("AutoModel", checkpoint, torch.float32)
    plain.pooler = None
    packed = to_mkldnn(deepcopy(plain))
    return {
        "eager": lambda: plain(**inputs).last_hidden_state,
        "oneDNN": lambda: packed(**inputs).last_hidden_state,
    }


def decode(checkpoint: str, tokens: Tensor, prompt: int, bits: int) -> Way:
    dtype = torch.bfloat16 if bits == 16 else torch.float32
    model = pretrained("AutoModelForCausalLM", checkpoint, dtype).to(tokens.device)
    steps = tokens[None, prompt:].split(1, dim=1)

    def reply() -> tuple[float, Tensor]:
        output = model(tokens[None, :prompt], use_cache=True, logits_to_keep=1)
        # On a GPU, this read ends the prompt's work before the clock starts.
        output.logits.argmax().item()
        start = perf_counter()
        for token in steps:
            output = model(token, past_key_values=output.past_key_values)
            output.logits.argmax().item()
        return (perf_counter() - start) / len(steps), output.logits

    return Way(
        lambda count: sum(reply()[0] for _ in range(count)),
        lambda: reply()[1].float().cpu().numpy(),
    )


def works(request: Request, inputs: dict[str, Tensor]) -> Works:
    x, *others = inputs.values()
    settings = request["settings"]
    work: Callable[[], Tensor]
    match request["op"], *others:
        case "matmul", w:
            return linear(x, w.t(), None)
        case "linear", w, b:
            return linear(x, w, b)
        case "conv", w, b:
            return conv(x, w, b, settings["stride"])
        case "attention", k, v:
            work = partial(functional.scaled_dot_product_attention, x, k, v)
        case ("softmax",):
            work = partial(torch.softmax, x, -1)
        case "layer-norm", w, b:
            work = partial(functional.layer_norm, x, w.shape, w, b)
        case "gelu", b, y:
            return {"eager": lambda: functional.gelu(x + b).add_(y)}
        case ("exp",):
            work = x.exp
        case ("sum",):
            work = partial(x.sum, settings["axis"])
        case ("transpose",):
            return {"eager": lambda: x.t().contiguous()}
        case "add", y:
            work = partial(torch.add, x, y)
        case ("resnet",):
            return resnet(request["checkpoint"], x)
        case "minilm", *_:
            return minilm(request["checkpoint"], inputs)
        case _:
            return {}
    return {"eager": work}


def prepare(work: Callable[[], Tensor]) -> Way:
    return Way(repeating(work), lambda: work().to_dense().contiguous().numpy())


def load(request: Request) -> dict[str, Way]:
    inputs = {k: torch.from_numpy(v) for k, v in arrays(request["inputs"]).items()}
    if request["op"] == "decode":
        tokens, settings = inputs["input_ids"], request["settings"]
        return {"transformers": decode(request["checkpoint"], tokens, **settings)}
    return {way: prepare(work) for way, work in works(request, inputs).items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    torch.set_float32_matmul_precision("highest")
    with torch.inference_mode():
        serve(torch.__version__, load)
