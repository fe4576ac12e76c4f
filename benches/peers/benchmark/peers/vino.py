"""OpenVINO, at F32 and with fixed shapes, on inputs that it shares."""

import sys
from typing import Any

import numpy as np

from .serve import THREADS, Request, Way, arrays, repeating, serve

# Importing OpenVINO reports to its makers, unless this module cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino

SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_NUM_THREADS": THREADS,
}
CORE = openvino.Core()


def prepare(file: Request) -> Way:
    inputs = arrays(file["inputs"])
    model = CORE.read_model(file["file"])
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = CORE.compile_model(model, "CPU", SETTINGS).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))

    def run() -> Any:
        return request.infer(share_outputs=True)

    # The request holds only the inputs' addresses, so this keeps them alive.
    def result(_: object = inputs) -> np.ndarray:
        return np.asarray(run()[0])

    return Way(repeating(run), result)


def load(request: Request) -> dict[str, Way]:
    files = [file for file in request["onnx"] if file["is_standard"]]
    return {file["way"]: prepare(file) for file in files}


if __name__ == "__main__":
    serve(openvino.__version__.split("-")[0], load)
