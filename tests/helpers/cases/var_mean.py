"""The calls and launch descriptions of var_mean, for the tests that all kernels share."""

import itertools
from functools import partial

import torch

from fusepass import ops
from fusepass.kernels.codec import encode
from fusepass.kernels.var_mean.spec import Spec
from helpers.cases import (
    SPLITS,
    Scenario,
    by_constants,
    picked,
    powers,
    random,
)
from helpers.support import (
    BF16,
    FP16,
    FP32,
)


def var_mean(name, dtype, shape, dim, rules=()):
    functions = (partial(function, dim=dim) for function in (torch.var_mean, ops.var_mean))
    return Scenario(f"var_mean {name}", *functions, partial(random, dtype, shape), rules=rules)


SCENARIOS = [
    var_mean("of rows", BF16, (5, 7, 131), -1),
    var_mean("in splits", FP32, (1031, 3, 11), (0, 1), SPLITS),
    var_mean("of channels", FP16, (5, 6, 7, 12), (0, 2, 3)),
]


def reduce(dtype, kept, reduced, rows):
    """The backward's op is called directly, since the forward's results are never computed."""
    x = torch.empty((kept, reduced) if rows else (reduced, kept), dtype=dtype)
    spec = encode(Spec(dims=(int(rows),), keepdim=False, correction=1, root=True, dtype=dtype))
    *_, saved = torch.ops.fusepass.var_mean_forward([x], spec)
    torch.ops.fusepass.var_mean_backward([x, saved, saved[0], saved[1]], spec)


def var_mean_calls():
    sizes = [1 << 14, 1, 3, *powers(4, 1 << 13), 1 << 20, 1 << 26]
    for dtype, kept, reduced, rows in itertools.product((BF16, FP32), sizes, sizes, (False, True)):
        if kept * reduced <= 1 << 28:
            reduce(dtype, kept, reduced, rows)
    ops.var_mean(torch.empty(4, 8, 16, 32), (2, 3))


SWEEPS = {"var_mean": var_mean_calls}


def _described(launch):
    config = launch.config
    demand = (
        config.stages * config.unroll * config.kept * config.reduced * launch.x.meta.element_size(),
        not config.once,
    )
    return picked(config, "rows", "kept", "reduced", "unroll", "stages"), demand


DESCRIPTIONS = {
    **dict.fromkeys(("fusepass_var_mean_fwd", "fusepass_var_mean_bwd"), _described),
    "fusepass_var_mean_combine": by_constants,
}
