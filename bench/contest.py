"""Programs that take turns at one workload. Each is started once, and is stopped while it is not its turn."""

from __future__ import annotations

import json
import math
import os
import select
import signal
import subprocess
import tempfile

# Settings that hold OpenBLAS to an older CPU would flatter us.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
if os.environ.get("MANTISSA_ISA") == "avx2":  # then the peers are held to it too, though JAX's products ignore it
    ENVIRONMENT |= {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    }


class Contestant:
    def __init__(self, command: list[str]) -> None:
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self.errors, env=ENVIRONMENT, bufsize=0
        )
        self.ms = math.inf  # its best round
        self.latest: dict[str, float] = {}

    def round(self, seconds: float, patience: float = 3600) -> None:
        """Raises TimeoutError if, once it is ready, the round takes longer than `patience`."""
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.stdin.write(f"{seconds}\n".encode())
            line = self.process.stdout.readline()
            if line == b"{}\n":
                if not select.select([self.process.stdout], [], [], patience)[0]:
                    raise TimeoutError
                line = self.process.stdout.readline()
        except BrokenPipeError:
            line = b""
        if not line:
            status = self.process.wait()
            self.errors.seek(0)
            raise RuntimeError(self.errors.read().decode(errors="replace").strip() or f"it ended with status {status}")
        self.process.send_signal(signal.SIGSTOP)  # or its idle threads would spin through the next one's turn
        self.latest = json.loads(line)
        self.ms = min(self.ms, self.latest["ms"])

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def once(command: list[str], seconds: float = 0) -> dict[str, float]:
    contestant = Contestant(command)
    try:
        contestant.round(seconds)
    finally:
        contestant.close()
    return contestant.latest
