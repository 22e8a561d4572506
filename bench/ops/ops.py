#!/usr/bin/env python3
"""Time every op, forward and backward, beside PyTorch's on one thread. Fail if one takes 1.3 times as long."""

from __future__ import annotations

import argparse
import ctypes
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from rows import ROWS
from torch.autograd import functional as derivatives
from torch.nn import functional

MOST_SLOWDOWN = 1.3
DTYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16}

# The ops that PyTorch has under another name, or with other arguments. Tensors come first, and then numbers.
OPS: dict[str, Callable[..., Any]] = {
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "pow_number": torch.pow,
    "clamp": lambda x: x.clamp(0.3, 0.6),
    "max": torch.amax,
    "min": torch.amin,
    "norm": lambda x, *axis: torch.linalg.vector_norm(x, 2, *axis),
    "logsumexp": lambda x, axis=(0, 1): x.logsumexp(axis),
    "topk": lambda x, k: x.topk(k).values,
    "clone": lambda x: x.clone(memory_format=torch.contiguous_format),
    "reshape": lambda x: x.reshape(-1),
    "transpose": lambda x: x.transpose(0, 1),
    "permute": lambda x: x.permute(0, 2, 3, 1).contiguous(),
    "expand": lambda x, rows: x.expand(rows, -1),
    "slice": lambda x, end: x[:, :end],
    "select": lambda x, index: x[index],
    "split": lambda x, size: x.split(size)[0],
    "concat": lambda a, b, axis: torch.cat([a, b], axis),
    "stack": lambda a, b, axis: torch.stack([a, b], axis),
    "pad": lambda x: functional.pad(x, [1, 1, 1, 1]),
    "to": lambda x, like: x.to(like.dtype),
    "gather": lambda x, index, axis: x.gather(axis, index),
    "index_select": lambda x, index, axis: x.index_select(axis, index),
    "scatter_add": lambda x, index, source, axis: x.scatter_add(axis, index, source),
    "conv2d": lambda x, w, b, stride, groups: functional.conv2d(x, w, b, stride, w.size(2) // 2, 1, groups),
    "max_pool2d": lambda x, size: functional.max_pool2d(x, size, 2),
    "avg_pool2d": lambda x, size: functional.avg_pool2d(x, size, 2),
    "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w),
    "batch_norm": lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
    "dropout": lambda x: functional.dropout(x, 0.1),
    "attention": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    "log_sigmoid": functional.logsigmoid,
    "flip": lambda x, axis: x.flip(axis),
    "sort": lambda x, axis: x.sort(axis).values,
    "roll": lambda x, axis: x.roll(100, axis),
    "einsum": lambda a, b: torch.einsum("bij,bjk->bik", a, b),
    "conv_transpose2d": lambda x, w, b: functional.conv_transpose2d(x, w, b, 2, 1),
    "group_norm": lambda x, w, b: functional.group_norm(x, 8, w, b),
    "interpolate": lambda x, blends: functional.interpolate(x, 112, mode="bilinear" if blends else "nearest"),
    "rotary": lambda x: rotary(x, torch.arange(x.size(-2))[:, None] * 1e4 ** -torch.arange(0, 1, 2 / x.size(-1))),
    "jacobian": lambda x: derivatives.jacobian(lambda t: t.softmax(0), x, create_graph=x.requires_grad),
    "hessian": lambda x: derivatives.hessian(lambda t: t.logsumexp(0), x, create_graph=x.requires_grad),
    "jvp": lambda x, v: derivatives.jvp(lambda t: t.softmax(0), x, v, create_graph=x.requires_grad)[1],
    "cholesky": lambda x: torch.linalg.cholesky(dominant(x)),
    "solve": lambda a, b: torch.linalg.solve(dominant(a), b),
    "solve_triangular": lambda a, b: torch.linalg.solve_triangular(dominant(a), b, upper=False),
    "inv": lambda x: torch.linalg.inv(dominant(x)),
    "slogdet": lambda x: torch.linalg.slogdet(x)[1],
    "eigh": lambda x: torch.linalg.eigh(x)[1],
    "qr": lambda x: torch.linalg.qr(x)[0],
    "svd": lambda x: torch.linalg.svd(x, full_matrices=False)[0],
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint(1000, x.shape),
}


def dominant(x: Any) -> Any:
    return x + x.size(-1) * torch.eye(x.size(-1), dtype=x.dtype)


def rotary(x: Any, angles: Any) -> Any:
    a, b = x.chunk(2, -1)
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([a * cosines - b * sines, a * sines + b * cosines], -1)


def argument_of(word: str) -> Any:
    if "[" not in word:
        return float(word) if "." in word else int(word)
    kind, shape = word.split("[")[0], [int(size) for size in re.findall(r"\d+", word.split("[")[1])]
    if kind == "bool":
        return torch.rand(shape) < 0.5
    if kind.startswith("<"):
        return torch.randint(int(kind[1:]), shape)
    values = (0.1 + 0.8 * torch.rand(shape)).to(DTYPES[kind])
    return values.mT if word.endswith("T") else values


def least_microseconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 4 or sum(times) < 0.02:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def time_torch(row: str) -> list[float]:
    name, *words = row.split()
    op = OPS.get(name) or getattr(functional, name, None) or getattr(torch, name)
    arguments = [argument_of(word) for word in words]
    forward = least_microseconds(lambda: op(*arguments))
    inputs = [x.requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
    y = op(*arguments)
    if not y.requires_grad:
        return [forward, 0]
    ones = torch.ones(y.shape, dtype=y.dtype)

    def differentiate() -> None:
        for x in inputs:
            x.grad = None
        y.backward(ones, retain_graph=True)

    return [forward, least_microseconds(differentiate)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="built from ops.cpp")
    parser.add_argument("--only", default="", help="a pattern for the rows")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    trim_threshold, mmap_max = -1, -4  # freed memory is kept, or page faults would be most of PyTorch's time
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)

    ratios: dict[str, float] = {}
    print(f"{'microseconds':64}{'ours':>9}{'PyTorch':>9}{'speed-up':>9}")
    with subprocess.Popen([args.program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdin and program.stdout
        for row in filter(re.compile(args.only).search, ROWS):
            best = [math.inf] * 4
            for _ in range(args.rounds):
                print(row, file=program.stdin, flush=True)
                times = [*map(float, program.stdout.readline().split()), *time_torch(row)]
                best = [min(pair) for pair in zip(best, times, strict=True)]
            for label, ours, theirs in ((row, best[0], best[2]), (f"{row}, backward", best[1], best[3])):
                if ours and theirs:
                    ratios[label] = theirs / ours
                    print(f"{label:64}{ours:9.1f}{theirs:9.1f}{theirs / ours:9.2f}", flush=True)

    slow = {label: 1 / ratio for label, ratio in ratios.items() if ratio * MOST_SLOWDOWN < 1}
    mean = math.exp(sum(map(math.log, ratios.values())) / len(ratios))
    print(f"\n{len(ratios)} times, whose speed-ups have a geometric mean of {mean:.2f}.")
    for label, times_slower in slow.items():
        print(f"SLOW {label}: {times_slower:.2f} times PyTorch's time")
    sys.exit(1 if slow else 0)


if __name__ == "__main__":
    main()
