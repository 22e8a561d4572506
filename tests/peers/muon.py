"""Muon against PyTorch's, step by step. Usage: muon.py MUON"""

import itertools
import subprocess
import sys
import tempfile

import numpy as np
import torch

OPTIONS = {
    "original": {},
    "match_rms_adamw": {"lr": 0.01, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
}

torch.manual_seed(0)
for (rows, columns), name in itertools.product(((24, 64), (70, 20), (32, 32)), OPTIONS):
    start, x, y = 0.1 * torch.randn(rows, columns), torch.randn(50, 128, columns), torch.randn(50, 128, rows)
    with tempfile.TemporaryDirectory() as folder:
        for key, values in {"w": start, "x": x, "y": y}.items():
            np.save(f"{folder}/{key}.npy", values.numpy())
        subprocess.run([sys.argv[1], folder, name], check=True)
        ours = torch.from_numpy(np.load(f"{folder}/trajectory.npy"))

    w = torch.nn.Parameter(start.clone())
    muon = torch.optim.Muon([w], **OPTIONS[name])
    worst = 0.0
    for step in range(len(x)):
        muon.zero_grad()
        torch.nn.functional.mse_loss(x[step] @ w.T, y[step]).backward()
        muon.step()
        worst = max(worst, ((ours[step] - w).norm() / (w - start).norm()).item())
    assert worst < 0.03, (rows, columns, name, worst)  # both orthogonalise in bf16, whose roundings soon differ
    print(f"Muon, {rows} x {columns}, {name}: 50 steps stay within {worst:.1e} of the distance travelled")
