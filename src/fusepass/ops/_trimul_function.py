"""`fusepass.ops.trimul`: the checks in front of the op."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusepass.hardware import obstacle
from fusepass.ops import _trimul
from fusepass.precision import FLOATS, check_precision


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
    The products are in x's dtype, or autocast's. For float32, `precision` is "highest" or "high", by default as
    torch is set. The result is contiguous, in that dtype promoted with the residual's.
    """
    _check_choice("direction", direction, ("outgoing", "incoming"))
    _check_choice("gate", gate, ("last", "first"))
    if precision is not None:
        check_precision("precision", precision)
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, not {eps!r}")
    _check_tensor("x", x, x)
    if x.ndim < 3 or x.shape[-3] != x.shape[-2]:
        raise ValueError(f"x must have shape [..., N, N, C], not {list(x.shape)}")
    _check_tensor("left_weight", left_weight, x)
    c, h = x.shape[-1], left_weight.shape[0] if left_weight.ndim else 0
    if not (0 < c <= _trimul.WIDEST and 0 < h <= _trimul.WIDEST):
        raise ValueError(f"x's width and left_weight's height must be from 1 to {_trimul.WIDEST}, not {c} and {h}")
    g = c if gate == "last" else h
    parameters = {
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
            _check_tensor(name, tensor, x, shape)
    if mask is not None:
        _check_tensor("mask", mask, x, x.shape[:-1], broadcasts=True)
    if residual is not None:
        _check_tensor("residual", residual, x, x.shape, broadcasts=True)
    if not torch.compiler.is_compiling() and not x.is_meta and (reason := obstacle(x.device, interpret=True)):
        raise RuntimeError(f"fusepass.ops.trimul cannot run: {reason}")

    kind = x.device.type
    working = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype
    dtype = working if residual is None else torch.promote_types(working, residual.dtype)
    operands = {
        "x": x,
        "mask": mask,
        "residual": residual,
        **{name: tensor for name, (tensor, _) in parameters.items()},
    }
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
        differentiable=torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands.values()),
    )


def _check_choice(name: str, value: str, choices: tuple[str, str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}")


def _check_tensor(
    name: str, tensor: Tensor | None, x: Tensor, shape: tuple[int, ...] | None = None, broadcasts: bool = False
) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {getattr(tensor, 'layout', type(tensor).__name__)}")
    if tensor.dtype not in FLOATS and (name != "mask" or tensor.is_complex()):
        wanted = "boolean or real" if name == "mask" else "float32, bfloat16 or float16"
        raise TypeError(f"{name} must be {wanted}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, and x on {x.device}")
    if name == "mask" and tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("mask needs a gradient, which trimul does not give: pass mask.detach()")
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"{name} has a tangent, and trimul has no forward-mode derivative")
    if shape is None or tensor.shape == shape:
        return
    if not broadcasts:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(f"{name} must broadcast to {list(shape)}, and has shape {list(tensor.shape)}")
