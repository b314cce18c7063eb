"""`fusepass.ops.trimul`: the checks in front of the op."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusepass._torch import autograd
from fusepass._torch.precision import check_precision
from fusepass.kernels.trimul.spec import LONGEST, WIDEST
from fusepass.ops import _trimul
from fusepass.ops._checks import (
    check_choice,
    check_dense,
    check_eps,
    check_float,
    check_mask,
    check_parameter,
    check_residual,
    lasting_obstacle,
    working_and_result_dtypes,
)


def trimul(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    left_weight: Tensor,
    left_gate_weight: Tensor,
    right_weight: Tensor,
    right_gate_weight: Tensor,
    gate_weight: Tensor,
    out_weight: Tensor,
    left_bias: Tensor | None = None,
    left_gate_bias: Tensor | None = None,
    right_bias: Tensor | None = None,
    right_gate_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    out_norm_weight: Tensor | None = None,
    out_norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    direction: str = "outgoing",
    gate: str = "last",
    eps: float = 1e-5,
    precision: str | None = None,
) -> Tensor:
    """The triangle multiplicative update of `x`, of shape [..., N, N, C]. The mask gets no gradient.

        z = LN(x);  a = mask · σ(left_gate(z)) · left(z);  b likewise from the right layers
        t_ij = Σk a_ik b_jk ("outgoing") or Σk a_ki b_kj ("incoming")
        result = residual + out(LN(t)) · σ(gate(z)) (gate "last") or residual + out(LN(t) · σ(gate(z))) ("first")

    Weights are laid out as in `nn.Linear`: [H, C] for left and right, [C, H] for out, and for the gate [C, C] if it
    is last and [H, C] if first. `mask` broadcasts to [..., N, N] and `residual` to x's shape.
    C and H are at most 1024, and N at most 32768.
    The products are in x's dtype, or autocast's. For float32, `precision` is "highest" or "high", by default as
    torch is set. The result is contiguous, in that dtype promoted with the residual's.
    """
    check_choice("direction", direction, ("outgoing", "incoming"))
    check_choice("gate", gate, ("last", "first"))
    if precision is not None:
        check_precision("precision", precision)
    check_eps(eps)
    c, h = _check_sizes(x, left_weight)
    g = c if gate == "last" else h
    parameters: dict[str, tuple[Any, tuple[int, ...]]] = {
        "norm_weight": (norm_weight, (c,)),
        "norm_bias": (norm_bias, (c,)),
        "left_weight": (left_weight, (h, c)),
        "left_bias": (left_bias, (h,)),
        "left_gate_weight": (left_gate_weight, (h, c)),
        "left_gate_bias": (left_gate_bias, (h,)),
        "right_weight": (right_weight, (h, c)),
        "right_bias": (right_bias, (h,)),
        "right_gate_weight": (right_gate_weight, (h, c)),
        "right_gate_bias": (right_gate_bias, (h,)),
        "out_norm_weight": (out_norm_weight, (h,)),
        "out_norm_bias": (out_norm_bias, (h,)),
        "out_weight": (out_weight, (c, h)),
        "out_bias": (out_bias, (c,)),
        "gate_weight": (gate_weight, (g, c)),
        "gate_bias": (gate_bias, (g,)),
    }
    for name, (tensor, shape) in parameters.items():
        if tensor is not None or len(shape) == 2:
            check_parameter(name, tensor, shape, x, "left_weight")
    if mask is not None:
        check_mask("trimul", mask, x)
    if residual is not None:
        check_residual(residual, x, x.shape)
    operands = {
        "x": x,
        "mask": mask,
        "residual": residual,
        **{name: tensor for name, (tensor, _) in parameters.items()},
    }
    if not torch.compiler.is_compiling():
        _check_can_run(operands)

    working, dtype = working_and_result_dtypes(x, residual)
    return _trimul.call(
        operands,
        working=working,
        precision=precision,
        dtype=dtype,
        eps=eps,
        out_eps=eps,
        incoming=direction == "incoming",
        select=mask is not None and mask.dtype == torch.bool,
        gate=gate,
    )


def _check_sizes(x: Any, left_weight: Any) -> tuple[int, int]:
    """Checks the shapes of x and the first weight, and gives C and H."""
    for name, tensor in (("x", x), ("left_weight", left_weight)):
        check_dense(name, tensor, "x", x)
        check_float(name, tensor)
    if x.ndim < 3 or x.shape[-3] != x.shape[-2]:
        raise ValueError(f"x must have shape [..., N, N, C], not {list(x.shape)}")
    if left_weight.ndim != 2:
        raise ValueError(f"left_weight must have shape [H, C], not {list(left_weight.shape)}")
    (n, c), h = x.shape[-2:], left_weight.shape[0]
    if not torch.compiler.is_compiling() and n > LONGEST:  # a graph's op checks it, with no guard
        raise ValueError(f"x has N = {n}, and trimul takes N up to {LONGEST}")
    if not 0 < c <= WIDEST:
        raise ValueError(f"x has {c} channels, and trimul takes from 1 to {WIDEST}")
    if not 0 < h <= WIDEST:
        raise ValueError(f"left_weight has {h} rows, and trimul takes from 1 to {WIDEST}")
    return c, h


def _check_can_run(operands: dict[str, Any]) -> None:
    """Checks the device, and for tangents. Unlike the other functions, trimul takes meta tensors and forward mode."""
    if autograd.in_forward_mode():
        for name, tensor in operands.items():
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise RuntimeError(f"{name} has a tangent, and trimul has no forward-mode derivative")
    if not operands["x"].is_meta and (reason := lasting_obstacle(operands["x"].device)):
        raise ValueError(f"trimul cannot run on x: {reason}")
