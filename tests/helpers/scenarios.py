"""Calls at ragged sizes that between them launch every kernel, for checks that all patterns must pass.

As a script it runs those whose names start as given, and prints the kernels that they launched.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass import ops
from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.hopper import tuning as hopper_tuning
from fusepass.kernels.runtime import program
from fusepass.kernels.trimul import plan
from fusepass.kernels.trimul.hopper import plan as hopper_plan
from helpers.attention import written_out as written_attention
from helpers.conv1d import written_out as written_conv1d
from helpers.memory import separate_workspaces
from helpers.support import (
    BF16,
    DEVICE,
    FLOOR,
    FP16,
    FP32,
    GLUON,
    TF32_ERROR,
    CastsToFloat64,
    assert_as_accurate,
    rewritten,
)
from helpers.trimul import operands as trimul_operands
from helpers.trimul import reference as written_trimul

_LARGE = [(tuning, name, 0) for name in ("BLOCK_MASK_FROM_KEYS", "PREPARE_FROM_SCORES", "SPLIT_FP16_FROM_QUERIES")]
_SPLITS = [(program, "processors", lambda device: 132)]
# Small calls take the Gluon kernels wherever they can run, with several tiles for each program.
ON_HOPPER = [
    (hopper_plan, "FEWEST_PAIRS", 0),
    (hopper_tuning, "pays", lambda *work: True),
    (program, "processors", lambda device: 4),
    (tuning, "KEYS_PER_SPLIT", 1 << 20),
    (tuning, "PREPARE_FROM_SCORES", 0),
    (tuning, "SPLIT_FP16_FROM_QUERIES", 0),
]


@dataclass(frozen=True)
class Scenario:
    name: str  # it starts with the pattern's
    eager: Callable
    direct: Callable | None  # without one, `eager` is compiled
    tensors: Callable
    trains: bool = True
    rules: tuple = ()  # patches under which small tensors take the paths that are meant for large
    writes: bool = False  # into its first tensor
    floor: float = 0.0

    @contextmanager
    def running(self):
        """Gives our function."""
        with ExitStack() as stack, fusepass.record() as report:
            for patch in self.rules:
                stack.enter_context(mock.patch.object(*patch))
            yield self.direct or rewritten(self.eager, dynamic=False)
        assert self.direct or (report.fused and not report.declined), report

    def step(self, function, tensors, place=lambda gradient: gradient):
        """The results, then the gradients. `place` may move the results' gradients in memory."""
        learns = [self.trains and x.is_floating_point() for x in tensors]
        tensors = [x.detach().requires_grad_(flag) for x, flag in zip(tensors, learns, strict=True)]
        with torch.set_grad_enabled(self.trains):
            results = function(*tensors)
            results = list(results) if isinstance(results, tuple) else [results]
        if not self.trains:
            return results
        waves = (torch.arange(x.numel(), device=x.device).mul(7919).remainder(257).view(x.shape) for x in results)
        seeds = [place((wave / 128 - 1).to(x.dtype)) for wave, x in zip(waves, results, strict=True)]
        gradients = torch.autograd.grad(results, [x for x in tensors if x.requires_grad], seeds)
        return [*(x.detach() for x in results), *gradients]

    def check(self, function, tensors, place=lambda gradient: gradient):
        """Holds a step to the contract. Small gradients count as one, since the error of a few numbers scatters."""
        dense = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        wide = [x.double() if x.is_floating_point() else x for x in dense]
        ours = self.step(function, tensors, place)
        eager = self.step(self.eager, dense, lambda gradient: place(gradient).contiguous())
        with CastsToFloat64():
            truth = self.step(self.eager, wide, lambda gradient: place(gradient.to(ours[0].dtype)).double())
        assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in eager]
        small = [at for at, x in enumerate(ours) if at > 1 and x.numel() < 2000]
        for group in filter(None, [small, *([at] for at in range(len(ours)) if at not in small)]):
            joined = (torch.cat([run[at].flatten() for at in group]) for run in (ours, eager, truth))
            assert_as_accurate(*joined, self.floor or FLOOR[ours[0].dtype])


