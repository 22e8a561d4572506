#!/usr/bin/env python3
"""Print the benchmark table: Mantissa and the installed peers in turn, the best of several rounds for each."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GEMM_SIZE = 1024
ROWS = [
    *(("gemm", precision) for precision in ("fp64", "fp32", "bf16", "fp16")),
    ("tiny", "fp32"),
    *(("mlp", precision) for precision in ("fp32", "bf16", "fp16")),
    *(("cnn", precision) for precision in ("fp32", "bf16")),
    *(("gpt", precision) for precision in ("fp32", "bf16", "fp16")),
]
# Each peer's label, its environment's folder, and its name in peers.py.
PEERS = [("PyTorch MKL", "mkl", "torch"), ("PyTorch OpenBLAS", "openblas", "torch"), ("JAX", "jax", "jax")]
STEPS = ["eager", "compiled"]
HOPELESS = 5  # a peer this many times slower than the fastest is not timed again


@dataclass
class Row:
    workload: str
    precision: str
    ms: dict[str, float] = field(default_factory=dict)  # eager, and for a training step compiled
    megabytes: dict[str, float] = field(default_factory=dict)
    peak_gflops: float = 0
    peers: dict[str, float] = field(default_factory=dict)

    def cells(self) -> list[str]:
        ours = min(self.ms.values())
        times = [show_time(self.ms[step]) if step in self.ms else "" for step in STEPS]
        detail = " / ".join(f"{size:.0f}" for size in self.megabytes.values()) + " MB"
        if self.workload == "gemm":
            gflops = 2 * GEMM_SIZE**3 / ours / 1e6
            detail = f"{gflops:.0f} GFLOP/s" + (f", {gflops / self.peak_gflops:.0%}" if self.peak_gflops else "")
        peer = ["", "", ""]
        if self.peers:
            name = min(self.peers, key=lambda label: self.peers[label])
            peer = [name, show_time(self.peers[name]), f"{self.peers[name] / ours:.2f} x"]
        return [f"{self.workload} {self.precision}", *times, detail, *peer]


def show_time(ms: float) -> str:
    return f"{ms * 1000:.1f} us" if ms < 1 else f"{ms:.2f} ms"


def measure(command: list[str]) -> Any:
    # Settings that hold OpenBLAS to an older CPU would flatter us.
    env = {key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if "which need capability" in result.stderr or "cannot run" in result.stderr:
        raise NotImplementedError(result.stderr.strip())
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def find_peers(args: argparse.Namespace) -> list[tuple[str, str, str]]:
    """Each installed peer's label, Python, and name in peers.py. On a GPU, that is this Python's PyTorch."""
    if args.device == "cpu":
        found = [(label, args.peers / folder / "bin/python", name) for label, folder, name in PEERS]
        return [(label, str(python), name) for label, python, name in found if python.exists()]
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    has_torch = subprocess.run(probe, capture_output=True, check=False).returncode == 0
    return [("PyTorch", sys.executable, "torch")] if has_torch else []


def time_row(row: Row, peers: list[tuple[str, str, str]], args: argparse.Namespace) -> None:
    common = [row.precision, "--device", args.device, "--threads", str(args.threads), "--seconds", str(args.seconds)]
    script = str(Path(__file__).with_name("peers.py"))
    for _ in range(args.rounds):
        if row.workload == "gemm" and args.device == "cpu":
            row.peak_gflops = max(row.peak_gflops, measure([args.bench, "peak", *common])["gflops"])
        for step in STEPS[:1] if row.workload == "gemm" else STEPS:
            result = measure([args.bench, row.workload, *common, "--step", step])
            row.ms[step] = min(result["ms"], row.ms.get(step, result["ms"]))
            row.megabytes[step] = result["peak_mb"]
        for label, python, name in peers:
            if row.peers.get(label, 0) <= HOPELESS * min(row.peers.values(), default=0):
                ms = measure([python, script, name, row.workload, *common])["ms"]
                row.peers[label] = min(ms, row.peers.get(label, ms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", required=True, help="the program built from bench.cpp")
    parser.add_argument("--peers", type=Path, required=True, help="the folder that `make peers` fills")
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    args = parser.parse_args()

    print(f"On {args.device}. Instruction set {measure([args.bench, 'peak', 'fp32'])['isa']}, {args.threads} threads.")
    peers = find_peers(args)
    if not peers:
        print(
            "No peers are installed.",
            "`make peers` gets them." if args.device == "cpu" else "They need PyTorch with CUDA.",
        )
    layout = "| {:<10} | {:>9} | {:>9} | {:>24} | {:<16} | {:>9} | {:>8} |"
    print("\n" + layout.format("row", *STEPS, "share of peak, or memory", "fastest peer", "its time", "speed-up"))
    print("|---|---:|---:|---:|---|---:|---:|")
    for workload, precision in ROWS:
        if args.only in f"{workload} {precision}":
            row = Row(workload, precision)
            try:
                time_row(row, peers, args)
                print(layout.format(*row.cells()), flush=True)
            except NotImplementedError:
                print(layout.format(f"{workload} {precision}", "skipped", "", "the GPU lacks it", "", "", ""))


if __name__ == "__main__":
    main()
