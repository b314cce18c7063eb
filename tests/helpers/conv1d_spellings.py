"""Ways to write a convolution that several tests use."""

import torch.nn.functional as F

from helpers.conv1d import randn
from helpers.support import FP32

C, L = 6, 11
TIME, CHANNELS, INTO = "time-contiguous", "channels last", "into its target"


def args(dtype=FP32, length=L):
    """x is [B, L, C], as the layer before leaves it."""
    return randn(2, length, C, dtype=dtype), randn(C, 1, 4, dtype=dtype), randn(C, dtype=dtype)


def depthwise(x, w, b=None, **settings):
    return F.conv1d(x, w, b, groups=w.shape[0], **settings)


def causal(x, w, b=None):
    return depthwise(x.mT, w, b, padding=3)[..., : x.shape[1]]


def mamba(x, w, b):
    return F.silu(causal(x, w, b)).mT.contiguous()
