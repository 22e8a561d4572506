#!/usr/bin/env python3
"""Print the benchmark table: Mantissa and the installed peers in turn, the best of several rounds for each.
It also writes bench.json and bench.svg into the build folder."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import research
from chart import speed_chart
from contest import ENVIRONMENT, Contestant, once
from peers import REAL_SIZES, SIZES

HERE = Path(__file__).parent
# The workloads of growth.cpp, each with its smaller count.
REPETITIONS = {
    "by_hand": 2000,
    "record_step": 1000,
    "record_loop": 1000,
    "record_arguments": 1000,
    "add_group": 2000,
    "erase": 2000,
    "sequential": 1000,
    "replace_module": 1000,
    "index_twice": 2000,
    "transposed": 2000,
    "index_select": 2000,
    "unrolled": 1000,
}
RECIPES = ("fp8-block", "nvfp4", "mxfp4")
ROWS = [
    *(f"{model} {precision}" for model in ("gpt2", "resnet18") for precision in ("fp32", "bf16")),
    "pinn fp64",
    "decode bf16",
    "gp fp64",
    "upconv fp32",
    *(f"gemm {precision}" for precision in ("fp64", "fp32", "bf16", "fp16")),
    *(f"mlp {precision}" for precision in ("fp32", "bf16", "fp16")),
    *(f"cnn {precision}" for precision in ("fp32", "bf16")),
    *(f"gpt {precision}" for precision in ("fp32", "bf16", "fp16", "fp8", *RECIPES)),
    "tiny fp32",
    "tiny fp32 eager",
    "scalar fp32 eager",
]
# Each peer's label, its environment's folder, and its name in peers.py.
PEERS = [
    ("JAX", "jax", "jax"),
    ("PyTorch MKL", "mkl", "torch"),
    ("PyTorch OpenBLAS", "openblas", "torch"),
    ("torch.compile", "mkl", "torch-compile"),
]
SCALED = ("n", "batch", "width", "inputs", "channels", "context", "length")
CHAIN = 1000  # scalar ops in one tape
HOPELESS = 3  # a peer this many times slower than the fastest is not timed again
# These are timed in turn with a row, because the machine drifts.
WIDER = {"bf16": "fp32", "fp16": "fp32", "fp8": "bf16", **dict.fromkeys(RECIPES, "fp32")}
LAYOUT = "| {:<17} | {:>9} | {:>9} | {:>17} | {:>7} | {:>11} | {:<16} | {:>9} | {:>8} |"
HEADINGS = ("row", "eager", "compiled", "GFLOP/s, of peak", "memory", "speed", "fastest peer", "its time", "speed-up")


@dataclass
class Row:
    name: str
    ours: dict[str, float] = field(default_factory=dict)  # in ms: eager, and for a training step compiled
    wider: dict[str, float] = field(default_factory=dict)  # ours in the next wider precision
    peers: dict[str, float] = field(default_factory=dict)
    gflop: float = 0
    peak_gflops: float = 0
    megabytes: float = 0
    dropped: dict[str, str] = field(default_factory=dict)  # peers that did not finish their rounds, and why

    def speed_up(self) -> tuple[float, str]:
        peer = min(self.peers, key=lambda label: self.peers[label])
        return self.peers[peer] / min(self.ours.values()), peer

    def cells(self) -> list[str]:
        rate = self.gflop / min(self.ours.values()) * 1e3
        share = f"{rate:.0f}, {rate / self.peak_gflops:.0%} of {self.peak_gflops:.0f}" if self.peak_gflops else ""
        cells = [
            self.name,
            *(show_time(self.ours[step]) if step in self.ours else "" for step in ("eager", "compiled")),
        ]
        cells += [share, f"{self.megabytes:.0f} MB" if self.gflop else ""]
        alike = self.ours.get("compiled", self.ours["eager"])
        cells += [f"{ms / alike:.2f} x {mode}" for mode, ms in self.wider.items()] or [""]
        if not self.peers:
            return [*cells, "", "", ""]
        ratio, peer = self.speed_up()
        return [*cells, peer, show_time(self.peers[peer]), f"{ratio:.2f} x"]


def show_time(ms: float) -> str:
    return f"{ms * 1000:.3g} us" if ms < 1 else f"{ms:.3g} ms" if ms < 1000 else f"{ms / 1000:.3g} s"


def sizes_of(workload: str, scale: float) -> dict[str, int]:
    sizes = SIZES.get(workload, {"length": CHAIN})
    return {name: round(size * scale) if name in SCALED else size for name, size in sizes.items()}


def gflop_of(workload: str, s: dict[str, int]) -> float:
    """Three products for each layer, but for the first, whose input wants no gradient."""
    if workload == "gemm":
        return 2 * s["n"] ** 3 / 1e9
    if workload == "mlp":
        return 2 * s["batch"] * s["width"] * (2 * s["inputs"] + 3 * s["width"] + 3 * s["classes"]) / 1e9
    if workload == "cnn":
        c, pixels = s["channels"], s["side"] ** 2
        dense = (2 * c * pixels / 16 + s["classes"]) * s["width"]
        return 2 * s["batch"] * (2 * 9 * c * pixels + 3 * 9 * 2 * c * c * pixels / 4 + 3 * dense) / 1e9
    if workload == "gpt":  # causal attention counts half
        each = s["layers"] * (12 * s["width"] + s["context"]) + s["classes"]
        return 6 * s["batch"] * s["context"] * s["width"] * each / 1e9
    if workload == "gpt2":
        return gflop_of("gpt", {**s, "width": 768, "classes": 50304})
    if workload == "resnet18":  # an image takes 1.814 G multiply-adds, of which the first layer has 0.118
        return 2 * s["batch"] * (3 * 1.814 - 0.118)
    return 0


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.build: Path = args.build
        self.common = ["--device", args.device, "--threads", str(args.threads), "--seconds", "-"]
        found = [(label, args.peers / folder / "bin/python", name) for label, folder, name in PEERS]
        self.peers = [(label, str(python), name) for label, python, name in found if python.exists()]
        if args.device != "cpu":  # on a GPU, the peer is this Python's PyTorch
            probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
            has_torch = subprocess.run(probe, capture_output=True, check=False).returncode == 0
            self.peers = [("PyTorch", sys.executable, "torch"), ("torch.compile", sys.executable, "torch-compile")]
            self.peers *= has_torch
        self.peers = [peer for peer in self.peers if not re.search(args.without, peer[0])]
        self.has_libtorch = args.device == "cpu" and (args.peers / "mkl/include/torch").exists()

    def ours(self, workload: str, precision: str, *more: str) -> list[str]:
        return [str(self.build / "bench"), workload, precision, *self.common, *more]

    def peak(self, precision: str) -> dict[str, float]:
        result: dict[str, float] = json.loads(subprocess.check_output(self.ours("peak", precision)))
        return result

    def compile(self, name: str) -> float:
        """Builds one of bench/programs, and returns the milliseconds that took."""
        torch = (self.args.peers / "mkl").resolve()
        flags = [f"-isystem{torch}/include", f"-isystem{torch}/include/torch/csrc/api/include", f"-L{torch}/lib"]
        flags += ["-ltorch", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib", "-Wl,--allow-shlib-undefined"]
        if name == "small":
            description = (self.build / "mantissa.pc").read_text().replace("${prefix}", str(self.build))
            flags = shlex.split(" ".join(re.findall(r"^(?:Cflags|Libs): (.*)", description, re.M)))
        source, program = HERE / f"programs/{name}.cpp", self.build / name
        return run_time([os.environ.get("CXX", "c++"), "-std=c++20", "-O2", str(source), *flags, "-o", str(program)])

    def libtorch(self, workload: str, *sizes: str) -> list[str]:
        if not (self.build / "libtorch").exists():
            self.compile("libtorch")
        return [str(self.build / "libtorch"), workload, str(self.args.threads), *sizes]

    def time_row(self, name: str) -> Row:
        workload, precision, *eager = name.split()
        sizes = sizes_of(workload, self.args.scale)
        settings = [f"{key}={size}" for key, size in sizes.items()]
        flags = [word for setting in settings for word in ("--size", setting)]
        row = Row(name, gflop=gflop_of(workload, sizes))
        steps = ["eager"] if eager or workload == "gemm" else ["eager", "compiled"]
        commands = {step: self.ours(workload, precision, *flags, "--step", step) for step in steps}
        own_times = dict.fromkeys(steps, row.ours)
        if wider := WIDER.get(precision):
            commands[wider] = self.ours(workload, wider, *flags, "--step", steps[-1])
            own_times[wider] = row.wider
        for label, python, peer in self.peers:
            can_run = precision not in ("fp8", *RECIPES) and workload != "scalar"
            can_run &= workload != "gemm" or peer != "torch-compile"
            # torch.compile cannot differentiate twice.
            can_run &= not (workload in REAL_SIZES and peer == "jax") and (workload, peer) != ("pinn", "torch-compile")
            can_run &= workload not in research.SIZES or peer == "torch"
            can_run &= workload != "decode" or label != "PyTorch OpenBLAS"  # which comes without transformers
            if can_run and (peer == "torch" or not eager):
                commands[label] = [python, str(HERE / "peers.py"), peer, workload, precision, *flags, *self.common]
        if self.has_libtorch and workload in ("tiny", "scalar"):
            commands["libtorch"] = self.libtorch(workload, *settings)

        with ExitStack() as stack:
            running: dict[str, Contestant] = {}
            for _ in range(self.args.rounds):
                if row.gflop and self.args.device == "cpu":
                    kind = "bf16" if precision in ("fp8", *RECIPES) else precision
                    row.peak_gflops = max(row.peak_gflops, self.peak(kind)["gflops"])
                for label, command in commands.items():
                    if label in own_times or self.is_worth_timing(row, label):
                        running[label] = running.get(label) or stack.enter_context(closing(Contestant(command)))
                        self.take_turn(row, label, running[label], own_times.get(label, row.peers))
            row.megabytes = running[steps[-1]].latest["megabytes"]
        for times in (row.ours, row.peers) if workload == "scalar" else ():
            times.update({label: ms / sizes["length"] for label, ms in times.items()})
        return row

    @staticmethod
    def is_worth_timing(row: Row, label: str) -> bool:
        def is_hopeless(peer: str) -> bool:
            return peer in row.dropped or row.peers.get(peer, 0) > HOPELESS * min(row.peers.values(), default=0)

        # torch.compile calls the same products as PyTorch, so where those are hopeless it is not tried.
        return not is_hopeless(label) and not (label == "torch.compile" and row.gflop and is_hopeless("PyTorch MKL"))

    def take_turn(self, row: Row, label: str, contestant: Contestant, times: dict[str, float]) -> None:
        compiles = label in ("JAX", "torch.compile") or not row.peers
        patience = 900 if compiles else 2 + self.args.seconds + 5 * HOPELESS * min(row.peers.values()) / 1e3
        try:
            contestant.round(self.args.seconds, patience)
            times[label] = contestant.ms
        except (TimeoutError, RuntimeError) as error:
            if times is not row.peers:
                raise
            contestant.close()
            timed_out = isinstance(error, TimeoutError)
            row.dropped[label] = "far too slow" if timed_out else f"failed: {str(error).splitlines()[-1:]}"

    def program_rows(self) -> list[Row]:
        compiling = Row("compile a program", {"eager": min(self.compile("small") for _ in range(3))})
        starting = Row("start a program", {"eager": min(run_time([str(self.build / "small")]) for _ in range(20))})
        if self.has_libtorch:
            compiling.peers["libtorch"] = min(self.compile("libtorch") for _ in range(3))
            starting.peers["libtorch"] = min(run_time(self.libtorch("tiny")) for _ in range(20))
        return [compiling, starting]

    def memory(self) -> dict[str, float]:
        """In MB, above the idle process."""
        figures = {}
        for precision in ("fp32", "bf16"):
            watched = once(self.ours("gpt", precision, "--watch", "1"))
            figures[f"gpt {precision}, saved for backward"] = watched["saved_bytes"] / 1e6
            for step in ("eager", "compiled"):
                figures[f"gpt {precision}, peak, {step}"] = once(self.ours("gpt", precision, "--step", step))[
                    "megabytes"
                ]
        for label, python, peer in self.peers:
            if peer == "torch":
                command = [python, str(HERE / "peers.py"), peer, "gpt", "fp32", "--plain-malloc", *self.common]
                figures[f"gpt fp32, peak, {label}"] = once(command)["megabytes"]
        for step in ("eager", "compiled"):
            for total in (10_000, 100_000):  # a warm-up and a round are six calls
                churn = self.ours("churn", "fp32", "--step", step, "--size", f"steps={-(-total // 6)}")
                figures[f"{total} tiny steps with changing batches, peak, {step}"] = once(churn)["megabytes"]
        return figures

    def growth(self) -> dict[str, float]:
        """How many times the time and the memory of a workload grow with ten times the work."""
        figures = {}
        for workload, key, size in [
            ("scalar", "length", 100_000),
            *((w, "batch", SIZES[w]["batch"]) for w in ("mlp", "cnn", "gpt")),
            *((w, "n", n) for w, n in REPETITIONS.items()),
        ]:
            with ExitStack() as stack:
                commands = [self.ours(workload, "fp32", "--size", f"{key}={size * times}") for times in (1, 10)]
                small, large = (stack.enter_context(closing(Contestant(command))) for command in commands)
                for contestant in [small, large] * self.args.rounds:
                    contestant.round(self.args.seconds)
            figures[f"{workload}, time"] = large.ms / small.ms
            figures[f"{workload}, memory"] = large.latest["megabytes"] / small.latest["megabytes"]
        return figures


def run_time(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, env=ENVIRONMENT, check=True)
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the folder with the library and bench")
    parser.add_argument("--peers", type=Path, required=True, help="the folder that `make peers` fills")
    parser.add_argument("--only", default="", help="a pattern for the rows, or for program, memory and growth")
    parser.add_argument("--without", default="^$", help="a pattern for the peers to leave out")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the batches and the widths")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=0.3)
    args = parser.parse_args()

    benchmark = Benchmark(args)
    machine = f"{args.device}, {benchmark.peak('fp32')['isa']}, {args.threads} threads"
    print(f"On {machine}.", "" if benchmark.peers else "No peers are installed: `make peers` gets those for the CPU.")
    print("\n" + LAYOUT.format(*HEADINGS))
    print("|---|---:|---:|---:|---:|---:|---|---:|---:|")
    rows = []
    for name in filter(re.compile(args.only).search, ROWS):
        try:
            rows.append(benchmark.time_row(name))
            print(LAYOUT.format(*rows[-1].cells()), flush=True)
        except RuntimeError as error:
            if "which need capability" not in str(error) and "cannot run" not in str(error):
                sys.exit(f"{name}: {error}")
            print(LAYOUT.format(name, "skipped", "", "the GPU lacks it", *[""] * 5))

    def is_wanted(part: str) -> bool:
        return args.device == "cpu" and re.search(args.only, part) is not None

    for row in benchmark.program_rows() if is_wanted("program") else []:
        rows.append(row)
        print(LAYOUT.format(*row.cells()), flush=True)
    for row in rows:
        for peer, reason in row.dropped.items():
            print(f"{row.name}: {peer} dropped out: {reason}")
    results: dict[str, object] = {"machine": machine, "scale": args.scale, "rows": [asdict(row) for row in rows]}
    for part, unit, measure in [("memory", "MB", benchmark.memory), ("growth", "x", benchmark.growth)]:
        if is_wanted(part):
            results[part] = figures = measure()
            print(
                f"\n{part}: {measure.__doc__}",
                *(f"{value:8.1f} {unit}  {key}" for key, value in figures.items()),
                sep="\n",
            )

    (args.build / "bench.json").write_text(json.dumps(results, indent=1) + "\n")
    bars = [(row.name, *row.speed_up()) for row in rows if row.peers]
    (args.build / "bench.svg").write_text(speed_chart(bars, f"Times as fast as the fastest peer ({machine})"))
    print(f"\nwrote {args.build}/bench.json and {args.build}/bench.svg")


if __name__ == "__main__":
    main()
