"""Attention's operands and its written-out reference."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusepass.kernels.attention import reference
from fusepass.kernels.runtime.machine_code import is_at_risk
from fusepass.ops import attention
from helpers.offline import barriers_under_other_memory, compiled, float_tile_starts, needs_of
from helpers.sass import overwritten_operands
from helpers.support import DEVICE, FP32, check, check_training


def written_out(q, k, v, *, dropout=None, precision=None, **settings):
    """The reference, which drops nothing and has one precision."""
    return reference.attention(q, k, v, **settings)


def sdpa(*tensors, **settings):
    """In eager it has the math backend's values, from which the others differ in corners, and the default's layout."""
    result = F.scaled_dot_product_attention(*tensors, **settings)
    if torch.compiler.is_compiling():
        return result
    with sdpa_kernel(SDPBackend.MATH):
        return torch.empty_like(result).copy_(F.scaled_dot_product_attention(*tensors, **settings))


def randn(*shape, dtype=FP32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def qkv(queries=19, keys=23, dim=16, heads=2, dtype=FP32):
    return [randn(1, heads, length, dim, dtype=dtype) for length in (queries, keys, keys)]


def compare(q, k, v, *learned, train=True, floor=None, **settings):
    """The `learned` tensors are biases, but for one of a single axis: that is the sinks."""

    def call(function, q, k, v, *learned):
        sinks = next((x for x in learned if x.ndim == 1), None)
        biases = [*settings.get("bias", ()), *(x for x in learned if x.ndim != 1)]
        return function(q, k, v, **(settings | {"bias": biases, "sinks": sinks}))

    args = [x.requires_grad_(train) for x in (q, k, v, *learned)]
    ours = partial(call, attention)
    (check_training if train else check)(partial(call, written_out), *args, compiler=lambda _: ours, floor=floor)


def assert_well_built(launch, store, folder):
    kernel = compiled(launch, 90)
    assert needs_of(kernel).fit(90) and not is_at_risk(kernel) and "cp.async.bulk.tensor" in kernel.asm["ptx"]
    assert 0 < kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA") // 4, "serialised"
    assert not barriers_under_other_memory(kernel, 90) and not overwritten_operands(kernel, folder)
    starts = float_tile_starts(kernel, 90)
    assert starts and not any(start % 128 for start in starts), "TMA faults on any other"
    assert store in kernel.asm["ptx"], "narrow stores cost a tenth of the time"


class Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.to(DEVICE).eval()
        for parameter in model.parameters():  # initial zeros would hide a dropped bias or sink
            parameter.detach().add_(torch.randn_like(parameter) * 0.2)

    def forward(self, *args):
        result = self.model(args[0], attention_mask=args[1]) if len(args) == 2 else self.model(*args)
        return result[0]
