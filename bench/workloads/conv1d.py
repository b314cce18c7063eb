"""Padded grouped convolutions, as sequence models write them, and flash-linear-attention's if that is installed."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import Workload


class Convolution(nn.Module):
    """With SiLU it is Mamba's: it pads K − 1 on both sides and keeps the first L steps. Without, a conformer's."""

    def __init__(self, channels_last: bool, silu: bool) -> None:
        super().__init__()
        self.channels_last, self.silu = channels_last, silu

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = x.transpose(1, 2) if self.channels_last else x
        groups, taps = x.shape[1] // weight.shape[1], weight.shape[2]
        if self.silu:
            y = F.silu(F.conv1d(x, weight, bias, padding=taps - 1, groups=groups)[..., : x.shape[2]])
        else:
            y = F.conv1d(x, weight, bias, padding=taps // 2, groups=groups)
        return y.transpose(1, 2).contiguous() if self.channels_last else y


class IntoOutput(nn.Module):
    """LeetGPU's causal depthwise task: out[b, l, d] = bias[d] + Σk weight[d, k] · x[b, l − k, d]."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> Tensor:
        padded = F.pad(x.permute(0, 2, 1).contiguous(), (weight.shape[1] - 1, 0))
        return out.copy_(F.conv1d(padded, weight.flip(1).unsqueeze(1), bias, groups=x.shape[2]).permute(0, 2, 1))


def _fla(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Mamba's convolution with channels last, which is the only form that flash-linear-attention has."""
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x, weight.squeeze(1), bias, activation="silu")[0]


def conv1d(
    batch: int,
    length: int,
    channels: int,
    taps: int,
    *,
    channels_last: bool = True,
    silu: bool = True,
    group: int = 1,
    train: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Workload:
    """A convolution with a bias, in groups of `group` channels."""
    shapes = (
        (batch, length, channels) if channels_last else (batch, channels, length),
        (channels, group, taps),
        channels,
    )
    args = tuple(torch.randn(shape, dtype=dtype, requires_grad=train) for shape in shapes)
    peers = {"fla": _fla} if channels_last and silu and group == 1 and importlib.util.find_spec("fla") else {}
    return Workload(Convolution(channels_last, silu), args, args[0].nbytes * (5 if train else 2), 0, peers)


def into_output(batch: int, length: int, channels: int, taps: int) -> Workload:
    """LeetGPU's task, in fp32."""
    x = torch.randn(batch, length, channels)
    args = x, torch.randn(channels, taps), torch.randn(channels), torch.empty_like(x)
    return Workload(IntoOutput(), args, 2 * x.nbytes, 0)
