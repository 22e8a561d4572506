#!/usr/bin/env python3
"""Compare the gpt sample with Hugging Face's GPT-2: logits, and ten fine-tuning steps. Usage: gpt2.py GPT"""

import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import GPT2LMHeadModel

NAME = "openai-community/gpt2"
ROOT = Path(__file__).parents[2]
STEPS, BATCH, CONTEXT, RATE = 10, 4, 64, 3e-5


def fine_tune(model, ids):
    groups = [[p for p in model.parameters() if (p.dim() == 2) == is_matrix] for is_matrix in (True, False)]
    adam = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "weight_decay": 0}],
        RATE,
        betas=(0.9, 0.99),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
    for step in range(STEPS):
        start = time.perf_counter()
        window = ids[step * BATCH * CONTEXT :][: BATCH * CONTEXT + 1]
        adam.zero_grad()
        logits = model(window[:-1].view(BATCH, CONTEXT), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), window[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        schedule.step()
        yield loss.item(), time.perf_counter() - start


def main(folder):
    tokens, prompt, logits = (folder / name for name in ("tokens.npy", "prompt.npy", "logits.npy"))
    encode = [sys.executable, ROOT / "tools/tokens.py", "encode", ROOT / "docs/precision.md", tokens]
    subprocess.run(encode, check=True)
    ids = torch.from_numpy(np.load(tokens)).long()
    np.save(prompt, ids[:200].numpy())
    gpt = [sys.argv[1], "--gpt2", hf_hub_download(NAME, "model.safetensors"), "--tokens", tokens, "--generate", "0"]
    subprocess.run([*gpt, "--steps", "0", "--prompt", prompt, "--logits", logits], check=True, capture_output=True)
    log = subprocess.run([*gpt, "--steps", str(STEPS), "--in-order"], check=True, capture_output=True, text=True).stdout
    ours = np.array(re.findall(r"^step .* loss (\S+) +(\S+) s$", log, re.M), dtype=float)

    model = GPT2LMHeadModel.from_pretrained(NAME).eval()  # which only switches dropout off
    with torch.no_grad():
        expected = model(ids[None, :200]).logits[0].numpy()
    error = np.abs(np.load(logits) - expected).max() / np.abs(expected).max()
    theirs = np.array(list(fine_tune(model, ids)))
    drift = np.abs(ours[:, 0] / theirs[:, 0] - 1).max()
    print(f"logits: the largest difference is {error:.1e} of the largest value")
    print(f"losses: {ours[:, 0]}, within a relative {drift:.1e} of PyTorch's")
    seconds = statistics.median(np.diff(ours[:, 1])), statistics.median(theirs[1:, 1])
    print(f"a step: {seconds[0]:.2f} s, and in PyTorch {seconds[1]:.2f} s")
    results = [error < 1e-4, drift < 1e-3]
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