def _random(dtype, *shapes):
    return [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]


def attention(name, dtype, queries, keys, dim, sides=False, trains=True, rules=(), value_dim=None, kv=1, **settings):
    def call(function, q, k, v, *sides):
        given = {"bias": sides[:2], "sinks": sides[2], "mask": sides[3]} if sides else {}
        return function(q, k, v, **given, **settings)

    def tensors():
        made = _random(dtype, (4, 2, queries, dim), (4, kv, keys, dim), (4, kv, keys, value_dim or dim))
        if not sides:
            return made
        keep = (torch.rand(4, 1, 1, keys, device=DEVICE) < 0.8) | (torch.arange(keys, device=DEVICE) < 70)
        return [*made, *_random(dtype, (2, queries, keys), (4, 1, 1, keys), (2,)), keep]

    functions = partial(call, written_attention), partial(call, ops.attention)
    return Scenario(f"attention {name}", *functions, tensors, trains, rules)


def triangle_attention(name, rows, length, trains):
    """One row of pairs is all padding, so that in inference its tiles are done again."""

    def call(function, q, k, v, *biases):
        return function(q, k, v, bias=biases)

    def tensors():
        *made, padding = _random(BF16, *[(rows, 1, length, 32)] * 3, (1, 1, length, length), (rows, 1, 1, length))
        padding[1] = -1e9
        return [*made, padding]

    functions = partial(call, written_attention), partial(call, ops.attention)
    return Scenario(f"attention {name}", *functions, tensors, trains, ON_HOPPER)


def trimul(name, dtype, n, dim, hidden, trains=True, rules=(), precision=None, batch=2, tiny=False, **form):
    names = list(trimul_operands(1))

    def named(tensors):
        return dict(zip(names, tensors, strict=True), residual=tensors[0])

    def tensors():
        made = trimul_operands(n, dim, hidden, dtype, form.get("gate", "last"), (batch,))
        if tiny:  # one token's norm then underflows
            made["x"][0, 0, 0] *= 1e-9
        return list((made | {"mask": made["mask"].bool()}).values())

    def direct(*tensors):
        return ops.trimul(**named(tensors), **form, precision=precision)

    def eager(*tensors):
        return written_trimul(named(tensors), **form)

    return Scenario(f"trimul {name}", eager, direct, tensors, trains, rules, floor=TF32_ERROR * (precision == "high"))


def _trimul_front(x, mask, weight, gate):
    z = F.layer_norm(x, x.shape[-1:])
    a, b = (F.linear(z, weight) * F.linear(z, gate).sigmoid() * mask[..., None]).chunk(2, -1)
    return torch.einsum("bikd,bjkd->bijd", a, b)


def conv1d(name, dtype, length, taps, group=1, stored_last=False, batch=3, **settings):
    def call(function, x, *others):
        return function(x.mT if stored_last else x, *others, **settings)

    shapes = (batch, length, 18) if stored_last else (batch, 18, length), (18, group, taps), (18,)
    functions = partial(call, written_conv1d), partial(call, ops.conv1d)
    return Scenario(f"conv1d {name}", *functions, partial(_random, dtype, *shapes))


def _gated_conv1d_into(out, packed, weight):
    b, c, x = packed.mT.chunk(3, 1)
    return out.copy_((c * F.conv1d(b * x, weight, padding=2, groups=18)[..., :-2]).mT)


def var_mean(name, dtype, shape, dim, rules=()):
    functions = (partial(function, dim=dim) for function in (torch.var_mean, ops.var_mean))
    return Scenario(f"var_mean {name}", *functions, partial(_random, dtype, shape), rules=rules)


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
        return [*_random(dtype, (batch, rows, width), (5, width), (5, width)), index]

    def eager(x, shift, scale, index):
        return x * (1 + scale[index]) + shift[index]

    return Scenario(f"segments {name}", eager, None, tensors)


