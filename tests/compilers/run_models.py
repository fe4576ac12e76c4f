"""Runs ONNX models with a `wgtensor` command, and compares with ONNX Runtime's outputs.

It is for builds that cannot run the tests in tests/onnx, such as the one under Wine.
Each model is a folder that tests/onnx/make_models.py wrote.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# The same absolute error that tests/onnx/real_models.rs allows.
TOLERANCE = 1e-3


def largest_error(command: list[str], device: str, case: Path) -> float:
    """Runs the model on the inputs of `case`, with every op on `device`."""
    inputs = [f"--input={path.stem}={path}" for path in (case / "inputs").iterdir()]
    expected = {path.stem: np.load(path) for path in (case / "outputs").iterdir()}
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--device={device}", "--no-fallback", "--repeat=1", "--json"]
        run = [*command, "run", str(case.parent / "model.onnx"), *inputs, *options]
        report = json.loads(subprocess.check_output([*run, f"--output-dir={folder}"]))
        found = {
            output["name"]: np.load(Path(folder) / f"{index}.npy")
            for index, output in enumerate(report["outputs"])
        }
    assert (report["device"], report["fallbacks"]) == (device, 0), report
    assert found.keys() == expected.keys(), report
    assert all(found[name].shape == expected[name].shape for name in found), report
    # NumPy's `max` propagates a NaN, which Python's may drop.
    return float(np.max([np.abs(found[name] - expected[name]).max() for name in found]))


def main(command: list[str], device: str, models: list[Path]) -> None:
    errors = []
    for model in models:
        cases = sorted(path for path in model.iterdir() if path.is_dir())
        assert cases, f"{model} has no inputs"
        for case in cases:
            errors.append(largest_error(command, device, case))
            print(f"{model.name} {case.name} on {device}: off by {errors[-1]:.1e}")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"an output is more than {TOLERANCE} from ONNX Runtime's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    main(arguments.command, arguments.device, arguments.model)
