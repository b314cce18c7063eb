"""An ordinary script, for `fusepass explain examples/encoder.py`."""

import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=1, groups=width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + nn.functional.silu(self.conv(x.mT)).mT
        return x + self.attention(x, x, x)[0]


class Encoder(nn.Module):
    def __init__(self, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))
        self.pool = nn.Conv1d(width, width, 2, stride=2, groups=width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.pool(self.layers(x).mT)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.compile(Encoder().to(device))(torch.randn(2, 16, 32, device=device)).sum().backward()
