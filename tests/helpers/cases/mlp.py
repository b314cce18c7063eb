"""The calls and launch descriptions of mlp and projections, for the tests that all kernels share."""

import itertools
from functools import partial

from fusepass.kernels.mlp import config, spec
from fusepass.kernels.mlp.spec import WIDEST, WIDEST_FP32
from fusepass.kernels.runtime import launch_plan
from fusepass.ops import _mlp, _mlp_hidden, _projections
from helpers.cases import ARITHMETICS, by_constants, learned, picked, with_and_without_gradients
from helpers.mlp import BIASES, GATE, SWIGLU, hidden, mlp, projections
from helpers.support import BF16, FP16, FP32, GLUON

ON_HOPPER = [(launch_plan, "processors", lambda device: 2)]  # so that each program has several tiles
WIDE_ON_HOPPER = [*ON_HOPPER, (spec, "least_wide_tokens", lambda *form: 1)]
IN_PIECES = [(config, "LEAST_WORKSPACE", 0), (config, "WORKSPACE", 3)]

SCENARIOS = [
    mlp("with SwiGLU", BF16, (3, 47), (40, 100, 40), "silu", SWIGLU, to_x=True),
    mlp("in pieces", FP32, (2, 3, 23), (20, 45, 9), "gelu", f"{BIASES} norm_weight keep", "rms", rules=IN_PIECES),
    mlp("as a gate", FP16, (5, 7), (24, 70, 30), "sigmoid", f"{GATE} {BIASES} keep residual"),
    mlp("with a scale", BF16, (70,), (7, 3, 17), "gelu_tanh", "scale down_bias", "none", trains=False),
    projections("of three layers", BF16, (3, 47), 40, (70, 4, 32)),
    hidden("by cuBLAS", BF16, (37, 264, 40), "silu", "value_weight up_bias"),
]
if GLUON:
    SCENARIOS += [
        mlp("on Hopper", BF16, (3, 203), (128, 150, 128), "silu", SWIGLU, to_x=True, rules=ON_HOPPER),
        mlp("as a gate on Hopper", BF16, (3, 203), (128, 128, 128), "sigmoid", f"{GATE} keep", rules=ON_HOPPER),
        projections("on Hopper", BF16, (3, 203), 128, (128, 70, 4), rules=ON_HOPPER),
        hidden("on Hopper", BF16, (300, 328, 200), "silu", "value_weight", rules=WIDE_ON_HOPPER),
        hidden("without a value on Hopper", BF16, (300, 328, 392), "gelu", "up_bias", rules=WIDE_ON_HOPPER),
    ]


def mlp_calls():
    for (dtype, precision), dim in itertools.product(ARITHMETICS.values(), (128, 8, 32, 64, 96, WIDEST)):
        if dtype == FP32 and dim > WIDEST_FP32:
            continue
        form = {"working": dtype, "precision": precision, "norm": "layer"}
        new = partial(learned, dtype=dtype)
        x, vector, weight = new(4, 1000, dim), new(dim), new(4 * dim, dim)
        layers = {"x": x, "norm_weight": vector, "up_weight": weight, "up_bias": new(4 * dim), "residual": x}
        layers["down_weight"] = new(dim, 4 * dim)
        for more in ({"value_weight": weight}, {"value": new(4, 1000, 4 * dim), "keep": x.detach()}, {}):
            call = partial(_mlp.call, layers | more, dtype=dtype, activation="silu", **form)
            with_and_without_gradients(call, x)
        layers = [(weight, None), (new(4, dim), new(4))]
        call = partial(_projections.call, x, vector, None, layers, **form)
        with_and_without_gradients(lambda call=call: call()[0], x)
    x, weight = (learned(*shape, dtype=BF16).detach() for shape in ((1000, 512), (2048, 512)))
    _mlp_hidden.call({"x": x, "up_weight": weight, "value_weight": weight}, "silu")


SWEEPS = {"mlp": mlp_calls}


def _described(launch):
    shared = launch.CFG
    demand = shared.padded + shared.padded_out, shared.v_from == "layer", shared.v_from == "tensor"
    return picked(launch, "TOKENS", "CHUNK") | picked(shared, "parts"), demand


DESCRIPTIONS = {
    "fusepass_mlp_pack": by_constants,
    "fusepass_mlp_activation": by_constants,
    **{f"fusepass_{op}_{way}": _described for op in ("mlp", "projections") for way in ("fwd", "bwd")},
}
