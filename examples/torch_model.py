"""A small language model in PyTorch. Flash attention is a change of one call."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import torch_bridge
from examples.task import CONTEXT, DIM, HEADS, LAYERS, VOCABULARY, WIDTH


class Block(nn.Module):
    def __init__(self, flash: bool) -> None:
        super().__init__()
        self.flash = flash
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).unbind(-3)
        if self.flash:
            mixed = torch_bridge.flash_attn(q, k, v, causal=True)
        else:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        x = x + self.out(mixed.flatten(-2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, flash: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.Sequential(
            *(Block(flash) for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.tokens(tokens) + self.positions)


def train(batches: np.ndarray, *, flash: bool, dtype: str, device: str) -> Iterator[float]:
    """Takes a step on each batch and yields its loss."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the cores from XLA's.
    model = LanguageModel(flash).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for batch in torch.from_numpy(batches).long().to(device):
        with torch.autocast(device, enabled=dtype == "bfloat16", dtype=torch.bfloat16):
            loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()
