"""`fusepass.ops.mlp`: the checks in front of the op."""

from typing import Any

import torch
from torch import Tensor

from fusepass._torch.precision import check_precision
from fusepass.kernels.mlp.spec import ACTIVATIONS, WIDEST, WIDEST_FP32
from fusepass.ops import _checks, _mlp


def mlp(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    up_weight: Tensor,
    down_weight: Tensor,
    value_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "relu",
    norm: str | None = "layer",
    eps: float = 1e-5,
    precision: str | None = None,
) -> Tensor:
    """A narrow MLP over the last axis of `x`, of shape [..., C], that never stores its hidden tensor.

        z = norm(x);  h = activation(up(z)) · value(z), or without `value_weight` just activation(up(z))
        result = residual + mask · down(h)

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "sigmoid", so SwiGLU is "silu" with a `value_weight`.
    `norm` is "layer", "rms" or None. Weights are laid out as in `nn.Linear`: [H, C] for up and value, and [O, H] for
    down. C and O are at most 256, or 128 for products in float32. `mask` broadcasts to [...] and gets no gradient, and
    `residual` broadcasts to [..., O].
    The products are in x's dtype, or autocast's. For float32, `precision` is "highest" or "high", by default as
    torch is set. The result is contiguous, in that dtype promoted with the residual's.
    """
    _checks.check_choice("activation", activation, ACTIVATIONS)
    _checks.check_choice("norm", norm, ("layer", "rms", None))
    _checks.check_eps(eps)
    if precision is not None:
        check_precision("precision", precision)
    c, h, o = _check_sizes(x, up_weight, down_weight)
    parameters: dict[str, tuple[Any, tuple[int, ...]]] = {
        "norm_weight": (norm_weight, (c,)),
        "norm_bias": (norm_bias, (c,)),
        "up_weight": (up_weight, (h, c)),
        "up_bias": (up_bias, (h,)),
        "value_weight": (value_weight, (h, c)),
        "value_bias": (value_bias, (h,)),
        "down_weight": (down_weight, (o, h)),
        "down_bias": (down_bias, (o,)),
    }
    for name, (tensor, shape) in parameters.items():
        if tensor is not None:
            _checks.check_parameter(name, tensor, shape, x, "down_weight" if name == "down_bias" else "up_weight")
    if value_bias is not None and value_weight is None:
        raise ValueError("value_bias needs a value_weight")
    if (norm is None and norm_weight is not None) or (norm != "layer" and norm_bias is not None):
        raise ValueError(f"norm={norm!r} takes no {'norm_bias' if norm else 'norm_weight and no norm_bias'}")
    if mask is not None:
        _checks.check_mask("mlp", mask, x)
    if residual is not None:
        _checks.check_residual(residual, x, (*x.shape[:-1], o))
    _checks.check_can_run("mlp", "x", x)

    operands = {"x": x, **{name: tensor for name, (tensor, _) in parameters.items()}}
    operands |= {"keep": None if mask is None else mask[..., None], "residual": residual}
    working, dtype = _checks.working_and_result_dtypes(x, residual)
    if working == torch.float32 and max(c, o) > WIDEST_FP32:
        widths = f"x has {c} channels and down_weight {o} rows"
        raise ValueError(f"{widths}, and in float32 mlp takes up to {WIDEST_FP32}: use half precision or autocast")
    form = {"norm": norm or "none", "activation": activation}
    return _mlp.call(operands, eps=eps, working=working, precision=precision, dtype=dtype, **form)


def _check_sizes(x: Any, up_weight: Any, down_weight: Any) -> tuple[int, int, int]:
    """Checks the ranks and the widths of x and the two weights, and gives C, H and O."""
    for name, tensor in (("x", x), ("up_weight", up_weight), ("down_weight", down_weight)):
        _checks.check_dense(name, tensor, "x", x)
        _checks.check_float(name, tensor)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., C], not []")
    for name, weight, shape in (("up_weight", up_weight, "[H, C]"), ("down_weight", down_weight, "[O, H]")):
        if weight.ndim != 2:
            raise ValueError(f"{name} must have shape {shape}, not {list(weight.shape)}")
    c, h, o = x.shape[-1], up_weight.shape[0], down_weight.shape[0]
    if not 0 < c <= WIDEST:
        raise ValueError(f"x has {c} channels, and mlp takes from 1 to {WIDEST}")
    if not 0 < o <= WIDEST:
        raise ValueError(f"down_weight has {o} rows, and mlp takes from 1 to {WIDEST}")
    if h == 0:
        raise ValueError("up_weight has 0 rows, and mlp takes at least 1")
    return c, h, o
