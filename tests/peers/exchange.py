#!/usr/bin/env python3
"""NumPy and safetensors write files, Mantissa reads and rewrites them, and they read those. Usage: exchange.py COPY"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SHAPES = [(), (0, 3), (5,), (2, 3, 4)]
NUMPY_TYPES = ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "b1"]
TORCH_TYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
TORCH_TYPES += ["int64", "int32", "int16", "int8", "uint8", "bool"]


def main(folder):
    random = np.random.default_rng(0)
    arrays = {}
    for kind, end, order, version, shape in itertools.product(NUMPY_TYPES, "<>", "CF", (1, 2, 3), SHAPES):
        array = np.asarray(random.uniform(-100 if kind[0] in "fi" else 0, 100, shape)).astype(end + kind, order=order)
        path = folder / f"{len(arrays)}.npy"
        with path.open("wb") as file:
            np.lib.format.write_array(file, array, (version, 0))
        arrays[path] = array
    tensors = {
        f'{kind} "é\\{shape}': (100 * torch.randn(shape)).to(getattr(torch, kind))
        for kind, shape in itertools.product(TORCH_TYPES, SHAPES)
    }
    metadata = {"format": "pt", "注": "a\nb"}
    save_file(tensors, folder / "all", metadata)

    subprocess.run([sys.argv[1], folder / "all", *arrays], check=True)
    copies = load_file(folder / "all.copy")
    results = [np.array_equal(np.load(f"{path}.copy"), array) for path, array in arrays.items()]
    results += [torch.equal(copies[name].double(), tensor.double()) for name, tensor in tensors.items()]
    results.append(safe_open(folder / "all.copy", "pt").metadata() == metadata)
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
