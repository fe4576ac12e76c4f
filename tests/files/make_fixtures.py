"""Writes the files in fixtures/ with NumPy and Python's safetensors.

Needs numpy, torch and safetensors. The values are those of `sample` in samples.rs.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.format import write_array
from numpy.typing import NDArray
from safetensors.torch import save_file

FIXTURES = Path(__file__).parent / "fixtures"
FLOATS = [1.5, -2.25, 0.0, -0.0, float("inf"), 2.0**-14]
SAMPLES: dict[str, list[Any]] = {
    "float16": FLOATS,
    "float32": FLOATS,
    "float64": [0.1, -1e300, 0.0, -0.0, float("inf"), 5e-324],
    "int8": [1, -2, 0, 100, -128, 127],
    "int32": [1, -2, 0, 0x01020304, -(2**31), 2**31 - 1],
    "int64": [1, -2, 0, 2**53 + 1, -(2**63), 2**63 - 1],
    "uint8": [1, 2, 0, 100, 128, 255],
    "uint32": [1, 2, 0, 0x01020304, 2**31, 2**32 - 1],
    "bool": [True, False, False, True, True, False],
}


def sample(dtype: str) -> NDArray[Any]:
    return np.array(SAMPLES[dtype], dtype=dtype).reshape(2, 3)


def write_npy_files() -> None:
    for dtype in SAMPLES:
        array = sample(dtype)
        np.save(FIXTURES / f"{dtype}.npy", array)
        if array.itemsize > 1:
            big_endian = array.astype(array.dtype.newbyteorder(">"))
            np.save(FIXTURES / f"{dtype}_big_endian.npy", big_endian)
    for major in (2, 3):
        with (FIXTURES / f"version_{major}.npy").open("wb") as file:
            write_array(file, sample("float32"), version=(major, 0))

    counting = np.arange(1, 25, dtype="float32")
    others: dict[str, NDArray[Any]] = {
        "fortran": counting[:6].reshape(2, 3, order="F"),
        "fortran_rank_3": np.asfortranarray(counting.reshape(2, 3, 4)),
        "vector": counting[:3],
        "scalar": np.array(7, dtype="float32"),
        "empty": np.zeros((0, 3), dtype="float32"),
        "complex64": np.zeros(1, dtype="complex64"),
        "int16": np.zeros(1, dtype="int16"),
        "str": np.array(["a"]),
        "structured": np.zeros(1, dtype=[("x", "float32")]),
    }
    for name, array in others.items():
        np.save(FIXTURES / f"{name}.npy", array)


def write_safetensors_files() -> None:
    tensors = {dtype: torch.from_numpy(sample(dtype)) for dtype in SAMPLES}
    tensors["bfloat16"] = tensors["float32"].bfloat16()
    tensors["scalar"] = torch.tensor(7.0)
    tensors["empty"] = torch.zeros(0, 3)
    save_file(tensors, FIXTURES / "every_dtype.safetensors", {"format": "pt"})

    float8 = {"quantized": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    save_file(float8, FIXTURES / "float8.safetensors")

    weight_map: dict[str, str] = {}
    for number, names in enumerate([["float32", "bool"], ["int64"]], start=1):
        shard = f"sharded-{number:05}-of-00002.safetensors"
        save_file({name: tensors[name] for name in names}, FIXTURES / shard)
        weight_map |= dict.fromkeys(names, shard)
    index = {"metadata": {}, "weight_map": weight_map}
    text = json.dumps(index, indent=2) + "\n"
    (FIXTURES / "sharded.safetensors.index.json").write_text(text)


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    write_npy_files()
    write_safetensors_files()
