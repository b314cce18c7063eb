"""A wide MLP's hidden tensor in half precision, for inference. With x of shape [tokens, C]:

    u = x Wuᵀ + bu        v = x Wvᵀ + bv, or 1        h = act(u) · v

On Hopper one kernel computes it, and stores neither u nor v. Any other call runs as inductor's would: the products are
cuBLAS's, and one more kernel applies the activation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusepass.kernels.constants import Constant
from fusepass.kernels.mlp import spec
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.runtime.launcher import Unspecialized

_BLOCK = tl.constexpr(1024)


@dataclass(eq=False, repr=False)
class Config(Constant):
    """The kernels' compile-time constants."""

    activation: str
    gated: bool  # there is a value layer
    transposed: bool = False  # the weights lie in memory as [C, H]
    parts: int = 1  # so `activated` takes its forms for half precision
    consumers: int = 2


class Linear(NamedTuple):
    """One layer's parameters."""

    weight: Buffer
    bias: Buffer | None


@triton.jit(do_not_specialize=["blocks"])
def fusepass_mlp_activation(u, v, blocks, rest, C: tl.constexpr):
    """Overwrites u with h. Each has so many whole `blocks`, and then `rest` times 8 elements."""
    within = tl.arange(0, _BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * _BLOCK + within, (tl.program_id(0) < blocks) | (within < rest * 8)
    h = activated(tl.load(u + at, inside, 0.0).to(tl.float32), C)[0]
    if C.gated:
        h *= tl.load(v + at, inside, 0.0)
    tl.store(u + at, h.to(u.dtype.element_ty), inside)


@planned
def forward(plan: LaunchPlan, buffers: list[Buffer], names: str, activation: str) -> Buffer:
    """Gives h. The buffers have these `names`, which are as in the spec. H is a multiple of 8."""
    given = dict(zip(names.split(), buffers, strict=True))
    x, present = given["x"], [name for name in ("up", "value") if f"{name}_weight" in given]
    layers = [Linear(given[f"{name}_weight"], given.get(f"{name}_bias")) for name in present]
    shape = x.shape[0], layers[0].weight.shape[0]
    h = plan.empty(shape, x.meta.dtype)
    config = Config(activation, gated=len(layers) == 2, transposed=layers[0].weight.strides[0] == 1)
    if _hopper_takes(plan, x, layers, config):
        from fusepass.kernels.mlp.hopper.wide import launch

        launch(plan, x, layers, h, config)
    elif h.meta.numel():
        results = [h, *(plan.empty(shape, x.meta.dtype) for _ in layers[1:])]
        for result, layer in zip(results, layers, strict=True):
            plan.call(_linear, result, x, *filter(None, layer))
        blocks, rest = divmod(h.meta.numel(), _BLOCK.value)
        args = h, results[-1], blocks, Unspecialized(rest // 8), Config(activation, config.gated)
        plan.launch(fusepass_mlp_activation, (blocks + bool(rest),), *args, num_warps=4)
    return h


def _linear(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=result)
    else:
        torch.addmm(bias, x, weight.T, out=result)


def _hopper_takes(plan: LaunchPlan, x: Buffer, layers: list[Linear], config: Config) -> bool:
    """Whether the Gluon kernel pays, and TMA can read the matrices."""

    def has_rows(matrix: Buffer, order: int = 1) -> bool:
        row, column = matrix.strides[::order]
        return plan.is_aligned(matrix) and column == 1 and row > 0 and row % 8 == 0

    least = spec.least_wide_tokens(x.shape[1], layers[0].weight.shape[0], config.activation, config.gated)
    weights = all(has_rows(layer.weight, -1 if config.transposed else 1) for layer in layers)
    biases = all(layer.bias.strides == (1,) for layer in layers if layer.bias)
    return plan.hopper and least <= x.shape[0] <= spec.MOST_TOKENS and has_rows(x) and weights and biases
