"""ONNX Runtime for the `gpu` part: `ort_gpu webgpu`, or `ort_gpu cpu` as the reference."""

import gc
import sys
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from ..jobs import Arrays
from . import ort
from .serve import Request, Way, on_device, repeating, serve, subset

PROVIDER = "WebGpuExecutionProvider"
SETTINGS = {
    # wgtensor sums F16 products in F32. Not all of the plugin's kernels heed this.
    "enableMatmulFp32Accumulation": "1",
    # Without this, a model's ops on token ids and masks run on the CPU.
    "enableInt64": "1",
}


def inputs_of(request: Request, file: Request) -> Arrays:
    """The file of a large input holds only its first numbers, which are repeated."""
    inputs = {}
    for name, path in file["inputs"].items():
        whole = np.resize(np.load(path), request["shapes"][name])
        inputs[name] = np.ascontiguousarray(
            whole.transpose(file["axes"] or range(whole.ndim))
        )
    return inputs


def compared(request: Request, file: Request, output: np.ndarray) -> np.ndarray:
    """Restores the case's axis order, and returns the values that are compared."""
    if file["axes"]:
        # `MultiHeadAttention` also joins its heads into one axis.
        last = request["shapes"]["v"][3] if output.ndim == 3 else output.shape[3]
        output = output.reshape(*output.shape[:2], -1, last)
        output = output.transpose(np.argsort(file["axes"]))
    return output.flat[subset(request, output.size)].astype(np.float32)


def load_on_cpu(request: Request) -> dict[str, Way]:
    def prepare(file: Request) -> Way:
        inputs = inputs_of(request, file)
        run = partial(ort.session(file["file"], inputs).run, None, inputs)
        return Way(repeating(run), lambda: compared(request, file, run()[0]))

    return {file["way"]: prepare(file) for file in request["onnx"][:1]}


def webgpu_session(request: Request, file: str, inputs: Arrays, captures: bool) -> Any:
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == PROVIDER]
    if not devices:
        raise RuntimeError("the plugin found no adapter")
    options = ort.session_options(inputs)
    # Its errors also come as exceptions.
    options.log_severity_level = 4
    options.enable_mem_pattern = not captures
    settings = SETTINGS | {"enableGraphCapture": str(int(captures))}
    options.add_provider_for_devices(devices[:1], settings)
    if not request["checkpoint"]:
        # Otherwise an op that fell back to the CPU would be timed as the plugin's.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # By default, a session that fails on the GPU is made again on the CPU.
    return onnxruntime.InferenceSession(file, options, enable_fallback=False)


def prepare(request: Request, file: Request, captures: bool) -> Way:
    inputs = inputs_of(request, file)
    session = webgpu_session(request, file["file"], inputs, captures)

    def upload(array: np.ndarray) -> Any:
        make = session.create_ortvalue_from_shape_and_type
        value = make(list(array.shape), array.dtype.type, "webgpu")
        onnxruntime.copy_tensors([OrtValue.ortvalue_from_numpy(array)], [value])
        return value

    binding, values = session.io_binding(), {k: upload(v) for k, v in inputs.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    # One run that is not captured allocates the output, which the later runs all write.
    uncaptured = onnxruntime.RunOptions()
    uncaptured.add_run_config_entry("gpu_graph_id", "-1")
    binding.bind_output("out", "webgpu")
    session.run_with_iobinding(binding, uncaptured)
    values["out"] = binding.get_outputs()[0]
    binding.bind_ortvalue_output("out", values["out"])
    run = partial(session.run_with_iobinding, binding)
    # The first run is captured, so it takes a second to test the replay.
    run()

    # A run returns once it is submitted. The queue is in order, so any read waits for it.
    few = np.zeros(4, np.float32)
    read = [upload(few)], [OrtValue.ortvalue_from_numpy(few)]
    wait = partial(onnxruntime.copy_tensors, *read)

    def result(_: object = values) -> np.ndarray:
        run()
        return compared(request, file, binding.copy_outputs_to_cpu()[0])

    return Way(on_device(request, run, wait), result)


def load_on_webgpu(request: Request) -> dict[str, Way]:
    """Prepares every way that works, and fails only if none does.

    The plugin lacks some operators, and cannot capture every model as a graph.
    """
    gc.collect()
    wanted = {file["way"]: (file, False) for file in request["onnx"]}
    if request["checkpoint"] and not request["settings"].get("once"):
        wanted |= {f"{way}, captured": (x, True) for way, (x, _) in wanted.items()}
    ways, errors = {}, []
    for name, (file, captures) in wanted.items():
        try:
            ways[name] = prepare(request, file, captures)
        except Exception as error:  # noqa: BLE001
            errors.append(f"{name}: {error}")
    if errors and not ways:
        raise RuntimeError(errors[0])
    for text in errors:
        print(f"    The WebGPU plugin has no way {text}", file=sys.stderr)
    return ways


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    if sys.argv[1] == "cpu":
        serve(onnxruntime.__version__, load_on_cpu)
    else:
        import onnxruntime_ep_webgpu

        library = onnxruntime_ep_webgpu.get_library_path()
        onnxruntime.register_execution_provider_library("webgpu", library)
        serve(version("onnxruntime-ep-webgpu"), load_on_webgpu, "webgpu")
