"""PyTorch's side of the workloads of research.cpp."""

from __future__ import annotations

from collections.abc import Callable

Step = Callable[[], object]

SIZES = {
    "decode": {"context": 64, "layers": 30},
    "gp": {"n": 512},
    "upconv": {"batch": 16, "channels": 64, "side": 16},
}
DTYPES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def decode(precision: str, s: dict[str, int]) -> Step:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": s["layers"]}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    model = LlamaForCausalLM(config).to(getattr(torch, DTYPES[precision])).eval()
    with torch.inference_mode():
        cache = model(torch.randint(49152, (1, s["context"])), logits_to_keep=1).past_key_values
    token = torch.randint(49152, (1, 1))

    def step() -> None:
        with torch.inference_mode():
            model(token, past_key_values=cache).logits.argmax(-1)
            cache.crop(s["context"])

    return step


def gp(precision: str, s: dict[str, int]) -> Step:
    import torch

    dtype = getattr(torch, DTYPES[precision])
    x, y = torch.randn(s["n"], 4, dtype=dtype), torch.randn(s["n"], 1, dtype=dtype)
    distances, identity = (x[:, None] - x).square().sum(-1), torch.eye(s["n"], dtype=dtype)
    logarithms = torch.tensor([0, 0, -2], dtype=dtype, requires_grad=True)

    def step() -> object:
        p = logarithms.exp()
        factor = torch.linalg.cholesky(p[0] * (distances * (-0.5 / p[1])).exp() + p[2] * identity)
        fit = torch.linalg.solve_triangular(factor, y, upper=False).square().sum()
        return torch.autograd.grad(0.5 * fit + factor.diagonal().log().sum(), logarithms)

    return step


def upconv(_precision: str, s: dict[str, int]) -> Step:
    import torch

    batch, c, side = s["batch"], s["channels"], s["side"]
    shapes = (batch, 2 * c, side, side), (2 * c, c, 4, 4), (batch, c, 2 * side, 2 * side)
    x, w, seed = (torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes)
    inputs = [each.requires_grad_() for each in (x, w, torch.randn(c))]
    return lambda: torch.autograd.grad(torch.nn.functional.conv_transpose2d(*inputs, 2, 1), inputs, seed)


def research_step(workload: str, precision: str, sizes: dict[str, int], threads: int) -> Step:
    import torch

    torch.set_num_threads(threads)
    return {"decode": decode, "gp": gp, "upconv": upconv}[workload](precision, sizes)
