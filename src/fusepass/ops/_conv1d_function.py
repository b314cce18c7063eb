"""`fusepass.ops.conv1d`: the checks in front of the op."""

from typing import Any

import torch
from torch import Tensor

from fusepass.kernels.conv1d.spec import MOST_DILATION, MOST_TAPS, WIDEST_GROUP, Spec
from fusepass.ops import _conv1d
from fusepass.ops._checks import check_can_run, check_dense, check_float, is_integer
from fusepass.ops._snapshot import snapshot

_PADDING_BELOW = 2**31


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int | tuple[int, int] | str = 0,
    dilation: int = 1,
    activation: str | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """A depthwise or narrowly grouped convolution over time, as in `F.conv1d`. It is differentiable.

    Args:
        x: [B, C, L], with any strides. For a tensor of [B, L, C], pass its transpose.
        weight: [D, C / groups, K], or [C, K] for a depthwise one. K is at most 32, and a group has at most 8
            channels of x and 8 of the result.
        bias: [D].
        padding: how many zeros to put on both sides, or (left, right), or "causal", "same" or "valid". A side is
            below 2³¹.
        dilation: the steps between two taps, at most 2²⁴.
        activation: None or "silu".
        channels_last: whether the result's channels are contiguous, and not its steps. By default, as x's are.

    Returns:
        [B, D, L + left + right − (K − 1) · dilation], in x's dtype. Autocast does not apply.
    """
    _check_tensors(x, weight, bias)
    weight = weight.unsqueeze(1) if weight.ndim == 2 else weight
    if not is_integer(dilation) or not 1 <= dilation <= MOST_DILATION:
        raise ValueError(f"dilation must be an integer from 1 to {MOST_DILATION}, not {dilation!r}")
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', not {activation!r}")
    if channels_last is not None and not isinstance(channels_last, bool):
        raise TypeError(f"channels_last must be None, True or False, not {channels_last!r}")
    reach = (weight.shape[2] - 1) * dilation
    left, right = _sides(padding, reach)
    outputs = x.shape[2] + left + right - reach
    if outputs < 0:
        raise ValueError(f"x has {outputs + reach} steps with its padding, and the filter spans {reach + 1}")
    check_can_run("conv1d", "x", x)

    if channels_last is None:
        channels_last = x.shape[1] > 1 and x.stride(1) < x.stride(2)
    operands = [x, weight] if bias is None else [x, weight, bias]
    order = (0, 2, 1) if channels_last else (0, 1, 2)
    silu = activation == "silu"
    spec = Spec(dilation, flipped=False, silu=silu, skips_padding=True, dtype=x.dtype, order=order)
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if differentiable and silu and bias is not None:  # only SiLU's backward reads it, and eager's does not
        operands[2] = snapshot(bias)
    return _conv1d.call(operands, spec, left, outputs)


def _sides(padding: Any, reach: int) -> tuple[int, int]:
    """The padding as (left, right), for a filter that reaches so many steps past its first."""
    if isinstance(padding, str):
        sides = {"causal": (reach, 0), "same": (reach // 2, reach - reach // 2), "valid": (0, 0)}.get(padding, ())
    else:
        sides = tuple(padding) if isinstance(padding, tuple | list) else (padding, padding)
    if len(sides) != 2 or not all(is_integer(side) and 0 <= side < _PADDING_BELOW for side in sides):
        wanted = f"an integer from 0 to {_PADDING_BELOW - 1}, a pair of them, 'causal', 'same' or 'valid'"
        raise ValueError(f"padding must be {wanted}, not {padding!r}")
    return sides[0], sides[1]


def _check_tensors(x: Any, weight: Any, bias: Any) -> None:
    for name, tensor in [("x", x), ("weight", weight), *([] if bias is None else [("bias", bias)])]:
        check_dense(name, tensor, "x", x)
        check_float(name, tensor)
    if x.ndim != 3 or not x.shape[1]:
        raise ValueError(f"x must be [batch, channels, length] with at least one channel, not {list(x.shape)}")
    if weight.ndim not in (2, 3) or not weight.numel():
        raise ValueError(
            f"weight must be [channels, taps] or [channels, group's width, taps], not {list(weight.shape)}"
        )
    channels, inputs = weight.shape[0], weight.shape[1] if weight.ndim == 3 else 1
    if weight.shape[-1] > MOST_TAPS:
        raise ValueError(f"weight has {weight.shape[-1]} taps, and conv1d takes 1 to {MOST_TAPS}")
    if x.shape[1] % inputs or channels % (x.shape[1] // inputs):
        raise ValueError(f"weight of shape {list(weight.shape)} does not split x's {x.shape[1]} channels into groups")
    if inputs > WIDEST_GROUP or channels // (x.shape[1] // inputs) > WIDEST_GROUP:
        raise ValueError(f"weight of shape {list(weight.shape)} makes groups of over {WIDEST_GROUP} channels")
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape [{channels}], not {list(bias.shape)}, to go with weight")
