"""fp8-block and nvfp4 against NumPy on ml_dtypes, for a linear layer's three products. Usage: recipes.py LAYER"""

import itertools
import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
import scipy.linalg

F32 = np.float32
SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"])


def through(dtype, x):
    return x.astype(dtype).astype(F32)


def by_block(x, height, width, change):
    out = np.zeros(x.shape)
    for i, j in itertools.product(range(0, x.shape[0], height), range(0, x.shape[1], width)):
        out[i : i + height, j : j + width] = change(x[i : i + height, j : j + width])
    return out


def fp8_block(x, is_square, rounds=True):
    def change(block):
        amax = np.abs(block).max()
        scale = F32(2 ** np.floor(np.log2(448 / float(amax)))) if amax > 0 else F32(1)
        return through(ml_dtypes.float8_e4m3fn, block * scale) / scale

    return by_block(x, 128 if is_square else 1, 128, change)


def nvfp4(x, is_square, rounds=True):
    whole = F32(448 * 6) / np.abs(x).max() if x.any() else F32(1)

    def change(block):
        scale = through(ml_dtypes.float8_e4m3fn, np.abs(block).max() * whole / F32(6))
        if scale == 0:
            return 0
        codes = np.clip(block * whole / scale, -6, 6)
        return (through(ml_dtypes.float4_e2m1fn, codes) if rounds else codes) * float(scale) / float(whole)

    return by_block(x, 16 if is_square else 1, 16, change)


def hadamard(x):
    x = np.pad(x, ((0, 0), (0, -x.shape[1] % 16)))
    return (x.reshape(-1, 16) @ (SIGNS[:, None] * scipy.linalg.hadamard(16) / 4)).reshape(x.shape).astype(F32)


def expected(recipe, x, w, g, rounds_gradient=True):
    """Every operand is written with its sum along the last axis."""
    q, turn = (nvfp4, hadamard) if recipe == "nvfp4" else (fp8_block, lambda each: each)
    return {
        "y": q(x, False) @ q(w, True).T,
        "dx": q(g, False, rounds_gradient) @ q(w.T, True).T,
        "dw": q(turn(g.T), False, rounds_gradient) @ q(turn(x.T), False).T,
    }


def ours(operands, *words):
    with tempfile.TemporaryDirectory() as folder:
        for name, values in zip("xwg", operands, strict=True):
            np.save(f"{folder}/{name}.npy", values)
        subprocess.run([sys.argv[1], folder, *words], check=True)
        return {name: np.load(f"{folder}/{name}.npy") for name in ("y", "dx", "dw")}


def operands_for(tokens, inputs, outputs):
    """Rows of very different sizes, with blocks of zeros. The values are on a grid, so that the transform is exact."""
    result = []
    for rows, columns in ((tokens, inputs), (outputs, inputs), (tokens, outputs)):
        values = random.integers(-255, 256, (rows, columns)) * 2.0 ** random.integers(-11, 1, (rows, 1))
        if min(rows, columns) > 128:
            values[:128, :128] = 0
        values[16:32, -40:] = 0
        result.append(values.astype(F32) * F32(2.0 ** random.integers(-20, 5)))
    return result


random = np.random.default_rng(0)
for recipe, mode in itertools.product(("fp8-block", "nvfp4"), ("fp32", "bf16")):
    worst = 0
    for shape in ((256, 256, 256), (131, 300, 145), (1, 767, 10), (37, 5, 1)):
        for is_zero in (False, True):
            x, w, g = operands_for(*shape)
            x = x * 0 if is_zero else x
            got = ours((x, w, g), recipe, mode, "nearest")
            for name, want in expected(recipe, x, w, g).items():
                slack = 2.0**-8 * np.abs(want) if mode == "bf16" and name == "y" else 0  # y is then returned in bf16
                error = (np.abs(got[name][0] - want) - slack).max() / max(np.abs(want).max(), 1e-300)
                assert error < 1e-6, (recipe, mode, shape, name, error)
                worst = max(worst, error)
    print(f"{recipe} on {mode}: all three products agree, to {worst:.1e} of their largest values")

# The mean of many stochastic runs is the product of gradients that are scaled and saturated, but not rounded.
x, w, g = (random.standard_normal(shape).astype(F32) for shape in ((40, 24), (20, 24), (40, 20)))
got, nearest = ours((x, w, g), "nvfp4", "fp32", "stochastic"), expected("nvfp4", x, w, g)
for name in ("dx", "dw"):
    want = expected("nvfp4", x, w, g, rounds_gradient=False)[name]
    deviation = got[name].std(0) / np.sqrt(len(got[name]))
    spread, of_nearest = (
        np.sqrt(np.mean(((each - want) / deviation) ** 2)) for each in (got[name].mean(0), nearest[name])
    )
    assert spread < 1.2 < 5 < of_nearest, (name, spread, of_nearest)
    print(f"nvfp4, stochastic: the mean {name} is {spread:.2f} standard errors off; to nearest, it is {of_nearest:.0f}")