_EVERYTHING = {"sides": True, "causal": True, "softcap": 3.0, "dropout": 1e-12}  # a rate that drops nothing
SCENARIOS = [
    attention("with every step", FP16, 43, 131, 24, rules=(*_LARGE, *_SPLITS), **_EVERYTHING),
    attention("in a window", FP32, 35, 77, 19, value_dim=16, window=(20, 3)),
    attention("in split-fp16", FP32, 33, 70, 40, trains=False, rules=_LARGE),
    attention("unshifted", BF16, 65, 259, 32, trains=False),
    attention("decoding", BF16, 1, 515, 72, trains=False, rules=_SPLITS),
    trimul("in fp32", FP32, 5, 20, 9, gate="first", direction="incoming"),
    trimul("in bf16", BF16, 7, 40, 24),
    trimul("in pieces", FP32, 17, 24, 70, False, [(plan, "LONG", 16)], "high", batch=1, gate="first"),
    trimul("that falls back", FP32, 5, 24, 12, precision="high", batch=1, tiny=True, gate="first"),
    Scenario(
        "trimul up to the product",
        *(_trimul_front, None, partial(_random, FP32, (2, 5, 5, 20), (2, 5, 5), (18, 20), (18, 20))),
        trains=False,
    ),
    conv1d("along time", FP32, 37, 4, padding=(3, 0), activation="silu", channels_last=False),
    conv1d("along channels", BF16, 45, 5, stored_last=True, padding=(2, 2), channels_last=True),
    conv1d("in groups", FP16, 28, 3, group=3, padding=(1, 4), dilation=2, channels_last=True),
    Scenario(
        "conv1d gated into a target",
        *(_gated_conv1d_into, None, partial(_random, BF16, (3, 21, 18), (3, 21, 54), (18, 1, 3))),
        trains=False,
        writes=True,
    ),
    var_mean("of rows", BF16, (5, 7, 131), -1),
    var_mean("in splits", FP32, (1031, 3, 11), (0, 1), _SPLITS),
    var_mean("of channels", FP16, (5, 6, 7, 12), (0, 2, 3)),
    Scenario("segments with a norm", _normed_segments, None, partial(_random, FP32, (3, 37, 75), 75, (5, 75), (5, 75))),
    Scenario(
        "segments in place",
        *(_gate_loop_, None, partial(_random, FP16, (3, 37, 136), (3, 37, 136), (5, 136))),
        trains=False,
        writes=True,
    ),
    indexed_segments("by an index", BF16, 3, 37, 50),
]
if GLUON:
    SCENARIOS += [
        attention("causal, on Hopper", BF16, 72, 75, 64, rules=ON_HOPPER, kv=2, causal=True),
        triangle_attention("of triangles", 5, 72, False),
        triangle_attention("of triangles, in training", 5, 72, True),
        trimul("on Hopper", BF16, 19, 128, 128, False, ON_HOPPER),
        trimul("that falls back on Hopper", FP32, 19, 128, 128, False, ON_HOPPER, "high", tiny=True, gate="first"),
    ]


PATTERNS = ["attention", "conv1d", "segments", "trimul", "var_mean"]
every_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)


def main(prefix):
    names, launch = set(), program.launch_slowly

    def noting(kernel, *args, **options):
        names.add(kernel.__name__)
        return launch(kernel, *args, **options)

    with mock.patch.object(program, "launch_slowly", noting), separate_workspaces():
        for scenario in (scenario for scenario in SCENARIOS if scenario.name.startswith(prefix)):
            with scenario.running() as function:
                assert all(x.isfinite().all() for x in scenario.step(function, scenario.tensors()))
    print("launched:", *sorted(names))


if __name__ == "__main__":
    main(sys.argv[1])
