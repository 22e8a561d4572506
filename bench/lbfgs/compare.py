#!/usr/bin/env python3
"""Count the problems that Mantissa's LBFGS, SciPy's L-BFGS-B and PyTorch's LBFGS solve. Usage: compare.py LIBRARY

All get the same functions, history and budget, and tolerances of zero. Needs SciPy and PyTorch.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from typing import Any

import numpy as np
import scipy.optimize
import torch

EVALUATIONS = 2000
SETS = ["standard", "start x 10", "units 1e-3 to 1e3"]

library = ctypes.CDLL(sys.argv[1])
library.problem_name.restype = ctypes.c_char_p
library.solve.restype = library.evaluate.restype = ctypes.c_double


def pointer(array: Any) -> Any:
    return array.ctypes.data_as(ctypes.c_void_p)


def start(index: int) -> Any:
    x = np.zeros(100)
    return x[: library.problem_start(index, pointer(x))].copy()


def evaluate(index: int, x: Any) -> tuple[float, Any]:
    gradient = np.zeros(len(x))
    return library.evaluate(index, pointer(np.ascontiguousarray(x)), pointer(gradient)), gradient


def with_mantissa(index: int, history: int) -> float:
    return float(library.solve(index, EVALUATIONS, history))


def with_scipy(index: int, history: int) -> float:
    options = {"maxcor": history, "maxfun": EVALUATIONS, "maxiter": EVALUATIONS, "ftol": 0, "gtol": 0, "maxls": 40}
    result = scipy.optimize.minimize(
        lambda x: evaluate(index, x), start(index), jac=True, method="L-BFGS-B", options=options
    )
    return evaluate(index, result.x)[0]


def with_pytorch(index: int, history: int) -> float:
    x = torch.tensor(start(index), requires_grad=True)
    optimizer = torch.optim.LBFGS([x], 1, EVALUATIONS, EVALUATIONS, 0, 0, history, "strong_wolfe")

    def closure() -> Any:
        loss, gradient = evaluate(index, x.detach().numpy())
        x.grad = torch.from_numpy(gradient)
        return torch.tensor(loss, dtype=torch.float64)

    with contextlib.suppress(IndexError, OverflowError, RuntimeError, ZeroDivisionError):  # judge where it gave up
        optimizer.step(closure)
    return evaluate(index, x.detach().numpy())[0]


def main() -> None:
    solvers = {
        "Mantissa": with_mantissa,
        f"SciPy {scipy.__version__}": with_scipy,
        f"PyTorch {torch.__version__}": with_pytorch,
    }
    count = library.standard_count()
    print(f"| solved, of {count} | history | " + " | ".join(solvers) + " |\n|---|---:|---:|---:|---:|")
    notes = []
    for history in (10, 100):
        for number, label in enumerate(SETS):
            cells = []
            for name, solver in solvers.items():
                indices = range(number * count, (number + 1) * count)
                missed = [i for i in indices if not library.is_solved(i, ctypes.c_double(solver(i, history)))]
                cells.append(str(count - len(missed)))
                if missed:
                    notes.append(
                        f"{label}, history {history}: {name} misses "
                        + ", ".join(library.problem_name(i).decode() for i in missed)
                    )
            print(f"| {label} | {history} | " + " | ".join(cells) + " |", flush=True)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
