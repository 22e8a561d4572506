#!/usr/bin/env python3
"""Write tests/fixtures/models.safetensors: small networks with every layer, and what PyTorch makes of them in fp64.

tests/nn/layers_test.cpp builds the same networks. Needs PyTorch and safetensors.
"""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(7, 6, padding_idx=0)
        self.norm1, self.norm2 = nn.LayerNorm(6), nn.RMSNorm(6)
        self.qkv, self.up = nn.Linear(6, 18), nn.Linear(6, 6)
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        q, k, v = self.qkv(self.norm1(x)).view(2, 5, 3, 2, 3).permute(2, 0, 3, 1, 4)
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        masked = F.scaled_dot_product_attention(q, k, v, (tokens != 0)[:, None, None], scale=0.3)
        x = x + (causal + masked).transpose(1, 2).reshape(x.shape)
        return self.head(x + F.gelu(self.up(self.norm2(x)))).flatten(0, 1)


def convolutional() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1)),
        nn.BatchNorm2d(4, momentum=0.3),
        nn.SiLU(),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.Conv2d(4, 6, 2, padding=1, groups=2, bias=False),
        nn.AvgPool2d((2, 3), stride=(2, 1), padding=(1, 0)),
        nn.LayerNorm([3, 2], eps=1e-3),
        nn.Flatten(),
        nn.Dropout(0.0),
        nn.Linear(36, 5),
        nn.BatchNorm1d(5, affine=False),
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4)
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2)
        self.pool, self.head = nn.AdaptiveAvgPool2d((2, 3)), nn.Linear(12, 5)

    def forward(self, x: Tensor) -> Tensor:
        y = F.max_pool2d(self.norm(self.down(x)), 2, stride=2, padding=1, dilation=2, ceil_mode=True)
        y = F.interpolate(self.up(F.logsigmoid(y)), (7, 8), mode="bilinear") + x
        y = F.interpolate(F.avg_pool2d(y, 3, stride=2, ceil_mode=True), (5, 7))
        return self.head(self.pool(y).flatten(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2)
        self.lstm = nn.LSTM(3, 2, num_layers=2, batch_first=True, bidirectional=True)
        self.gru, self.plain = nn.GRU(4, 2, num_layers=2), nn.GRU(2, 5, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        steps = self.conv(x).transpose(1, 2)
        _, state = self.lstm(steps)
        y, (h, c) = self.lstm(steps, state)
        y, last = self.gru(y.transpose(0, 1), h[:2] + c[2:])
        return self.plain(y + last[0])[0][-1]


class Scientific(nn.Module):
    """Each part of each decomposition counts, in a way that depends on none of their signs."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        a = self.layer(x)
        gram = torch.einsum("...ij,...kj", a, a) + torch.eye(3)
        values, vectors = torch.linalg.eigh(gram)
        parts = [values, vectors.square(), torch.linalg.cholesky(gram), torch.linalg.solve(a[..., 1:], values)]
        for matrix in (a, a.mT):
            parts += [part.square() for part in (*torch.linalg.qr(matrix), *torch.linalg.svd(matrix, False))]
        parts += [torch.stack(torch.linalg.slogdet(a[..., :3]), 1), torch.lgamma(a), a.cumprod(1), a.sort(1)[0]]
        return sum(part.flatten(1).cumsum(1)[:, -2:].sin() for part in parts)


def record(name: str, model: nn.Module, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    result = {"x": x, "labels": labels} | {f"state.{key}": value.clone() for key, value in model.state_dict().items()}
    result["loss"] = F.cross_entropy(model(x), labels)
    result["loss"].backward()
    result |= {f"grad.{key}": parameter.grad for key, parameter in model.named_parameters()}
    result |= {f"buffer.{key}": buffer for key, buffer in model.named_buffers()}
    result["eval"] = model.eval()(x)
    return {f"{name}.{key}": value.detach().contiguous() for key, value in result.items()}


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    tensors = record("cnn", convolutional(), torch.randn(3, 2, 7, 8), torch.tensor([0, 4, 2]))
    tokens = torch.tensor([[1, 5, 5, 6, 0], [2, 3, 1, 0, 0]])
    tensors |= record("transformer", Transformer(), tokens, torch.randint(7, (10,)))
    tensors |= record("unet", UNet(), torch.randn(3, 2, 7, 8), torch.tensor([0, 4, 2]))
    tensors |= record("recurrent", Recurrent(), torch.randn(3, 2, 9), torch.tensor([0, 4, 2]))
    tensors |= record("scientific", Scientific(), torch.randn(2, 3, 4), torch.tensor([0, 1]))
    made_by = f"tools/make_model_fixtures.py with PyTorch {torch.__version__}"
    save_file(tensors, Path(__file__).parent.parent / "tests/fixtures/models.safetensors", {"made_by": made_by})


if __name__ == "__main__":
    main()
