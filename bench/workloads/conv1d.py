"""Padded grouped convolutions, as sequence models write them, and flash-linear-attention's if that is installed."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import Workload


class Convolution(nn.Module):
    """With SiLU it is Mamba's: it pads K − 1 on both sides and keeps the first L steps. Without, a conformer's."""

    def __init__(self, channels_last: bool, result_channels_last: bool, silu: bool, dilation: int) -> None:
        super().__init__()
        self.channels_last, self.result_channels_last = channels_last, result_channels_last
        self.silu, self.dilation = silu, dilation

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = x.transpose(1, 2) if self.channels_last else x
        settings = {"groups": x.shape[1] // weight.shape[1], "dilation": self.dilation}
        reach = (weight.shape[2] - 1) * self.dilation
        if self.silu:
            y = F.silu(F.conv1d(x, weight, bias, padding=reach, **settings)[..., : x.shape[2]])
        else:
            y = F.conv1d(x, weight, bias, padding=(reach + 1) // 2, **settings)
        return y.transpose(1, 2).contiguous() if self.result_channels_last else y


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
    reordered: bool = False,
    silu: bool = True,
    group: int = 1,
    dilation: int = 1,
    train: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Workload:
    """A convolution with a bias, in groups of `group` channels. A `reordered` result has the other order than x."""
    shapes = (
        (batch, length, channels) if channels_last else (batch, channels, length),
        (channels, group, taps),
        channels,
    )
    args = tuple(torch.randn(shape, dtype=dtype, requires_grad=train) for shape in shapes)
    is_mambas = channels_last and not reordered and silu and group == dilation == 1
    peers = {"fla": _fla} if is_mambas and importlib.util.find_spec("fla") else {}
    model = Convolution(channels_last, channels_last != reordered, silu, dilation)
    return Workload(model, args, args[0].nbytes * (5 if train else 2), 0, peers)


def into_output(batch: int, length: int, channels: int, taps: int) -> Workload:
    """LeetGPU's task, in fp32."""
    x = torch.randn(batch, length, channels)
    args = x, torch.randn(channels, taps), torch.randn(channels), torch.empty_like(x)
    return Workload(IntoOutput(), args, 2 * x.nbytes, 0)
