"""What the tests of all kernels need from each fusion, in a module of its name, and the parts that those share.

- `SCENARIOS` are calls at ragged sizes that between them launch every kernel.
- `SWEEPS` take every launch rule through every branch, under `offline.recording`. Each opens with an everyday call,
  and goes on to the limits of what the op takes.
- `DESCRIPTIONS` give, for a kernel's launch, what sets its configuration apart, and then its demand by each measure.
"""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

import fusepass
from fusepass.kernels.runtime import launch_plan
from helpers.support import (
    BF16,
    DEVICE,
    FLOOR,
    FP16,
    FP32,
    CastsToFloat64,
    assert_as_accurate,
    rewritten,
)

ARITHMETICS = {"bf16": (BF16, None), "fp16": (FP16, None), "tf32": (FP32, "high"), "fp32": (FP32, "highest")}
SPLITS = [(launch_plan, "processors", lambda device: 132)]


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


def random(dtype, *shapes):
    return [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]


def powers(first, last):
    return [1 << n for n in range(first.bit_length() - 1, last.bit_length())]


def learned(*shape, dtype, order=None):
    return torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype).requires_grad_()


def with_and_without_gradients(call, *inputs):
    """Gradients are asked for, since adding them to the leaves could touch their memory."""
    with torch.no_grad():
        call()
    with torch.enable_grad():
        result = call()
        torch.autograd.grad(result, inputs, torch.empty_like(result))


def picked(constant, *names):
    return {name: getattr(constant, name) for name in names}


def by_constants(launch):
    """For a kernel that takes its tiles as plain numbers."""
    pairs = zip(launch.kernel.params, launch.args, strict=True)
    return {parameter.name: arg for parameter, arg in pairs if parameter.is_constexpr and isinstance(arg, int)}, ()
