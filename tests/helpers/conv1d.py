"""conv1d's operands and a comparison with the reference."""

from functools import partial

import torch

from fusepass.kernels.conv1d import reference
from fusepass.ops import conv1d
from helpers.support import DEVICE, FP32, check, check_training


def randn(*shape, dtype=FP32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def operands(batch, channels, length, taps, inputs=1, outputs=None, dtype=FP32, channels_last=False):
    x = randn(batch, length, channels, dtype=dtype).mT if channels_last else randn(batch, channels, length, dtype=dtype)
    results = channels // inputs * (outputs or inputs)
    return x, randn(results, inputs, taps, dtype=dtype), randn(results, dtype=dtype)


def compare(*args, train=True, view=lambda x: x, channels_last=False, **settings):
    """`view` is taken of x inside the call, where no copy can undo it."""

    def call(function, x, *rest):
        return function(view(x), *rest, channels_last=channels_last, **settings)

    args = [arg.requires_grad_() for arg in args] if train else args
    (check_training if train else check)(
        partial(call, reference.conv1d), *args, compiler=lambda _: partial(call, conv1d)
    )
