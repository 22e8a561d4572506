#!/usr/bin/env python3
"""Compare the llama sample with transformers on SmolLM2: logits, greedy tokens, and LoRA. Usage: llama.py LLAMA"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
STEPS, BATCH, CONTEXT, RATE, RANK = 10, 2, 64, 1e-3, 8


class LoRA(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = torch.nn.Linear(base.in_features, RANK, bias=False)
        self.lora_B = torch.nn.Linear(RANK, base.out_features, bias=False)
        torch.nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base_layer(x) + 2 * self.lora_B(self.lora_A(x))


def add_adapters(model):
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj, layer.self_attn.v_proj = LoRA(layer.self_attn.q_proj), LoRA(layer.self_attn.v_proj)
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def fine_tune(model, parameters, ids):
    adam = torch.optim.AdamW(parameters, RATE, weight_decay=0)
    for step in range(STEPS):
        window = ids[step * BATCH * CONTEXT :][: BATCH * CONTEXT + 1]
        adam.zero_grad()
        logits = model(window[:-1].view(BATCH, CONTEXT), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), window[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        adam.step()
        yield loss.item()


def main(folder):
    torch.manual_seed(0)
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        source = Path(hf_hub_download(NAME, name)).parent
    question, tokens, prompt, logits, adapter = (folder / name for name in ("q.txt", "t.npy", "p.npy", "l.npy", "a"))
    question.write_text("What is the capital of France, and what is it known for?")
    encode = [sys.executable, ROOT / "tools/tokens.py", "--tokenizer", source, "encode"]
    subprocess.run([*encode, ROOT / "docs/precision.md", tokens], check=True)
    subprocess.run([*encode, question, prompt, "--chat"], check=True)

    def llama(*flags):
        command = [sys.argv[1], "--model", source, "--json", *flags]
        return subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout

    model = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = torch.from_numpy(np.load(prompt)).long()[None]
    with torch.no_grad():
        expected = model(ids).logits[0].numpy()
    llama("--prompt", prompt, "--generate", 0, "--logits", logits)
    error = np.abs(np.load(logits) - expected).max() / np.abs(expected).max()
    print(f"logits: the largest difference is {error:.1e} of the largest value")
    results = [error < 1e-4]

    greedy = model.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.size(1) :].tolist()
    for mode in ("fp32", "bf16-true", "fp16-mixed"):
        log = llama("--prompt", prompt, "--generate", 16, "--precision", mode)
        made = [int(word) for word in re.search(r"^generated (.*)", log, re.M)[1].split()]
        results.append(made == greedy and len(made) == 16)
        print(f"{mode}: 16 greedy tokens", "match" if results[-1] else f"are {made}, and not {greedy}")

    adapters = add_adapters(model)
    save_file({name: p.detach() for name, p in adapters.items()}, adapter)
    theirs = np.array(list(fine_tune(model, list(adapters.values()), torch.from_numpy(np.load(tokens)).long())))
    peaks = {}
    for mode, tolerance in (("fp32", 1e-3), ("bf16-true", 2e-2)):
        sizes = ["--steps", STEPS, "--batch", BATCH, "--context", CONTEXT, "--lr", RATE, "--rank", RANK]
        log = llama("--tokens", tokens, "--adapter", adapter, "--precision", mode, *sizes)
        ours = np.array(re.findall(r"^step .* loss (\S+)", log, re.M), dtype=float)
        drift = np.abs(ours / theirs - 1).max()
        peaks[mode] = json.loads(log.splitlines()[-1])["peak_memory_bytes"]
        print(f"LoRA in {mode}: losses within a relative {drift:.1e} of PyTorch's, and {peaks[mode] / 1e6:.0f} MB")
        results.append(drift < tolerance)
    print(f"bf16-true takes {peaks['bf16-true'] / peaks['fp32']:.2f} of fp32's memory")
    results.append(peaks["bf16-true"] < 0.65 * peaks["fp32"])
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
