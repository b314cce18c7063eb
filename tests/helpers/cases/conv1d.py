"""The calls and launch descriptions of conv1d, for the tests that all kernels share."""

import itertools
from functools import partial

import torch.nn.functional as F

from fusepass import ops
from fusepass.kernels.conv1d import reference
from fusepass.kernels.conv1d.spec import MOST_TAPS, WIDEST_GROUP, Spec
from fusepass.ops import _conv1d
from helpers.cases import (
    Scenario,
    by_constants,
    learned,
    picked,
    powers,
    random,
    with_and_without_gradients,
)
from helpers.support import (
    BF16,
    FP16,
    FP32,
)


def conv1d(name, dtype, length, taps, group=1, stored_last=False, batch=3, **settings):
    def call(function, x, *others):
        return function(x.mT if stored_last else x, *others, **settings)

    shapes = (batch, length, 18) if stored_last else (batch, 18, length), (18, group, taps), (18,)
    functions = partial(call, reference.conv1d), partial(call, ops.conv1d)
    return Scenario(f"conv1d {name}", *functions, partial(random, dtype, *shapes))


def _gated_conv1d_into(out, packed, weight):
    b, c, x = packed.mT.chunk(3, 1)
    return out.copy_((c * F.conv1d(b * x, weight, padding=2, groups=18)[..., :-2]).mT)


SCENARIOS = [
    conv1d("along time", FP32, 37, 4, padding=(3, 0), activation="silu", channels_last=False),
    conv1d("along channels", BF16, 45, 5, stored_last=True, padding=(2, 2), channels_last=True),
    conv1d("in groups", FP16, 28, 3, group=3, padding=(1, 4), dilation=2, channels_last=True),
    Scenario(
        "conv1d gated into a target",
        *(_gated_conv1d_into, None, partial(random, BF16, (3, 21, 18), (3, 21, 54), (18, 1, 3))),
        trains=False,
        writes=True,
    ),
]


def convolve(dtype, x_order, y_order, inputs, outputs, taps, dilation, length, gates=()):
    x = learned(2, 256 * inputs, length, dtype=dtype, order=x_order)
    operands = [x, learned(256 * outputs, inputs, taps, dtype=dtype), learned(256 * outputs, dtype=dtype)]
    flags = {"flipped": False, "silu": True, "skips_padding": True}
    spec = Spec(dilation, **flags, dtype=dtype, order=y_order, gates=gates)

    def call():
        left, gated = (taps - 1) * dilation, [*operands, *[x] * len(gates)]
        return _conv1d.call(gated, spec, left, length)

    if gates:
        call()
    else:
        with_and_without_gradients(call, *operands)


def conv1d_calls():
    orders, groups = [(0, 1, 2), (0, 2, 1)], [(1, 1), (2, 2), (WIDEST_GROUP, WIDEST_GROUP)]
    times = [(1, 2048), (1, 2044), (1, 2047), (1, 64), (2, 2048), (8, 2048)]
    for dtype, x_order, y_order, taps in itertools.product((BF16, FP32), orders, orders, powers(4, MOST_TAPS)):
        for group, (dilation, length) in itertools.product(groups, times):
            convolve(dtype, x_order, y_order, *group, taps, dilation, length)
    for dtype in (BF16, FP32):
        convolve(dtype, orders[1], orders[1], 1, 1, 8, 1, 2048, gates=("before", "after"))


SWEEPS = {"conv1d": conv1d_calls}


def _described(launch):
    config, lanes = launch.config, launch.config.channel_lanes * launch.config.time_lanes
    demand = launch.x.pointer.meta.element_size(), config.taps, lanes * config.steps, launch.X.tile, config.inputs
    return picked(config, "steps", "along_time") | {"lanes": lanes, "tile": launch.X.tile}, demand


DESCRIPTIONS = {
    **dict.fromkeys(("fusepass_conv1d_fwd", "fusepass_conv1d_bwd"), _described),
    "fusepass_conv1d_bwd_nonfinite": lambda launch: (
        picked(launch.config, "along_time", "time_lanes"),
        (launch.config.inputs,),
    ),
    "fusepass_conv1d_reorder": by_constants,
    "fusepass_conv1d_wgrad_reduce": by_constants,
}
