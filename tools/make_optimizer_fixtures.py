#!/usr/bin/env python3
"""Write tests/fixtures/optimizers.txt: the weights that PyTorch's optimizers reach, step by step, in fp64.

tests/optim/first_order_test.cpp runs the same problem with the same settings. Needs PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, optim

STEPS = 12

CASES: dict[str, Callable[[Tensor, Tensor], optim.Optimizer]] = {
    "sgd": lambda w, b: optim.SGD([w, b], lr=0.1),
    "sgd_momentum": lambda w, b: optim.SGD([w, b], lr=0.1, momentum=0.9, weight_decay=0.01),
    "sgd_nesterov": lambda w, b: optim.SGD([w, b], lr=0.1, momentum=0.8, weight_decay=0.1, nesterov=True),
    "adam": lambda w, b: optim.Adam([w, b]),
    "adam_decay": lambda w, b: optim.Adam([w, b], lr=0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1),
    "adamw": lambda w, b: optim.AdamW([w, b], lr=0.05),
    "adamw_groups": lambda w, b: optim.AdamW(
        [{"params": [w]}, {"params": [b], "lr": 0.2, "weight_decay": 0}], lr=0.05, betas=(0.9, 0.99), weight_decay=0.3
    ),
    "adam_cosine": lambda w, b: optim.Adam([w, b], lr=0.1),
    "sgd_step_decay": lambda w, b: optim.SGD([w, b], lr=0.3, momentum=0.5),
}


def wave(rows: int, columns: int, rate: float) -> Tensor:
    return torch.sin(rate * torch.arange(1, rows * columns + 1, dtype=torch.float64)).reshape(rows, columns)


def trajectory(name: str) -> list[str]:
    w, b = wave(2, 3, 0.7).requires_grad_(), wave(1, 2, 1.3).requires_grad_()
    optimizer = CASES[name](w, b)
    schedule: optim.lr_scheduler.LRScheduler | None = None
    if name.endswith("cosine"):
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, eta_min=0.01)
    elif name.endswith("step_decay"):
        schedule = optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)

    lines = []
    for step in range(STEPS):
        optimizer.zero_grad()
        y = wave(4, 3, 1.1 + step) @ w.T
        if step % 3 != 1:  # every third step, b has no gradient
            y = y + b
        (torch.tanh(y) - wave(4, 2, 0.4)).square().mean().backward()
        optimizer.step()
        if schedule:
            schedule.step()
        lines.append(" ".join([name, *(f"{v:.15g}" for v in w.flatten().tolist() + b.flatten().tolist())]))
    return lines


def main() -> None:
    header = f"# Written by tools/make_optimizer_fixtures.py with PyTorch {torch.__version__}: case, then w and b"
    path = Path(__file__).parent.parent / "tests/fixtures/optimizers.txt"
    path.write_text("\n".join([header, *(line for name in CASES for line in trajectory(name))]) + "\n")


if __name__ == "__main__":
    main()
