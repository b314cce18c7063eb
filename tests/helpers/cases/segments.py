"""The calls and launch descriptions of segments, for the tests that all kernels share."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

from fusepass.kernels.segments.spec import WIDEST_NORM, Operands, Spec
from fusepass.ops import _segments
from helpers.cases import (
    Scenario,
    learned,
    picked,
    powers,
    random,
    with_and_without_gradients,
)
from helpers.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
)


def _normed_segments(x, weight, scale, shift):
    y = F.layer_norm(x, x.shape[-1:], weight)
    return torch.cat([y[:, a:b] * (1 + scale[i]) + shift[i] for a, b, i in [(0, 5, 2), (5, 6, 0), (6, 37, 3)]], 1)


def _gate_loop_(x, update, gate):
    for a, b, row in [(0, 5, 2), (9, 30, 0), (30, 37, 3)]:
        x[:, a:b].addcmul_(update[:, a:b], gate[row])
    return x


def indexed_segments(name, dtype, batch, rows, width):
    def tensors():
        index = torch.randint(5, (rows,), device=DEVICE, dtype=torch.int32)
        return [*random(dtype, (batch, rows, width), (5, width), (5, width)), index]

    def eager(x, shift, scale, index):
        return x * (1 + scale[index]) + shift[index]

    return Scenario(f"segments {name}", eager, None, tensors)


SCENARIOS = [
    Scenario("segments with a norm", _normed_segments, None, partial(random, FP32, (3, 37, 75), 75, (5, 75), (5, 75))),
    Scenario(
        "segments in place",
        *(_gate_loop_, None, partial(random, FP16, (3, 37, 136), (3, 37, 136), (5, 136))),
        trains=False,
        writes=True,
    ),
    indexed_segments("by an index", BF16, 3, 37, 50),
]


def modulate(dtype, width, norm, transposed=False):
    """The result is in fp32, so that the backward reads as much as it can."""
    order = (0, 2, 1) if transposed else (0, 1, 2)
    x = learned(2, 256, width, dtype=dtype, order=order)
    table, vector = learned(2, 4, width, dtype=dtype), learned(width, dtype=dtype) if norm else None
    operands = Operands(x, None, [table], [table], vector, vector)
    settings = {"norm": norm, "weight": True, "bias": True, "eps": 1e-5} if norm else {}
    spec = Spec(FP32, order=order, choice="bounds", shifts=1, **settings)

    def call():
        return _segments.call(operands, spec, [0, 19, 1, 19, 256, 3])

    with_and_without_gradients(call, x, table)


def segments_calls():
    widths = [1024, *powers(1, 64), *range(128, 4096, 128), *range(4096, WIDEST_NORM + 1, 512)]
    for dtype, width in itertools.product((BF16, FP32), widths):
        modulate(dtype, width, "layer")
        modulate(dtype, width, "")
    modulate(FP32, 1024, "", transposed=True)


SWEEPS = {"segments": segments_calls}


def _described(launch):
    config = launch.config
    demand = launch.x.pointer.meta.element_size(), launch.spec.norm, (config.stages - 1) * config.width, config.width
    return picked(config, "rows", "columns", "chunks", "stages"), demand


DESCRIPTIONS = {
    **dict.fromkeys(("fusepass_segments_fwd", "fusepass_segments_bwd"), _described),
    "fusepass_segments_wgrad_reduce": lambda launch: ({}, (launch.WIDTH,)),
}
