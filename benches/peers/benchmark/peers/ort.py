"""ONNX Runtime, with its inputs and its output bound in advance."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from .serve import THREADS, Request, Way, aligned, arrays, repeating, serve


def session_options(inputs: dict[str, np.ndarray]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # The models have these symbolic sizes. Fixing them lets ONNX Runtime fold the shape
    # arithmetic.
    first = next(iter(inputs.values()))
    for name, axis in {"batch": 0, "batch_size": 0, "sequence_length": 1}.items():
        if axis < first.ndim:
            options.add_free_dimension_override_by_name(name, first.shape[axis])
    return options


def session(file: str, inputs: dict[str, np.ndarray]) -> Any:
    options = session_options(inputs)
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def prepare(file: Request) -> Way:
    inputs = arrays(file["inputs"])
    model = session(file["file"], inputs)
    name = model.get_outputs()[0].name
    output = aligned(model.run([name], inputs)[0])
    binding = model.io_binding()
    for key, array in inputs.items():
        binding.bind_cpu_input(key, array)
    binding.bind_output(name, "cpu", 0, np.float32, output.shape, output.ctypes.data)
    run = partial(model.run_with_iobinding, binding)

    # The binding holds only the inputs' addresses, so this keeps them alive.
    def result(_: object = inputs) -> np.ndarray:
        output.fill(np.nan)
        run()
        return output

    return Way(repeating(run), result)


def load(request: Request) -> dict[str, Way]:
    return {file["way"]: prepare(file) for file in request["onnx"]}


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    serve(onnxruntime.__version__, load)
